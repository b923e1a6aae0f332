"""The index of a video stream: its frames in display order, found without decoding."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

# These containers store no presentation timestamps, so theirs are wrong for reordered frames.
_DECODE_ORDER_CONTAINERS = ("asf", "avi")
_ESTIMATED_DURATION_CONTAINERS = ("mpeg", "mpegts")
_MAX_REORDERING = 32  # Frames. A larger displacement means that the timestamps restart.
_MAX_MATROSKA_OVERHEAD = 128  # Bytes between two packets. More means that damaged data was skipped.
_MIN_TRUNCATED_FRAMES = 3  # A smaller shortfall can be rounding in the declared duration.


@dataclass(frozen=True)
class VideoIndex:
    """The layout of one video stream. Packet indices count its non-empty packets in file order.

    Attributes:
        packet_indices: the packet of each frame, in display order.
        keyframe_indices: the ascending display indices of the frames where decoding can start.
        frame_index_by_timestamp: the display index for each presentation timestamp. It is empty
            if the timestamps are unreliable, in which case frames are counted as they decode.
        num_missing_frames: an estimate of the frames that the file should contain, but does not.
    """

    packet_indices: list[int]
    keyframe_indices: list[int]
    frame_index_by_timestamp: dict[int, int]
    num_missing_frames: int


def build_video_index(container: Any, stream: Any) -> VideoIndex:
    """Read all packets of a newly opened PyAV `container`, and index its video `stream`."""
    from av import FFmpegError

    timestamps: dict[int, Any] = {}  # By packet index.
    keyframe_packets = set()
    num_packets = 0
    end_time = 0.0
    end_position = None
    has_skipped_data = False
    is_matroska = "matroska" in container.format.name
    try:
        for packet in container.demux():
            if not packet.size:
                continue
            has_skipped_data |= packet.is_corrupt
            if is_matroska and packet.pos is not None:
                if end_position is not None:
                    has_skipped_data |= packet.pos - end_position > _MAX_MATROSKA_OVERHEAD
                end_position = max(packet.pos, end_position or 0) + packet.size
            start = packet.dts if container.format.name == "avi" else packet.pts
            if start is not None and packet.stream.type != "data":
                end_time = max(end_time, (start + (packet.duration or 0)) * packet.time_base)
            if packet.stream_index != stream.index:
                continue
            if not packet.is_discard:  # An edit list hides such frames.
                timestamps[num_packets] = packet.pts
            if packet.is_keyframe:
                keyframe_packets.add(num_packets)
            num_packets += 1
    except FFmpegError:
        has_skipped_data = True

    packet_indices = list(timestamps)
    frame_index_by_timestamp = {}
    num_missing_frames = _count_truncated_frames(container, stream, end_time)
    if _are_timestamps_reliable(list(timestamps.values()), container, stream):
        packet_indices.sort(key=timestamps.__getitem__)
        sorted_timestamps = sorted(timestamps.values())
        frame_index_by_timestamp = {value: index for index, value in enumerate(sorted_timestamps)}
        if has_skipped_data or num_missing_frames:
            num_missing_frames += _count_skipped_frames(sorted_timestamps)
    keyframe_indices = [
        index for index, packet in enumerate(packet_indices) if packet in keyframe_packets
    ]
    return VideoIndex(
        packet_indices, keyframe_indices, frame_index_by_timestamp, num_missing_frames
    )


def _are_timestamps_reliable(timestamps: list[Any], container: Any, stream: Any) -> bool:
    if container.format.name in _DECODE_ORDER_CONTAINERS and stream.codec_context.has_b_frames:
        return False
    if None in timestamps or len(set(timestamps)) < len(timestamps):
        return False
    display_order = sorted(range(len(timestamps)), key=timestamps.__getitem__)
    return all(abs(index - packet) <= _MAX_REORDERING for index, packet in enumerate(display_order))


def _count_truncated_frames(container: Any, stream: Any, end_time: float) -> int:
    """Count the frames between the last packet's `end_time`, in seconds, and the declared end."""
    from av import time_base

    if container.format.name in _ESTIMATED_DURATION_CONTAINERS or not stream.average_rate:
        return 0
    duration = (container.duration or 0) / time_base
    if container.format.name == "avi":  # FFmpeg shortens the duration of a truncated AVI file.
        duration = stream.frames * stream.time_base
    num_frames = round((duration - end_time) * stream.average_rate)
    return num_frames if num_frames >= _MIN_TRUNCATED_FRAMES else 0


def _count_skipped_frames(sorted_timestamps: list[int]) -> int:
    """Count the frames that would fill the gaps in `sorted_timestamps` at the usual frame rate."""
    intervals = [later - earlier for earlier, later in pairwise(sorted_timestamps)]
    if not intervals:
        return 0
    usual_interval = median(intervals)
    return sum(max(round(interval / usual_interval) - 1, 0) for interval in intervals)
