"""Splitting large images into overlapping square tiles."""

import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import product

import numpy as np
from pycocotools import mask as mask_utils

from da_det.data.images.image_errors import ImageError
from da_det.data.images.verification import inspect_image
from da_det.data.reading.records import XYXY, Record, get_box_corners
from da_det.errors import SetupError

type Crop = tuple[int, int, int, int]
"""The left, top, right and bottom of a tile, in pixels."""

_MIN_TILE_SIZE = 32
_MIN_OVERLAP_FRACTION = 0.25
# An object is an ignore region in a tile that contains less than this fraction of its box.
_MIN_VISIBLE_FRACTION = 0.4


def parse_tile_size(value: object) -> int:
    """Return the `value` of `DA.TILE` as a number of pixels, or 0 for no tiling."""
    if not value:
        return 0
    if not isinstance(value, int) or value < _MIN_TILE_SIZE:
        raise SetupError(
            f"DA.TILE (--tile) must be an integer >= {_MIN_TILE_SIZE}, or 0 to disable tiling; "
            f"got {value}."
        )
    return value


def compute_tile_crops(width: int, height: int, tile_size: int) -> list[Crop]:
    """Return the tiles of an image, in row-major order.

    Args:
        width, height: the size of the image. One that fits in 1 x 2 tiles is not split.
        tile_size: the side of a tile in pixels, or 0 for no tiling.
    """
    is_small = min(width, height) <= tile_size and max(width, height) <= 2 * tile_size
    if not tile_size or is_small:
        return [(0, 0, width, height)]
    rows = _compute_intervals(height, tile_size)
    columns = _compute_intervals(width, tile_size)
    return [(left, top, right, bottom) for (top, bottom), (left, right) in product(rows, columns)]


def split_into_tiles(records: Iterable[Record]) -> list[Record]:
    """Replace each of `records` that has a "tile" size by one record with a "crop" per tile."""
    tiles = []
    for record in records:
        crops = []
        if record.get("tile"):
            with suppress(ImageError):  # The error is reported when the image is read.
                width, height = inspect_image(record["file_name"]).size
                crops = compute_tile_crops(width, height, record["tile"])
        image_record = {key: value for key, value in record.items() if key != "tile"}
        if len(crops) > 1:
            tiles += _split_record(image_record, crops)
        else:
            tiles.append(image_record)
    return tiles


def _compute_intervals(length: int, tile_size: int) -> list[tuple[int, int]]:
    """Return the start and end of evenly spaced tiles that cover an axis of `length` pixels."""
    last_start = max(length - tile_size, 0)
    num_tiles = 1 + math.ceil(last_start / ((1 - _MIN_OVERLAP_FRACTION) * tile_size))
    starts = np.linspace(0, last_start, num_tiles).round().astype(int).tolist()
    return [(start, min(start + tile_size, length)) for start in starts]


def _split_record(record: Record, crops: list[Crop]) -> list[Record]:
    tiles = []
    for crop in crops:
        left, top, right, bottom = crop
        tiles.append(record | {"crop": crop, "width": right - left, "height": bottom - top})
    if "annotations" not in record:
        return tiles
    for tile in tiles:
        tile["annotations"] = []
    crop_corners = np.array(crops)
    lower_bounds = crop_corners[:, [0, 1, 0, 1]]
    upper_bounds = crop_corners[:, [2, 3, 2, 3]]
    for annotation in record["annotations"]:
        box = np.array(get_box_corners(annotation))
        box_area = (box[2:] - box[:2]).prod()
        clipped_boxes = np.clip(box, lower_bounds, upper_bounds)
        visible_areas = (clipped_boxes[:, 2:] - clipped_boxes[:, :2]).prod(axis=1)
        mask = None
        if isinstance(annotation.get("segmentation"), dict):
            mask = mask_utils.decode(annotation["segmentation"])
        for tile_index in np.flatnonzero(visible_areas):
            is_mostly_outside = visible_areas[tile_index] < _MIN_VISIBLE_FRACTION * box_area
            clipped = annotation | {
                "bbox": clipped_boxes[tile_index],
                "bbox_mode": XYXY,
                "iscrowd": int(annotation.get("iscrowd", 0) or is_mostly_outside),
            }
            cropped = _crop_annotation(clipped, mask, crops[tile_index])
            tiles[tile_index]["annotations"].append(cropped)
    return tiles


def _crop_annotation(annotation: Record, mask: np.ndarray | None, crop: Crop) -> Record:
    """Return `annotation` in the coordinates of `crop`. `mask` is its decoded (H, W) RLE mask."""
    left, top, right, bottom = crop
    cropped = annotation | {"bbox": _subtract_offset(annotation["bbox"], (left, top))}
    if mask is not None:
        cropped["segmentation"] = mask_utils.encode(np.asfortranarray(mask[top:bottom, left:right]))
    elif "segmentation" in annotation:
        cropped["segmentation"] = [
            _subtract_offset(polygon, (left, top)) for polygon in annotation["segmentation"]
        ]
    if "keypoints" in annotation:
        cropped["keypoints"] = _subtract_offset(annotation["keypoints"], (left, top, 0))
    return cropped


def _subtract_offset(coordinates: Iterable[float], offset: tuple[int, ...]) -> list[float]:
    """Subtract `offset` from each point in a flat list of `coordinates`."""
    points = np.reshape(list(coordinates), (-1, len(offset)))
    return (points - offset).ravel().tolist()
