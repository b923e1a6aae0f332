"""The choice of one intensity range for a set of high-bit-depth images."""

import os
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice

import numpy as np

from da_det.data.images.decoding import read_high_bit_depth_values
from da_det.data.images.intensity_mapping import (
    FULL_SCALE_RANGES,
    AdaptiveRange,
    IntensityRange,
    position_range,
)
from da_det.data.images.intensity_statistics import IntensityStatistics, measure_intensities
from da_det.data.images.pixels import normalize_pixels
from da_det.data.reading.records import Record
from da_det.errors import SetupError

_MAX_PROBED_FILES = 200  # The number of files of a set whose bit depth is tested.
_MAX_MEASURED_IMAGES = 48
_SET_QUANTILE = 0.98  # Ignores the most extreme image of the sample.
_MIN_WIDTH_TO_NOISE = 64  # Limits the noise of an empty background to 4 grey levels.
_MIN_WIDTH = 1e-6
# A model's range is kept if the width of the images' values, relative to its own, is within these.
_MIN_WIDTH_RATIO = 1 / 50
_MAX_WIDTH_RATIO = 1.5


def attach_intensity_range(
    records: list[Record],
    explicit_range: Sequence[float] | None,
    model_range: Sequence[float] = (),
) -> list[Record]:
    """Return `records`, with the result of `choose_intensity_range` as their "window" if any.

    Args:
        records: the images of one set.
        explicit_range: as `DA.WINDOW`.
        model_range: as `DA.FITTED_WINDOW`.
    """
    intensity_range = choose_intensity_range(records, explicit_range, model_range)
    if intensity_range is None:
        return records
    return [record | {"window": intensity_range} for record in records]


def choose_intensity_range(
    records: Sequence[Record],
    explicit_range: Sequence[float] | None,
    model_range: Sequence[float] = (),
) -> IntensityRange | None:
    """Return the intensity range of a set, or None if it needs none.

    Args:
        records: the images of one set, or a single image.
        explicit_range: as `DA.WINDOW`. Two values are returned as an exact range, and an empty
            sequence gives None. None selects an `AdaptiveRange`.
        model_range: as `DA.FITTED_WINDOW`, the range that a model was trained with. It is kept
            unless the values of the images suggest another sensor.
    """
    if explicit_range is not None:
        return _parse_explicit_range(explicit_range)
    sample = list(islice(_iter_statistics(records), _MAX_MEASURED_IMAGES))
    if not sample:
        return None
    if model_range:
        candidate = AdaptiveRange(float(model_range[0]), float(model_range[1]))
        if _is_same_sensor(sample, candidate):
            return candidate
    return _fit_range(sample)


def _parse_explicit_range(value: object) -> IntensityRange | None:
    match value:
        case []:
            return None
        case [int() | float() as low, int() | float() as high] if -np.inf < low < high < np.inf:
            return float(low), float(high)
    raise SetupError(
        f"DA.WINDOW must be [LOW, HIGH], the values for black and for white, with LOW < HIGH; "
        f"got {value}."
    )


def _compute_width(sample: list[IntensityStatistics]) -> float:
    """Return the width that contains the values of nearly every image, whatever its offset."""
    return float(np.quantile([image.high - image.low for image in sample], _SET_QUANTILE))


def _is_same_sensor(sample: list[IntensityStatistics], model_range: AdaptiveRange) -> bool:
    model_width = model_range.high - model_range.low
    median = np.median([image.median for image in sample])
    if not model_range.low - model_width <= median <= model_range.high + model_width:
        return False
    width_ratio = _compute_width(sample) / model_width
    has_structure = any(image.background_noise is None for image in sample)
    if has_structure and width_ratio < _MIN_WIDTH_RATIO:
        return False
    return width_ratio <= _MAX_WIDTH_RATIO


def _fit_range(sample: list[IntensityStatistics]) -> AdaptiveRange:
    width = _compute_width(sample)
    low = np.quantile([image.low for image in sample], 1 - _SET_QUANTILE)
    high = np.quantile([image.high for image in sample], _SET_QUANTILE)
    # Values that fill most of a full-scale range get exactly that range, whatever the sample.
    for _, full_scale in FULL_SCALE_RANGES:
        if 0 <= low <= full_scale / 8 and 3 * full_scale / 4 <= high <= full_scale:
            return AdaptiveRange(0.0, full_scale)
    noise = float(np.median([image.background_noise or 0 for image in sample]))
    width = max(width, _MIN_WIDTH_TO_NOISE * noise, _MIN_WIDTH * max(abs(float(high)), 1))
    typical_low = float(np.median([position_range(image, width)[0] for image in sample]))
    return AdaptiveRange(typical_low, typical_low + width)


def _iter_statistics(records: Sequence[Record]) -> Iterator[IntensityStatistics]:
    """Measure the high-bit-depth images among the decoded records, then in a sample of files."""
    paths = []
    for record in records:
        if "decoded_image" not in record:
            paths.append(str(record.get("file_name", "")))
            continue
        if (
            isinstance(record["decoded_image"], np.ndarray)
            and record["decoded_image"].dtype == np.uint8
        ):
            continue
        pixels = normalize_pixels(record["decoded_image"])
        statistics = measure_intensities(pixels) if isinstance(pixels, np.ndarray) else None
        if statistics is not None:
            yield statistics
    for path in random.Random(0).sample(paths, min(_MAX_PROBED_FILES, len(paths))):
        try:
            status = os.stat(path)
            statistics = _measure_file(path, (status.st_mtime_ns, status.st_ctime_ns))
        except OSError:  # The error is reported when the image is read.
            continue
        if statistics is not None:
            yield statistics


@lru_cache(maxsize=4096)
def _measure_file(path: str, _timestamps: tuple[int, int]) -> IntensityStatistics | None:
    values = read_high_bit_depth_values(path)
    return None if values is None else measure_intensities(values)
