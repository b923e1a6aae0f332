"""Axis-aligned bounding boxes of polygons, rotated boxes and ellipses.

Angles are in degrees, clockwise on the screen. A box is its left, top, right and bottom. A polygon
is a flat list x1, y1, x2, y2, ...
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from da_det.data.reading.records import Record, get_box_corners, make_annotation


def compute_polygon_bounds(polygon: Sequence[float]) -> list[float]:
    """Return the bounding box of `polygon`."""
    if not polygon or not math.isfinite(sum(polygon)):
        raise ValueError("a shape has no points, or a point that is not finite.")
    xs = polygon[::2]
    ys = polygon[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def flatten_points(points: Iterable[Sequence[Any]]) -> list[float]:
    """Return the polygon whose (x, y) pairs are `points`."""
    polygon = []
    for x, y in points:
        polygon += [float(x), float(y)]
    return polygon


def make_polygon_annotation(
    category: int | str, polygon: list[float], is_crowd: Any = False
) -> Record:
    """Return an annotation whose mask is a polygon.

    Args:
        category: as in `make_annotation`.
        polygon: its last point is repeated if it has fewer than the three that Detectron2 needs.
        is_crowd: as in `make_annotation`.
    """
    annotation = make_annotation(category, compute_polygon_bounds(polygon), is_crowd)
    missing_point_count = 3 - len(polygon) // 2
    annotation["segmentation"] = [polygon + polygon[-2:] * missing_point_count]
    return annotation


def merge_grouped_annotations(shapes: Iterable[tuple[Record, str | None]]) -> list[Record]:
    """Merge the annotations that have the same class and group id into one.

    The merged annotation has a mask only if all of its parts have one.

    Args:
        shapes: one image's XYXY annotations, each with its group id or None.
    """
    annotations = []
    groups: dict[tuple[str, str], Record] = {}
    for annotation, group_id in shapes:
        merged = annotation
        if group_id is not None:
            merged = groups.setdefault((annotation["category_id"], group_id), annotation)
        if merged is annotation:
            annotations.append(annotation)
            continue
        merged["bbox"] = compute_polygon_bounds(merged["bbox"] + annotation["bbox"])
        if "segmentation" in merged and "segmentation" in annotation:
            merged["segmentation"] += annotation["segmentation"]
        else:
            merged.pop("segmentation", None)
    return annotations


def compute_rotated_box_bounds(
    box: Sequence[float], angle: float, pivot: tuple[float, float] | None = None
) -> list[float]:
    """Return the bounding box of `box` rotated by `angle` about `pivot` (default: its centre)."""
    left, top, right, bottom = box
    pivot_x, pivot_y = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos, sin = _compute_cos_sin(angle)
    polygon = []
    for dx in (left - pivot_x, right - pivot_x):
        for dy in (top - pivot_y, bottom - pivot_y):
            polygon += [pivot_x + dx * cos - dy * sin, pivot_y + dx * sin + dy * cos]
    return compute_polygon_bounds(polygon)


def compute_ellipse_bounds(
    center_x: float, center_y: float, radius_x: float, radius_y: float, angle: float = 0
) -> list[float]:
    """Return the bounding box of an ellipse.

    Args:
        center_x, center_y: its centre.
        radius_x, radius_y: its radii before the rotation.
        angle: its rotation about the centre.
    """
    cos, sin = _compute_cos_sin(angle)
    extent_x = math.hypot(radius_x * cos, radius_y * sin)
    extent_y = math.hypot(radius_x * sin, radius_y * cos)
    return [center_x - extent_x, center_y - extent_y, center_x + extent_x, center_y + extent_y]


def _compute_cos_sin(angle: float) -> tuple[float, float]:
    """The values are rounded, so that right angles give exact boxes."""
    radians = math.radians(angle)
    return round(math.cos(radians), 15), round(math.sin(radians), 15)


def add_box_polygon(annotation: Record) -> Record:
    """Return a copy of `annotation` whose mask is its box, and which has no keypoints."""
    left, top, right, bottom = get_box_corners(annotation)
    result = annotation | {"segmentation": [[left, top, right, top, right, bottom, left, bottom]]}
    result.pop("keypoints", None)
    return result
