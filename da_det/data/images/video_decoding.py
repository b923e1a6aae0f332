"""Video decoding with PyAV, as a player displays it."""

import math
import os
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from da_det.data.images.limits import check_pixel_count
from da_det.data.images.pixels import Pixels, normalize_pixels
from da_det.data.images.video_index import VideoIndex, build_video_index

type Frame = tuple[int, Pixels]
"""The index of a frame in display order, from 0, and its upright pixels."""

MAX_DECODED_PIXELS = 4e9
"""The budget for sampling one video, which equals 2,000 frames of 1080p."""

# Other containers can be playlists, which make the demuxer open further files or URLs.
_ALLOWED_CONTAINERS = "asf,avi,flv,matroska,mov,mpeg,mpegts,mpegvideo,mxf,ogg"


def select_frame_indices(num_frames: int, max_frames: int | None, stride: int) -> Collection[int]:
    """Return `max_frames` evenly spaced indices below `num_frames`, or else every `stride`-th."""
    if max_frames is None:
        return range(0, num_frames, stride)
    num_selected = min(max_frames, num_frames)
    return {index * num_frames // num_selected for index in range(num_selected)}


def describe_lost_frames(num_lost: int, num_frames: int) -> str:
    """Return the warning that `num_lost` of `num_frames` frames are damaged or missing."""
    return f"{num_lost:,} of {num_frames:,} frames cannot be decoded"


def decode_video(
    path: str,
    max_frames: int | None,
    stride: int,
    on_warning: Callable[[str], object],
    max_decoded_pixels: float = MAX_DECODED_PIXELS,
) -> Iterator[Frame]:
    """Yield the frames of the default video stream of a file, skipping those that are damaged.

    Args:
        path: the video file.
        max_frames, stride: as in `select_frame_indices`.
        on_warning: called with a description of unused streams, and of lost frames.
        max_decoded_pixels: if `max_frames` is given and the video has more pixels than this, only
            frames shortly after keyframes are selected, and the rest is not decoded.
    """
    with _open_container(path) as container:
        index = build_video_index(container, _list_video_streams(container)[0])
    with _open_container(path) as container:
        stream, *other_streams = _list_video_streams(container)
        width = stream.codec_context.width
        height = stream.codec_context.height
        check_pixel_count(width, height)
        num_frames = len(index.packet_indices)
        selected = select_frame_indices(num_frames, max_frames, stride)
        frame_budget = max_decoded_pixels / max(width * height, 1)
        packet_indices = None
        if max_frames and num_frames > frame_budget and index.frame_index_by_timestamp:
            max_spacing = math.ceil(frame_budget / max_frames)
            selected, packet_indices = _move_towards_keyframes(index, selected, max_spacing)

        num_errors = 0
        num_decoded = 0
        num_yielded = 0
        for frame in _decode_packets(container, stream, packet_indices):
            if frame is None:
                num_errors += 1
                continue
            frame_index: int | None = num_decoded + num_errors
            if index.frame_index_by_timestamp:
                frame_index = index.frame_index_by_timestamp.get(frame.pts)
            num_decoded += 1
            if frame_index is not None and frame_index in selected:
                num_yielded += 1
                yield frame_index, _convert_frame(frame, stream.sample_aspect_ratio)
            is_interlaced = frame.interlaced_frame
        if not num_decoded:
            raise ValueError("none of its frames can be decoded")

    if packet_indices is not None:
        num_lost = len(selected) - num_yielded
    elif is_interlaced:  # Each field may have a packet of its own, so packets are not frames.
        num_lost = num_errors
    else:
        num_lost = max(num_frames - num_decoded, 0)
    num_missing = index.num_missing_frames
    if num_lost or num_missing:
        on_warning(describe_lost_frames(num_lost + num_missing, num_frames + num_missing))
    if len(other_streams) == 1:
        on_warning("1 other video stream is not used")
    elif other_streams:
        on_warning(f"{len(other_streams)} other video streams are not used")


def _open_container(path: str) -> Any:
    import av  # Slow to import, and not needed for still images.

    options = {"format_whitelist": _ALLOWED_CONTAINERS}
    return av.open(os.path.abspath(path), options=options)


def _list_video_streams(container: Any) -> list[Any]:
    """Return the video streams that are not cover art, with the default stream first."""
    from av.stream import Disposition

    streams = [
        stream
        for stream in container.streams.video
        if not stream.disposition & Disposition.attached_pic
    ]
    if not streams:
        raise ValueError("it contains no video stream")
    return sorted(streams, key=lambda stream: not stream.disposition & Disposition.default)


def _move_towards_keyframes(
    index: VideoIndex, frame_indices: Collection[int], max_spacing: int
) -> tuple[set[int], set[int]]:
    """Replace `frame_indices` by as many frames at most `max_spacing` apart after their keyframes.

    A frame depends on every packet since its keyframe, so this bounds the decoding time.

    Returns:
        The new frame indices, and the indices of the packets that they depend on.
    """
    keyframes = sorted({0, *index.keyframe_indices})
    num_selected: Counter[int] = Counter()  # By keyframe.
    selected = set()
    last_packets: dict[int, int] = {}  # By the first packet of each range.
    for frame_index in sorted(frame_indices):
        keyframe = keyframes[bisect(keyframes, frame_index) - 1]
        moved_index = min(frame_index, keyframe + max_spacing * num_selected[keyframe])
        num_selected[keyframe] += 1
        selected.add(moved_index)
        first_packet = index.packet_indices[keyframe] if keyframe else 0
        last_packet = index.packet_indices[moved_index]
        last_packets[first_packet] = max(last_packet, last_packets.get(first_packet, 0))
    packet_indices: set[int] = set()
    for first_packet, last_packet in last_packets.items():
        packet_indices.update(range(first_packet, last_packet + 1))
    return selected, packet_indices


def _decode_packets(container: Any, stream: Any, packet_indices: set[int] | None) -> Iterator[Any]:
    """Yield the PyAV frames of all packets or of `packet_indices`, and None for each error."""
    from av import FFmpegError

    # Frame threading stays off: it reports an error late, and loses the frames that are in flight.
    decoder = stream.codec_context

    def decode_packet(packet: Any) -> list[Any]:
        try:
            return decoder.decode(packet)
        except FFmpegError:
            return [None]

    with suppress(FFmpegError):  # The index counts the frames after an unreadable packet.
        packets = (packet for packet in container.demux(stream) if packet.size)
        for packet_index, packet in enumerate(packets):
            if packet_indices is None or packet_index in packet_indices:
                yield from decode_packet(packet)
            elif packet_index - 1 in packet_indices:
                yield from decode_packet(None)
                decoder.flush_buffers()
    yield from decode_packet(None)


def _convert_frame(frame: Any, pixel_aspect_ratio: Any) -> Pixels:
    """Return a PyAV `frame` with square pixels, upright, and at 16 bits if it has more than 8."""
    if frame.format.components[0].bits <= 8:
        pixel_format = "rgb24"
    elif frame.format.name.startswith("gray"):
        pixel_format = "gray16le"
    else:
        pixel_format = "rgb48le"
    width = max(round(frame.width * (pixel_aspect_ratio or 1)), 1)
    check_pixel_count(width, frame.height)
    values = frame.to_ndarray(format=pixel_format, width=width)
    display_matrix = frame.side_data.get("DISPLAYMATRIX")
    if display_matrix is not None:
        values = _apply_display_matrix(values, np.frombuffer(display_matrix, np.int32))
    return normalize_pixels(values)


def _apply_display_matrix(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Flip and rotate (H, W, ...) `values` by a (9,) FFmpeg `matrix`, to the nearest 90 degrees."""
    (x_from_x, y_from_x), (x_from_y, y_from_y) = matrix.reshape(3, 3)[:2, :2].tolist()
    x_scale = x_from_x
    y_scale = y_from_y
    if abs(y_from_x) > abs(x_from_x):
        values = values.swapaxes(0, 1)
        x_scale = x_from_y
        y_scale = y_from_x
    if x_scale < 0:
        values = values[:, ::-1]
    if y_scale < 0:
        values = values[::-1]
    return values
