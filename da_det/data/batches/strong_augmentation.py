"""Photometric augmentations for the student's input.

Images are (C, H, W) tensors with values from 0 to 255. Random numbers come from PyTorch's global
generator.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from da_det.utils.device import copy_to_device

_JITTER_PROBABILITY = 0.8
_JITTER_RANGE = (0.6, 1.4)
_GRAYSCALE_PROBABILITY = 0.2
_BLUR_PROBABILITY = 0.5
_BLUR_SIGMA_RANGE = (0.1, 2.0)
_BLUR_REFERENCE_SIZE = 1024  # The image height for which ALDI++ chose its sigmas.
# For each erased rectangle, its probability and its minimum fraction of the image's area.
_ERASE_SCHEDULE = ((0.7, 0.05), (0.5, 0.02), (0.3, 0.02))
_ERASE_MAX_AREA_FRACTION = 0.2
_ERASE_LOG_ASPECT_RANGE = (-1.2, 1.2)
_MASK_PROBABILITY = 0.5


def sample_uniform(low: float = 0.0, high: float = 1.0) -> float:
    """Return a sample of the uniform distribution from `low` to `high`."""
    return low + (high - low) * torch.rand(()).item()


def distort_image(image: Tensor) -> Tensor:
    """Apply ALDI++'s random colour jitter, grayscale conversion and blur.

    Grayscale is the mean of the channels, so their number and order do not matter.

    Args:
        image: (C, H, W).

    Returns:
        A float tensor of the same shape.
    """
    image = image.float()
    if sample_uniform() < _JITTER_PROBABILITY:
        contrast = sample_uniform(*_JITTER_RANGE)
        brightness = sample_uniform(*_JITTER_RANGE)
        saturation = sample_uniform(*_JITTER_RANGE)
        image = image.mean().lerp(image, contrast) * brightness
        image = image.mean(0).lerp(image, saturation).clamp(0, 255)
    if sample_uniform() < _GRAYSCALE_PROBABILITY:
        image = image.mean(0).expand_as(image)
    if sample_uniform() < _BLUR_PROBABILITY:
        image = blur_image(image, sample_uniform(*_BLUR_SIGMA_RANGE))
    return image


def blur_image(image: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian blur with reflected borders.

    Args:
        image: (C, H, W), of floats.
        sigma: the standard deviation in pixels, for a shorter side of 1,024 or more. It is reduced
            for smaller images, whose objects are smaller.
    """
    num_channels = len(image)
    shorter_side = min(image.shape[1:])
    sigma *= min(math.sqrt(shorter_side / _BLUR_REFERENCE_SIZE), 1)
    kernel_size = min(2 * math.ceil(3 * sigma) + 1, 2 * shorter_side - 1)
    # Offsets are divided by sqrt(2), so that the softmax of -(offset / sigma)^2 is a Gaussian.
    max_offset = (kernel_size - 1) / (2 * math.sqrt(2))
    offsets = torch.linspace(-max_offset, max_offset, kernel_size)
    kernel = offsets.div(sigma).square().neg().softmax(0)
    kernel = copy_to_device(kernel.repeat(num_channels, 1, 1, 1), image.device)
    with torch.autocast(image.device.type, enabled=False):
        padded = F.pad(image[None], (kernel_size // 2,) * 4, "reflect")
        blurred_rows = F.conv2d(padded, kernel, groups=num_channels)
        return F.conv2d(blurred_rows, kernel.mT, groups=num_channels)[0]


def adjust_gamma(image: Tensor, gamma: float) -> Tensor:
    """Return `255 * (image / 255) ** gamma` for a (C, H, W) `image`."""
    return 255 * (image.clamp(min=0) / 255) ** gamma


def erase_rectangles(image: Tensor) -> Tensor:
    """Return a copy of a (C, H, W) float `image` with up to three rectangles of uniform noise."""
    image = image.clone(memory_format=torch.contiguous_format)
    height, width = image.shape[1:]
    for probability, min_area_fraction in _ERASE_SCHEDULE:
        if sample_uniform() >= probability:
            continue
        area = sample_uniform(min_area_fraction, _ERASE_MAX_AREA_FRACTION) * height * width
        aspect_ratio = math.exp(sample_uniform(*_ERASE_LOG_ASPECT_RANGE))
        erased_height = min(int((area * aspect_ratio) ** 0.5), height)
        erased_width = min(int((area / aspect_ratio) ** 0.5), width)
        top = int(sample_uniform(0, height - erased_height))
        left = int(sample_uniform(0, width - erased_width))
        image[:, top : top + erased_height, left : left + erased_width].uniform_(0, 255)
    return image


def erase_boxes(image: Tensor, boxes: Tensor, kept_boxes: Tensor) -> Tensor:
    """Return a float copy of `image` in which `boxes` have its mean colour.

    Args:
        image: (C, H, W).
        boxes: (D, 4) XYXY in pixels, on the CPU.
        kept_boxes: regions in the same form that stay, even where one of `boxes` overlaps them.
    """
    is_erased = torch.zeros(image.shape[1:], dtype=torch.bool)
    for regions, value in ((boxes, True), (kept_boxes, False)):
        for left, top, right, bottom in regions.round().clamp(min=0).long().tolist():
            is_erased[top:bottom, left:right] = value
    image = image.float()
    return torch.where(copy_to_device(is_erased, image.device), image.mean((1, 2), True), image)


def mask_patches(image: Tensor, patch_size: int = 32) -> Tensor:
    """Zero each patch with probability 0.5 (Hoyer et al. 2023, "Masked Image Consistency").

    Args:
        image: (C, H, W).
        patch_size: the side of the square patches, in pixels.
    """
    height, width = image.shape[1:]
    grid_shape = (math.ceil(height / patch_size), math.ceil(width / patch_size))
    is_kept = copy_to_device(torch.rand(grid_shape) < 1 - _MASK_PROBABILITY, image.device)
    pixel_mask = is_kept.repeat_interleave(patch_size, 0).repeat_interleave(patch_size, 1)
    return image * pixel_mask[:height, :width]
