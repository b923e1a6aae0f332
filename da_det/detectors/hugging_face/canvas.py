"""Fitting an image of any scale into a size that the model's processor produces.

That size is the image's canvas. The survey and the methods rescale images, but many models accept
only their processor's sizes. So a smaller image is padded to its canvas, and a larger one is cut
into overlapping tiles of that size. Either way, its objects keep their size in pixels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances
from torch import Tensor

from da_det.detectors.hugging_face.resizing import ProcessorResize, Size

# A side that differs from the canvas by no more than these numbers of pixels is resized to it.
# Such a difference comes from rounding, which in YOLOS's processor is down to a multiple of 16.
_MAX_ROUNDING_DEFICIT = 2
_MAX_ROUNDING_EXCESS = 16
_MIN_TILE_OVERLAP = 0.2  # as a fraction of the canvas


@dataclass(frozen=True)
class Tile:
    """A part of an image on a canvas.

    Attributes:
        pixels: (3, H, W) floats from 0 to 255, of the canvas's size.
        scale: (4,) pixels of the canvas per pixel of the image, for XYXY boxes.
        offset: (4,) the position of the tile in the scaled image, for XYXY boxes.
        region: (4,) XYXY in the scaled image. Each box belongs to the tile whose region contains
            its centre.
    """

    pixels: Tensor
    scale: Tensor
    offset: Tensor
    region: Tensor

    def to_canvas_boxes(self, boxes: Tensor) -> Tensor:
        """Convert (M, 4) XYXY `boxes` from the image's pixels to the canvas's."""
        return boxes * self.scale.to(boxes.device) - self.offset.to(boxes.device)

    def to_image_detections(self, detections: Instances, image_size: Size) -> Instances:
        """Return the `detections` that belong to this tile, in an image of `image_size`."""
        device = detections.scores.device
        boxes = detections.pred_boxes.tensor + self.offset.to(device)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        region = self.region.to(device)
        is_in_region = ((centres >= region[:2]) & (centres < region[2:])).all(1)
        image_boxes = Boxes(boxes / self.scale.to(device))
        image_boxes.clip(image_size)
        fields = detections.get_fields() | {"pred_boxes": image_boxes}
        return Instances(image_size, **fields)[is_in_region]


def choose_canvas_size(size: Size, resizes: Sequence[ProcessorResize]) -> Size:
    """Return the smallest output size of `resizes` that holds `size`, or else the largest."""
    canvas_sizes = sorted((resize.get_output_size(size) for resize in resizes), key=math.prod)
    return next(
        (canvas for canvas in canvas_sizes if _is_within_canvas(size, canvas)), canvas_sizes[-1]
    )


def split_into_tiles(image: Tensor, canvas_size: Size, fill: Sequence[float]) -> list[Tile]:
    """Return the tiles that cover an image at its own scale: one, unless it exceeds the canvas.

    Args:
        image: (3, H, W), from 0 to 255.
        canvas_size: the size of each tile.
        fill: the colour of the padding.
    """
    height, width = image.shape[1:]
    size = (_round_to_canvas(height, canvas_size[0]), _round_to_canvas(width, canvas_size[1]))
    return _cut_tiles(image, size, canvas_size, fill)


def fit_into_canvas(image: Tensor, canvas_size: Size, fill: Sequence[float]) -> Tile:
    """Like `split_into_tiles`, but return one tile, by shrinking a side that is too long."""
    height, width = (
        min(_round_to_canvas(side, canvas_side), canvas_side)
        for side, canvas_side in zip(image.shape[1:], canvas_size, strict=True)
    )
    return _cut_tiles(image, (height, width), canvas_size, fill)[0]


def _is_within_canvas(size: Size, canvas_size: Size) -> bool:
    pairs = zip(size, canvas_size, strict=True)
    return all(side <= canvas_side + _MAX_ROUNDING_EXCESS for side, canvas_side in pairs)


def _round_to_canvas(side: int, canvas_side: int) -> int:
    is_close = -_MAX_ROUNDING_DEFICIT <= side - canvas_side <= _MAX_ROUNDING_EXCESS
    return canvas_side if is_close else side


def _cut_tiles(image: Tensor, size: Size, canvas_size: Size, fill: Sequence[float]) -> list[Tile]:
    """Resize `image` to `size`, and cover it with tiles of `canvas_size`."""
    scale = torch.tensor([size[1] / image.shape[2], size[0] / image.shape[1]] * 2)
    image = image.float()
    if image.shape[1:] != size:
        image = F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
    tiles = []
    rows = _compute_tile_spans(size[0], canvas_size[0])
    columns = _compute_tile_spans(size[1], canvas_size[1])
    for (top, y_min, y_max), (left, x_min, x_max) in product(rows, columns):
        crop = image[:, top : top + canvas_size[0], left : left + canvas_size[1]]
        pixels = image.new_tensor(fill)[:, None, None].repeat(1, *canvas_size)
        pixels[:, : crop.shape[1], : crop.shape[2]] = crop
        region = torch.tensor([x_min, y_min, x_max, y_max])
        tiles.append(Tile(pixels, scale, torch.tensor([left, top] * 2), region))
    return tiles


def _compute_tile_spans(length: int, tile_length: int) -> list[tuple[int, float, float]]:
    """Along one axis, return each tile's start, and the lower and upper bounds of its region.

    Regions meet in the middle of each overlap, so an object that is no larger than the overlap
    belongs to a tile that shows all of it.
    """
    excess = max(length - tile_length, 0)
    num_steps = math.ceil(excess / (tile_length * (1 - _MIN_TILE_OVERLAP)))
    starts = [round(excess * step / max(num_steps, 1)) for step in range(num_steps + 1)]
    midpoints = [(start + tile_length + next_start) / 2 for start, next_start in pairwise(starts)]
    return list(zip(starts, [-math.inf, *midpoints], [*midpoints, length], strict=True))
