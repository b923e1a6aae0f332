"""RoIAlign as one weighted gather of channels-last rows.

Bilinear weights are separable, and a bin's samples share most of their pixels. So each bin is a
short weighted sum of pixels, which `embedding_bag` computes for all channels at once. A "tap" is
one pixel coordinate that a bin reads along one axis, with its weight.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class _Taps(NamedTuple):
    """The T taps along one axis, ordered by RoI and then by bin."""

    counts: Tensor  # (R, bins), the number of taps of each bin
    roi_indices: Tensor  # (T,)
    coordinates: Tensor  # (T,)
    weights: Tensor  # (T,)


def pyramid_roi_align(
    feature_maps: Sequence[Tensor],
    boxes: Tensor,
    image_indices: Tensor,
    levels: Tensor,
    output_size: tuple[int, int],
    sampling_ratio: int,
) -> Tensor:
    """torchvision's `roi_align` in float32, with each box pooled from its own level.

    Args:
        feature_maps: (N, C, H, W) for each level.
        boxes: (R, 4) XYXY in the pixels of the box's level, where pixel i has its centre at i.
        image_indices, levels: (R,) indices.
        output_size: the number of bins along the height and the width.
        sampling_ratio: the samples per bin and axis; 0 means about one per pixel.

    Returns:
        (R, C, *output_size), channels-last.
    """
    pixels = torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in feature_maps]).float()
    level_shapes = image_indices.new_tensor([level.shape[2:] for level in feature_maps])
    level_areas = level_shapes.prod(1)
    level_starts = _get_start_offsets(level_areas) * len(feature_maps[0])
    map_starts = level_starts[levels] + image_indices * level_areas[levels]
    heights, widths = level_shapes[levels].T
    y_taps = _compute_taps(boxes[:, 1], boxes[:, 3], heights, output_size[0], sampling_ratio)
    x_taps = _compute_taps(boxes[:, 0], boxes[:, 2], widths, output_size[1], sampling_ratio)

    # Pair each of a bin's y taps with each of its x taps. A "line" is one y tap of one bin.
    bins_shape = (len(boxes), *output_size)
    y_counts = y_taps.counts[:, :, None].expand(bins_shape).flatten()
    y_starts = _get_start_offsets(y_taps.counts)[:, :, None].expand(bins_shape).flatten()
    x_counts = x_taps.counts[:, None].expand(bins_shape).flatten()
    x_starts = _get_start_offsets(x_taps.counts)[:, None].expand(bins_shape).flatten()
    line_bins, y_indices = _concatenate_ranges(y_starts, y_counts)
    lines, x_indices = _concatenate_ranges(x_starts[line_bins], x_counts[line_bins])
    row_starts = map_starts[y_taps.roi_indices] + y_taps.coordinates * widths[y_taps.roi_indices]
    pixel_indices = row_starts[y_indices][lines] + x_taps.coordinates[x_indices]
    weights = y_taps.weights[y_indices][lines] * x_taps.weights[x_indices]

    offsets = _get_start_offsets(y_counts * x_counts)
    pooled = F.embedding_bag(pixel_indices, pixels, offsets, mode="sum", per_sample_weights=weights)
    return pooled.view(*bins_shape, pixels.shape[1]).permute(0, 3, 1, 2)


def _compute_taps(
    start: Tensor, stop: Tensor, map_sizes: Tensor, num_bins: int, sampling_ratio: int
) -> _Taps:
    """Return the taps of the (R,) intervals from `start` to `stop`, on axes of (R,) `map_sizes`."""
    start = start[:, None, None]
    last_pixel = (map_sizes - 1)[:, None, None]
    bin_size = (stop[:, None, None] - start) / num_bins
    if sampling_ratio > 0:
        sample_counts = torch.full_like(bin_size, sampling_ratio)
    else:
        sample_counts = bin_size.ceil()
    sample_indices = torch.arange(max(int(sample_counts.max()), 1), device=start.device)
    bin_indices = torch.arange(num_bins, device=start.device)[:, None]
    spacing = 1 / sample_counts.clamp(min=1)
    positions = start + bin_size * (bin_indices + (sample_indices + 0.5) * spacing)
    is_valid = (sample_indices < sample_counts) & (positions >= -1) & (positions <= last_pixel + 1)
    sample_weights = spacing * is_valid
    positions = positions.clamp(min=0).minimum(last_pixel)
    lower_pixels = positions.long()
    first_pixels = lower_pixels.amin(2, keepdim=True)
    # Only valid samples set the width of `weights`, or one box would widen it for all.
    offsets = (lower_pixels - first_pixels) * (sample_weights > 0)
    fractions = positions - lower_pixels
    weights = positions.new_zeros(len(positions), num_bins, int(offsets.max()) + 2)
    weights.scatter_add_(2, offsets, sample_weights * (1 - fractions))
    weights.scatter_add_(2, offsets + 1, sample_weights * fractions)
    rois, bins, taps = weights.nonzero().T
    coordinates = first_pixels[rois, bins, 0] + taps
    return _Taps(weights.count_nonzero(2), rois, coordinates, weights[rois, bins, taps])


def _get_start_offsets(counts: Tensor) -> Tensor:
    """Return the exclusive cumulative sum of the flattened `counts`, in their shape."""
    return counts.flatten().cumsum(0).view_as(counts) - counts


def _concatenate_ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenate each range(start, start + count). Return each value's range index, and values."""
    range_indices = torch.repeat_interleave(counts)
    positions = torch.arange(len(range_indices), device=range_indices.device)
    return range_indices, positions + (starts - _get_start_offsets(counts))[range_indices]
