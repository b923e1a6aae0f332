"""Keeping a colour difference between objects and background through a style transfer."""

import torch
from torch import Tensor

_STRIDE = 2  # statistics use every second row and column
_NOISE_LEVEL = 5.0  # grey levels, below which a colour difference is no cue
# Preservation rises from none to full between these separations, in standard deviations.
_MIN_SEPARATION = 1.0
_FULL_SEPARATION = 2.0


def preserve_colour_cue(pixels: Tensor, restyled: Tensor, boxes: Tensor) -> Tensor:
    """Undo the part of a style transfer that changes the colour by which objects stand out.

    A transfer can turn ripe fruit green and leaves red, which trains a detector to ignore colour
    and causes false positives. If a direction in colour space separates the objects of this image
    from its background, no pixel moves in that direction. Brightness is transferred as before.

    Args:
        pixels: (C, H, W), the source image.
        restyled: (C, H, W), that image in another style.
        boxes: (D, 4) XYXY, the objects in `pixels`.

    Returns:
        (C, H, W) floats in [0, 255].
    """
    if not len(boxes):
        return restyled
    chroma = _remove_brightness(pixels[:, ::_STRIDE, ::_STRIDE])
    boxes = boxes.to(pixels.device, non_blocking=True) / _STRIDE
    margins = (boxes[:, 2:] - boxes[:, :2]) / 4
    is_object = _rasterize_boxes(boxes + torch.cat([margins, -margins], 1), chroma.shape[1:])
    is_background = ~_rasterize_boxes(boxes, chroma.shape[1:])

    background_colour = _compute_masked_mean(chroma, is_background)
    object_colour = _compute_masked_mean(chroma, is_object)
    distance = (object_colour - background_colour).norm()
    direction = (object_colour - background_colour) / distance.clamp(min=1e-6)
    variance = torch.full_like(distance, _NOISE_LEVEL**2)
    for colour, mask in ((object_colour, is_object), (background_colour, is_background)):
        deviations = ((chroma - colour) * direction).sum(0, keepdim=True)
        variance = variance + _compute_masked_mean(deviations.square(), mask) / 2
    separation = distance / variance.sqrt() * is_background.any()
    strength = ((separation - _MIN_SEPARATION) / (_FULL_SEPARATION - _MIN_SEPARATION)).clamp(0, 1)

    cue_change = ((restyled - pixels) * direction).sum(0) * direction
    return (restyled - strength * cue_change).clamp(0, 255)


def _remove_brightness(pixels: Tensor) -> Tensor:
    pixels = pixels.float()
    return pixels - pixels.mean(0)


def _compute_masked_mean(image: Tensor, mask: Tensor) -> Tensor:
    """Return the (C, 1, 1) mean of a (C, H, W) `image` over the (H, W) `mask`."""
    return (image * mask).sum((1, 2), keepdim=True) / mask.sum().clamp(min=1)


def _rasterize_boxes(boxes: Tensor, size: torch.Size) -> Tensor:
    """Return an (H, W) mask of the pixels that any of the (D, 4) `boxes` overlaps."""
    rows = torch.arange(size[0], device=boxes.device)
    columns = torch.arange(size[1], device=boxes.device)
    left, top, right, bottom = boxes.T[:, :, None]
    covers_row = (rows + 1 > top) & (rows < bottom)
    covers_column = (columns + 1 > left) & (columns < right)
    return covers_row.float().T @ covers_column.float() > 0
