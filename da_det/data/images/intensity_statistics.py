"""Robust statistics of the values of one high-bit-depth image."""

from typing import NamedTuple

import numpy as np

from da_det.data.images.pixels import to_float_array

_MAX_GRID_SIDE = 256  # Statistics are computed on a regular grid of at most this many pixels.
_MAX_NODATA_VALUE = -9999  # Maps mark missing data with this value or a lower one.
_FILL_VALUES = (0, 65535)  # These are missing data if they lie far from all other values.
# The bulk of an image is the interval of its values without this fraction at either end.
_TAIL_FRACTION = 0.02
# A value is an outlier if it lies beyond an empty interval of this fraction of the bulk's width,
# or further from the bulk than the bulk is wide.
_MIN_OUTLIER_GAP = 0.25
_OUTLIER_MARGIN = 2  # Grid pixels around an outlier that are excluded with it, for blurred edges.
_NOISE_BLOCK_SIDE = 8
# The bulk of Gaussian noise is 4 standard deviations wide. A background whose bulk is narrower
# than this many has no structure to speak of.
_MIN_STRUCTURE_TO_NOISE = 12


class IntensityStatistics(NamedTuple):
    """The values of an image, without missing data, dead pixels and hot spots."""

    low: float
    median: float
    high: float
    background_noise: float | None  # Its standard deviation, if the background is only noise.


def measure_intensities(values: np.ndarray) -> IntensityStatistics | None:
    """Return the statistics of (H, W) or (H, W, 3) `values`, or None if all are missing data."""
    from scipy import ndimage  # Slow to import.

    stride = (max(values.shape[:2]) - 1) // _MAX_GRID_SIDE + 1
    grid = np.atleast_3d(to_float_array(values[::stride, ::stride]))
    is_valid = np.isfinite(grid) & (grid > _MAX_NODATA_VALUE)
    is_fill = np.isin(grid, _FILL_VALUES)
    sorted_values = np.sort(grid[is_valid & ~is_fill]).astype(np.float64)
    if not sorted_values.size:
        return None
    tail_size = int(_TAIL_FRACTION * len(sorted_values))
    bulk_low = sorted_values[tail_size]
    bulk_high = sorted_values[-tail_size - 1]
    bulk_width = bulk_high - bulk_low
    is_near_bulk = (grid >= bulk_low - bulk_width) & (grid <= bulk_high + bulk_width)
    is_valid &= is_near_bulk | ~is_fill
    median = float(np.median(grid[is_valid]))
    grid[~is_valid] = np.nan

    noise = _estimate_noise(grid)
    if bulk_width <= _MIN_STRUCTURE_TO_NOISE * noise:
        # Whatever stands out from an empty background is the content, except for single pixels.
        filtered = ndimage.median_filter(np.where(is_valid, grid, median), 3, axes=(0, 1))
        return IntensityStatistics(float(filtered.min()), median, float(filtered.max()), noise)

    lower_limit = -_find_tail_end(-sorted_values[tail_size::-1], bulk_width)
    upper_limit = _find_tail_end(sorted_values[-tail_size - 1 :], bulk_width)
    is_outlier = ((grid < lower_limit) | (grid > upper_limit)) & ~is_fill
    if is_outlier.any():
        is_valid &= ~ndimage.maximum_filter(is_outlier, 2 * _OUTLIER_MARGIN + 1, axes=(0, 1))
    low = grid.min(where=is_valid, initial=bulk_low)
    high = grid.max(where=is_valid, initial=bulk_high)
    return IntensityStatistics(float(low), median, float(high), None)


def _find_tail_end(tail: np.ndarray, bulk_width: float) -> float:
    """Return the largest value that is no outlier. `tail` ascends from the bulk's last value."""
    tail = tail[tail <= tail[0] + bulk_width]
    gap_indices = np.flatnonzero(np.diff(tail) > _MIN_OUTLIER_GAP * bulk_width)
    return tail[gap_indices[0]] if gap_indices.size else tail[-1]


def _estimate_noise(grid: np.ndarray) -> float:
    """Return the standard deviation of the noise in the smoother blocks of an (H, W, C) `grid`."""
    # This difference cancels gradients, and has the standard deviation of independent noise.
    residuals = np.diff(np.diff(grid, axis=0), axis=1) / 2
    side = _NOISE_BLOCK_SIDE
    num_rows = residuals.shape[0] // side
    num_columns = residuals.shape[1] // side
    blocks = residuals[: num_rows * side, : num_columns * side]
    blocks = blocks.reshape(num_rows, side, num_columns, side, grid.shape[2])
    deviations = np.sqrt(np.square(blocks, dtype=np.float64).mean(axis=(1, 3)))
    deviations = deviations[np.isfinite(deviations)]
    return float(np.quantile(deviations, 0.25)) if deviations.size else 0.0
