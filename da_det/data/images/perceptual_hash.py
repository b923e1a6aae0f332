"""A perceptual hash: a 16x16 luminance thumbnail, normalised for brightness and contrast.

Two hashes match if no thumbnail cell differs by more than a tolerance. Unlike a Hamming distance,
this separates two frames of a fixed camera that differ in a single object.
"""

import base64
from collections.abc import Sequence
from typing import IO

import numpy as np
from PIL import Image

from da_det.data.images.decoding import decode_image, get_orientation, open_image_header
from da_det.data.images.image_errors import convert_decoder_errors
from da_det.data.images.intensity_statistics import measure_intensities
from da_det.data.images.pixels import apply_orientation, to_float_array
from da_det.data.images.tiff import is_tiff

HASH_PREFIX = "t16:"
# The size in pixels to which a JPEG may be reduced while decoding, before it is hashed.
_MIN_DECODED_SIZE = (96, 96)
_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# Outliers are clipped if they widen the range of an image's values by more than this factor.
# Otherwise a hot spot would make all images of one sensor alike.
_MAX_OUTLIER_FACTOR = 8
_MIN_CONTRAST = 1e-3
_THUMBNAIL_SIZE = 16
# Tolerances are in standard deviations of the thumbnail. They are the sum of a constant, the
# error of resampling, which falls with the image's size, and the error of lossy compression.
_BASE_TOLERANCE = 0.05
_RESAMPLING_TOLERANCE = 32.0  # Divided by the image's shorter side in pixels.
_COMPRESSION_ERROR = 1.5  # In 8-bit grey levels.
_MAX_TOLERANCE = 0.4
_TYPICAL_PEAK_TO_PEAK = 5.0
_TOLERANCE_STEP = 0.01
_NUM_NEIGHBOURS = 16
_QUERY_BATCH_SIZE = 256


def compute_perceptual_hash(path: str) -> str:
    """Return the hash of the image at `path`, as 348 ASCII characters.

    A uniform image gets a description of its size and level instead, without `HASH_PREFIX`.

    Raises:
        ImageError: if the file is unreadable.
    """
    with convert_decoder_errors(path), open(path, "rb") as stream:
        thumbnail, image_size = _read_thumbnail(stream)
    cells = thumbnail.astype(np.float64).ravel()
    peak_to_peak = np.ptp(cells)
    if peak_to_peak < _MIN_CONTRAST:
        return f"uniform:{image_size[0]}x{image_size[1]}:{cells.mean():.0f}"
    deviation = cells.std()
    tolerance = _BASE_TOLERANCE + _RESAMPLING_TOLERANCE / min(image_size)
    tolerance += _COMPRESSION_ERROR / deviation
    # Errors are largest at the edges of isolated highlights, which the deviation underestimates.
    tolerance *= max(peak_to_peak / deviation / _TYPICAL_PEAK_TO_PEAK, 1)
    tolerance = min(tolerance, _MAX_TOLERANCE)
    levels = np.append(255 * (cells - cells.min()) / peak_to_peak, tolerance / _TOLERANCE_STEP)
    return HASH_PREFIX + base64.b64encode(levels.round().astype(np.uint8).tobytes()).decode()


def match_perceptual_hashes(queries: Sequence[str], references: Sequence[str]) -> list[bool]:
    """Return whether each hash in `queries` matches any hash in `references`."""
    if not queries or not references:
        return [False] * len(queries)
    reference_cells, reference_tolerances = _decode_hashes(references)
    num_neighbours = min(_NUM_NEIGHBOURS, len(references))
    matches = []
    for start in range(0, len(queries), _QUERY_BATCH_SIZE):
        cells, tolerances = _decode_hashes(queries[start : start + _QUERY_BATCH_SIZE])
        correlations = cells @ reference_cells.T
        neighbours = np.argpartition(correlations, -num_neighbours)[:, -num_neighbours:]
        distances = np.abs(cells[:, None] - reference_cells[neighbours]).max(axis=2)
        pair_tolerances = np.maximum(tolerances[:, None], reference_tolerances[neighbours])
        matches += (distances <= pair_tolerances).any(axis=1).tolist()
    return matches


def _decode_hashes(hashes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 256) standardised thumbnails and the (N,) tolerances of N hashes."""
    content = b"".join(base64.b64decode(value.removeprefix(HASH_PREFIX)) for value in hashes)
    levels = np.frombuffer(content, np.uint8).reshape(len(hashes), -1)
    cells = levels[:, :-1].astype(np.float32)
    cells -= cells.mean(axis=1, keepdims=True)
    cells /= cells.std(axis=1, keepdims=True)
    return cells, levels[:, -1] * _TOLERANCE_STEP


def _read_thumbnail(stream: IO[bytes]) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the upright (16, 16) thumbnail on a scale of 0 to 255, and the image's size."""
    if not is_tiff(stream):
        image = open_image_header(stream)
        image_size = image.size
        reduction = image.draft("L", _MIN_DECODED_SIZE)  # None unless the image is a JPEG.
        if reduction is not None:
            thumbnail = _resize_to_thumbnail(image.convert("L"), box=reduction[1])
            return apply_orientation(thumbnail, get_orientation(image)), image_size
    pixels = decode_image(stream)
    luminance = pixels.convert("L") if isinstance(pixels, Image.Image) else _to_luminance(pixels)
    return _resize_to_thumbnail(luminance), luminance.size


def _resize_to_thumbnail(
    luminance: Image.Image, box: tuple[float, float, float, float] | None = None
) -> np.ndarray:
    size = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    return np.asarray(luminance.convert("F").resize(size, Image.Resampling.BILINEAR, box))


def _to_luminance(values: np.ndarray) -> Image.Image:
    """Convert high-bit-depth `values` to a float image whose range is within 0 to 255."""
    levels = to_float_array(values)
    is_finite = np.isfinite(levels)
    if not is_finite.any():
        return Image.new("F", (levels.shape[1], levels.shape[0]))
    low = float(levels.min(where=is_finite, initial=np.inf))
    high = float(levels.max(where=is_finite, initial=-np.inf))
    statistics = measure_intensities(values)
    if statistics and 0 < _MAX_OUTLIER_FACTOR * (statistics.high - statistics.low) < high - low:
        low = statistics.low
        high = statistics.high
    levels = np.nan_to_num(levels, copy=False, nan=low).clip(low, high)
    if high > low:
        levels = (levels - low) * (255 / (high - low))
    return Image.fromarray(levels @ _LUMINANCE_WEIGHTS if levels.ndim == 3 else levels)
