"""The frames of videos and of multi-page TIFF files."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tifffile
from PIL import Image

from da_det.data.images.frame_cache import get_frame_cache, open_private_file
from da_det.data.images.hashing import hash_file
from da_det.data.images.image_errors import ImageError, convert_decoder_errors, to_validation_issue
from da_det.data.images.intensity_mapping import convert_to_8_bit
from da_det.data.images.intensity_statistics import measure_intensities
from da_det.data.images.pixels import Pixels, to_float_array
from da_det.data.images.tiff import open_tiff_frames
from da_det.data.images.video_decoding import (
    Frame,
    decode_video,
    describe_lost_frames,
    select_frame_indices,
)
from da_det.data.reading.file_index import TIFF_SUFFIXES
from da_det.data.reading.records import ValidationIssue

logger = logging.getLogger(f"detectron2.{__name__}")

_CACHE_VERSION = 2  # Increment it when the same file would give other frames.
_MAX_STEM_LENGTH = 100
_JPEG_QUALITY = 95
_MAX_COMPRESSION_ERROR = 32  # Half a level of 10-bit video, on a 16-bit scale.
_VERIFIED_FRAMES = 10
# A frame is a near-duplicate if no cell of its thumbnail differs from that of the last frame kept
# by more than this fraction of the thumbnail's range.
_MIN_CHANGE_FRACTION = 0.04


def iter_frames(
    path: str,
    max_frames: int | None = None,
    stride: int = 1,
    *,
    on_warning: Callable[[str], object] | None = None,
) -> Iterator[Frame]:
    """Yield the index and the upright pixels of frames. Damaged frames are skipped.

    Args:
        path: a video or a TIFF file.
        max_frames: yield at most this many frames, spread evenly over the file.
        stride: without `max_frames`, yield the frames whose index is a multiple of this.
        on_warning: called after the last frame with a description of the lost frames, and of the
            unused streams. By default, these are logged.

    Raises:
        ImageError: if no frame can be decoded.
    """
    on_warning = on_warning or partial(_log_warning, path)
    decode = _decode_tiff if _is_tiff_path(path) else decode_video
    with convert_decoder_errors(path):
        yield from decode(path, max_frames, stride, on_warning)


def verify_video(path: str) -> list[ValidationIssue]:
    """Return an error if the video or TIFF at `path` is unreadable, or else its warnings.

    A long video is decoded only in part, so damage within its frames can go unnoticed.
    """
    warnings: list[str] = []
    max_frames = None if _is_tiff_path(path) else _VERIFIED_FRAMES
    try:
        for _ in iter_frames(path, max_frames, on_warning=warnings.append):
            pass
    except ImageError as error:
        return [to_validation_issue(path, error)]
    return [ValidationIssue(path, f"{warning}.", fatal=False) for warning in warnings]


def extract_frames(path: str, max_frames: int) -> list[str]:
    """Return the paths of image files in the frame cache, which stay until this process exits.

    Args:
        path: a video or a TIFF file.
        max_frames: the number of frames to sample. Near-duplicates among them are dropped.
    """
    stem = Path(path).stem[:_MAX_STEM_LENGTH]
    with convert_decoder_errors(path):
        key = json.dumps([_CACHE_VERSION, hash_file(path), stem, max_frames])
    cache = get_frame_cache()
    directory = cache.acquire_entry(hashlib.sha256(key.encode()).hexdigest()[:32])
    manifest_path = directory / "manifest.json"
    manifest = _read_manifest(manifest_path)
    if manifest is None:
        manifest = {"frames": [], "warnings": []}
        frames = iter_frames(path, max_frames, on_warning=manifest["warnings"].append)
        is_video = not _is_tiff_path(path)
        for frame_index, pixels in _drop_near_duplicates(frames):
            suffix = ".jpg" if is_video and isinstance(pixels, Image.Image) else ".tif"
            name = f"{stem}_{frame_index:07d}{suffix}"
            with open_private_file(directory / name) as stream:
                _write_frame(stream, pixels, is_video)
            manifest["frames"].append(name)
        with open_private_file(manifest_path) as stream:
            stream.write(json.dumps(manifest).encode())
        cache.commit_entry(directory)
    for warning in manifest["warnings"]:
        _log_warning(path, warning)
    return [str(directory / name) for name in manifest["frames"]]


def _is_tiff_path(path: str) -> bool:
    return path.lower().endswith(TIFF_SUFFIXES)


def _log_warning(path: str, message: str) -> None:
    logger.warning("%s: %s.", path, message)


def _decode_tiff(
    path: str, max_frames: int | None, stride: int, on_warning: Callable[[str], object]
) -> Iterator[Frame]:
    errors = []
    with open_tiff_frames(path) as frames:
        selected = sorted(select_frame_indices(len(frames), max_frames, stride))
        for frame_index in selected:
            try:
                pixels = frames[frame_index].decode()
            except Exception as error:  # Each codec raises its own type.
                errors.append(str(error))
            else:
                yield frame_index, pixels
    if errors and len(errors) == len(selected):
        raise ValueError(errors[0])
    if errors:
        on_warning(describe_lost_frames(len(errors), len(frames)))


def _read_manifest(path: Path) -> dict[str, list[str]] | None:
    """Return the manifest of a cache entry, or None if the entry is incomplete."""
    try:
        manifest = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    is_complete = all(path.with_name(name).exists() for name in manifest["frames"])
    return manifest if is_complete else None


def _write_frame(stream: BinaryIO, pixels: Pixels, is_video: bool) -> None:
    """Write an 8-bit frame of a video as a JPEG, and any other as a TIFF."""
    if isinstance(pixels, Image.Image):
        if is_video:
            pixels.save(stream, "JPEG", quality=_JPEG_QUALITY)
        else:
            pixels.save(stream, "TIFF")
        return
    values = to_float_array(pixels) if np.ma.isMaskedArray(pixels) else pixels
    if values.ndim == 2:
        tifffile.imwrite(stream, values, photometric="minisblack")
    elif is_video:  # Uncompressed, 1,000 frames of 4K would take 50 GB.
        options = {"level": _MAX_COMPRESSION_ERROR}
        tifffile.imwrite(
            stream, values, photometric="rgb", compression="lerc", compressionargs=options
        )
    else:
        tifffile.imwrite(stream, values, photometric="rgb")


def _drop_near_duplicates(frames: Iterable[Frame]) -> Iterator[Frame]:
    last_thumbnail = None
    for frame_index, pixels in frames:
        thumbnail = _compute_thumbnail(pixels)
        if last_thumbnail is not None:
            change = np.abs(thumbnail - last_thumbnail).max()
            if change <= _MIN_CHANGE_FRACTION * np.ptp(thumbnail):
                continue
        last_thumbnail = thumbnail
        yield frame_index, pixels


def _compute_thumbnail(pixels: Pixels) -> np.ndarray:
    """Return a (64, 64) luminance thumbnail, in which hot spots do not hide changes elsewhere."""
    if isinstance(pixels, np.ndarray):
        statistics = measure_intensities(pixels)
        if statistics is None or statistics.low == statistics.high:
            pixels = Image.fromarray(np.nan_to_num(np.atleast_3d(to_float_array(pixels))[..., 0]))
        else:
            pixels = convert_to_8_bit(pixels, (statistics.low, statistics.high))
    # Averaging a grid of pixels is much faster than averaging all of them.
    grid = pixels.resize((256, 256), Image.Resampling.NEAREST)
    return np.asarray(grid.convert("F").reduce(4))
