"""Merging the detections of overlapping tiles into one box per object."""

import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor

_EDGE_MARGIN = 0.01  # a box within this fraction of a tile's side from its edge is truncated
_SAME_OBJECT_IOU = 0.5


def merge_boxes(instances: Instances, tiles: Tensor) -> tuple[Tensor, list[list[int]]]:
    """Merge the boxes that show the same object in different tiles.

    Two boxes show the same object if they coincide within the overlap of their tiles. If one of
    them is not truncated by a tile edge, it is kept. Otherwise the object is larger than the
    overlap, and its fragments are joined. A fragment that lies inside another tile is dropped.

    Args:
        instances: detections in the coordinates of the whole image, with a "tile" index field.
        tiles: (T, 4) XYXY tile regions.

    Returns:
        The (M, 4) merged boxes by descending score, and for each its indices into `instances`.
    """
    regions = tiles.numpy()
    boxes = instances.pred_boxes.tensor.numpy()
    tile_indices = instances.tile.numpy()
    class_ids = instances.pred_classes.numpy()
    scores = instances.scores.numpy()
    interiors = _shrink_inner_edges(regions)
    is_truncated = ~_is_inside(boxes, interiors[tile_indices])
    neighbours = [_find_neighbours(regions, tile_index) for tile_index in range(len(regions))]

    group_by_box: dict[int, list[int]] = {}
    kept_by_tile: list[list[int]] = [[] for _ in regions]
    for index in np.lexsort((-scores, is_truncated)).tolist():
        tile_index = tile_indices[index]
        nearby = np.array([i for tile in neighbours[tile_index] for i in kept_by_tile[tile]], int)
        nearby = nearby[class_ids[nearby] == class_ids[index]]
        overlaps = _intersect(regions[tile_indices[nearby]], regions[tile_index])
        duplicates = nearby[_coincide_within(overlaps, boxes[index], boxes[nearby])]
        if not is_truncated[duplicates].all():
            continue
        if (
            is_truncated[index]
            and _is_inside(boxes[index], interiors[neighbours[tile_index]]).any()
        ):
            continue
        members = {index}.union(*(group_by_box[duplicate] for duplicate in duplicates))
        group = sorted(members, key=lambda member: -scores[member])
        group_by_box |= dict.fromkeys(group, group)
        kept_by_tile[tile_index].append(index)

    groups = [group for index, group in group_by_box.items() if group[0] == index]
    groups.sort(key=lambda group: -scores[group[0]])
    merged_boxes = [[*boxes[group, :2].min(0), *boxes[group, 2:].max(0)] for group in groups]
    return torch.tensor(merged_boxes, dtype=torch.float32).view(-1, 4), groups


def _shrink_inner_edges(regions: np.ndarray) -> np.ndarray:
    """Move each tile edge that is not an image edge inwards by `_EDGE_MARGIN`."""
    is_inner_edge = np.hstack([regions[:, :2] > 0, regions[:, 2:] < regions[:, 2:].max(0)])
    margin = max(_EDGE_MARGIN * (regions[:, 2:] - regions[:, :2]).max(), 1)
    return regions + is_inner_edge * margin * np.array([1, 1, -1, -1])


def _find_neighbours(regions: np.ndarray, tile_index: int) -> np.ndarray:
    overlapping = np.flatnonzero(_compute_area(_intersect(regions, regions[tile_index])) > 0)
    return overlapping[overlapping != tile_index]


def _coincide_within(regions: np.ndarray, box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether `box` coincides with each of `others`, both clipped to `regions`."""
    clipped_box = _intersect(regions, box)
    clipped_others = _intersect(regions, others)
    intersection = _compute_area(_intersect(clipped_box, clipped_others))
    union = _compute_area(clipped_box) + _compute_area(clipped_others) - intersection
    return intersection > _SAME_OBJECT_IOU * union


def _intersect(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    top_left = np.maximum(first, second)[..., :2]
    bottom_right = np.minimum(first, second)[..., 2:]
    return np.concatenate([top_left, bottom_right], -1)


def _compute_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)


def _is_inside(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    return (_intersect(boxes, regions) == boxes).all(-1)
