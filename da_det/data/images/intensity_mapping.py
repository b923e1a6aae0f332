"""The linear mapping of one high-bit-depth image to 8 bits."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from da_det.data.images.intensity_statistics import IntensityStatistics, measure_intensities
from da_det.data.images.pixels import to_float_array

type IntensityRange = tuple[float, float]
"""The values that become 0 and 255. A plain tuple is applied exactly."""

FULL_SCALE_RANGES = tuple((0.0, float(2**bits - 1)) for bits in (1, 8, 10, 12, 14, 16))
"""The ranges of normalised floats and of the common bit depths."""


class AdaptiveRange(NamedTuple):
    """An intensity range that keeps its width, but follows the offset of each image.

    Sensors such as thermal cameras drift, while the contrast of their scenes does not. As the
    width is fixed, the noise of an image without objects is not amplified.
    """

    low: float
    high: float

    def align(self, statistics: IntensityStatistics) -> IntensityRange:
        """Return the exact range for an image with these `statistics`."""
        is_inside = self.low <= statistics.low and statistics.high <= self.high
        if is_inside and self in FULL_SCALE_RANGES:  # Such images have no offset: 0 is black.
            return self.low, self.high
        return position_range(statistics, self.high - self.low)


def position_range(statistics: IntensityStatistics, width: float) -> IntensityRange:
    """Return the range of a given `width` for an image, whatever offset its `statistics` have.

    The median has the same relative position in the range as between the image's extremes, so a
    dark background stays dark, a bright one stays bright, and values that fit are not clipped.
    """
    image_width = statistics.high - statistics.low
    position = (statistics.median - statistics.low) / image_width if image_width else 0.5
    low = statistics.median - position * width
    return low, low + width


def convert_to_8_bit(values: np.ndarray, intensity_range: IntensityRange | None) -> Image.Image:
    """Map high-bit-depth values linearly to an 8-bit image. Missing data becomes black.

    Args:
        values: (H, W) or (H, W, 3).
        intensity_range: the values that become 0 and 255. By default, 0 and 65535 for integers,
            and 0.0 and 1.0 for floats.
    """
    levels = to_float_array(values)
    if not intensity_range:
        intensity_range = (0, 1 if values.dtype.kind == "f" else 65535)
        if (levels < 0).any() or (levels > intensity_range[1]).any():
            raise ValueError(
                f"its values are not all from 0 to {intensity_range[1]}. "
                "Set DA.WINDOW to their range"
            )
    elif isinstance(intensity_range, AdaptiveRange):
        statistics = measure_intensities(values)
        if statistics is not None:
            intensity_range = intensity_range.align(statistics)
    low, high = intensity_range
    np.nan_to_num(levels, copy=False, nan=low)
    levels.clip(low, high, out=levels)
    levels -= low
    levels *= 255 / (high - low)
    return Image.fromarray(levels.round(out=levels).astype(np.uint8))
