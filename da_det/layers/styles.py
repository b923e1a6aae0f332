"""Photometric transforms, which change an image's appearance and not its geometry.

Images are (C, H, W), with values from 0 to 255. Their statistics are taken on a coarse (h, w) grid
of cells. "Detail" is the mean absolute difference between an image and its 5x5 box blur.
"""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

APPEARANCE_STATISTICS = ("brightness", "contrast", "detail", "saturation", "tint")
# The bounds of the contrast gain. Below the first, a labelled object could become invisible.
_MIN_GAIN = 0.2
_MAX_GAIN = 2
_QUANTIZATION_NOISE = 0.3  # about the error of rounding to integer grey levels
_GRID_SIZE = 8  # the number of cells along the shorter side


def transfer_style(image: Tensor, reference: Tensor) -> Tensor:
    """Give each region of `image` the mean colour and contrast of that region of `reference`.

        x' = mean_ref + (x - mean_x) detail_ref / detail_x

    Unlike histogram matching, this follows haze that grows with distance, and uneven lighting.

    Args:
        image: (C, H, W).
        reference: (C, H', W').

    Returns:
        (C, H, W) floats.
    """
    size = image.shape[1:]
    grid_size = [round(_GRID_SIZE * side / min(size)) for side in size]
    cells = _compute_cell_statistics(image, grid_size)
    reference_cells = _compute_cell_statistics(reference, grid_size)
    # A blank region, such as a letterbox, says nothing about the appearance of objects.
    is_blank = reference_cells[-1] < _QUANTIZATION_NOISE + 0.01
    reference_cells = torch.where(is_blank, cells, reference_cells)
    mean, detail = _smooth_cells(cells)
    reference_mean, reference_detail = _smooth_cells(reference_cells)
    gain = (_upsample(reference_detail, size) / _upsample(detail, size)).clamp(_MIN_GAIN, _MAX_GAIN)
    return (_upsample(reference_mean, size) + (image - _upsample(mean, size)) * gain).clamp(0, 255)


def compute_appearance_statistics(image: Tensor) -> Tensor:
    """Return the (5,) `APPEARANCE_STATISTICS` of a (C, H, W) `image`, in grey levels.

    The tint is the mean of the first channel minus that of the last.
    """
    grey = image.float().mean(0, keepdim=True)
    chroma = image - grey
    _, detail = _smooth_cells(_compute_cell_statistics(grey, [1, 1]))
    tint = (chroma[0] - chroma[-1]).mean()
    contrast = grey.std(correction=0)
    return torch.stack([grey.mean(), contrast, detail.mean(), chroma.abs().mean(), tint])


def _compute_cell_statistics(image: Tensor, grid_size: list[int]) -> Tensor:
    """Return (C + 1, h, w): the mean of each channel in each cell, and then its detail."""
    image = image.float()
    height, width = image.shape[1:]
    padded = F.pad(image, (2, 2, 2, 2), mode="replicate")
    # On a CPU, these sums of slices are several times faster than `avg_pool2d`.
    column_sums = reduce(torch.add, (padded[:, top : top + height] for top in range(5)))
    sums = reduce(torch.add, (column_sums[:, :, left : left + width] for left in range(5)))
    detail = (image - sums / 25).abs().mean(0, keepdim=True) + _QUANTIZATION_NOISE
    return F.adaptive_avg_pool2d(torch.cat([image, detail]), (grid_size[0], grid_size[1]))


def _smooth_cells(cells: Tensor) -> tuple[Tensor, Tensor]:
    """Average (C + 1, h, w) `cells` over 3x3, and return (C, h, w) means and (1, h, w) detail."""
    cells = F.avg_pool2d(F.pad(cells, (1, 1, 1, 1), mode="replicate"), 3, 1)
    return cells[:-1], cells[-1:]


def _upsample(cells: Tensor, size: torch.Size) -> Tensor:
    return F.interpolate(cells[None], size, mode="bilinear")[0]


class Preprocessor(nn.Module):
    """A child of a model that transforms each input image, in training and in inference."""


class Translator(Preprocessor):
    """Applies a predicted, spatially smooth gain and offset per channel. Initially the identity."""

    def __init__(self, channels: int = 3, width: int = 32) -> None:
        """
        Args:
            channels: those of the images.
            width: the number of hidden channels.
        """
        super().__init__()
        # The names of these three layers are keys in checkpoints.
        self.local = nn.Conv2d(channels + 1, width, 3, padding=1, padding_mode="replicate")
        self.mix = nn.Conv2d(2 * width + 2, width, 1)
        self.change = nn.Conv2d(width, 2 * channels, 1)
        for layer in (self.local, self.mix):
            nn.init.kaiming_normal_(layer.weight)
        for parameter in self.change.parameters():
            nn.init.zeros_(parameter)

    def forward(self, image: Tensor) -> Tensor:
        """Return the translated (C, H, W) `image`, which is not clamped."""
        with torch.autocast(image.device.type, enabled=False):
            mean, detail = _smooth_cells(_compute_cell_statistics(image, [_GRID_SIZE, _GRID_SIZE]))
            local_features = self.local(torch.cat([mean / 128 - 1, detail.log() / 2])).relu()
            global_features = local_features.mean((1, 2), keepdim=True).expand_as(local_features)
            axis = torch.linspace(-1, 1, _GRID_SIZE, device=image.device)
            coordinates = torch.stack(torch.meshgrid(axis, axis, indexing="ij"))
            hidden = self.mix(torch.cat([local_features, global_features, coordinates])).relu()
            log_gain, offset = self.change(hidden).chunk(2)
            gain = log_gain.clamp(-3, 3).exp() - 1
            size = image.shape[1:]
            return image * (1 + _upsample(gain, size)) + _upsample(128 * offset - gain * mean, size)
