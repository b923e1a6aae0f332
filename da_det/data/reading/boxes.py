"""Validation of boxes, for every format."""

import math
from collections.abc import Iterable

from da_det.data.reading.records import Record, ValidationIssue, get_box_corners

MAX_BOXES_PER_IMAGE = 20_000

# How many pixels a box may extend past the border. Tools round, and some count pixels from 1.
_BORDER_TOLERANCE = 1.5


def verify_boxes(records: Iterable[Record]) -> list[ValidationIssue]:
    """Return an error for each invalid box, and a warning for each that training clips or drops.

    Args:
        records: image records. Without "width" and "height", the image bounds are not checked.
    """
    issues = []
    for record in records:
        issues += _verify_record(record)
    return issues


def _verify_record(record: Record) -> list[ValidationIssue]:
    path = str(record.get("file_name"))
    annotations = record.get("annotations", ())
    if len(annotations) > MAX_BOXES_PER_IMAGE:
        message = (
            f"it has {len(annotations):,} boxes, and the limit is {MAX_BOXES_PER_IMAGE:,} per "
            "image. Crop it into smaller images."
        )
        return [ValidationIssue(path, message)]
    if _has_normalized_coordinates(annotations):
        return [ValidationIssue(path, "its boxes all lie between 0 and 1. Convert them to pixels.")]

    width = record.get("width") or math.inf
    height = record.get("height") or math.inf
    issues = []
    for annotation in annotations:
        if defect := _find_defect(annotation, width, height):
            description, fatal = defect
            coordinates = ", ".join(f"{value:g}" for value in annotation["bbox"])
            issues.append(ValidationIssue(path, f"the box [{coordinates}] {description}.", fatal))
    return issues


def _has_normalized_coordinates(annotations: list[Record]) -> bool:
    boxes = [annotation["bbox"] for annotation in annotations]
    if not 0 < max(map(max, boxes), default=0) <= 1:
        return False
    return any(value % 1 for box in boxes for value in box)


def _find_defect(annotation: Record, width: float, height: float) -> tuple[str, bool] | None:
    """Return a description of the box's defect and whether it is fatal, or None."""
    left, top, right, bottom = get_box_corners(annotation)
    if 0 <= left < right < width and 0 <= top < bottom < height:
        return None
    if not all(map(math.isfinite, annotation["bbox"])):
        return "is not finite. Correct or remove it", True
    if len(annotation["bbox"]) != 4:  # A rotated box from a registered dataset.
        return None
    if right < left or bottom < top:
        return "has a negative width or height. Correct or remove it", True
    if right == left or bottom == top:
        return "has no area, so training skips it", False
    if min(right, bottom, width - left, height - top) < -_BORDER_TOLERANCE:
        return f"lies outside the {width} x {height} image. Correct it", True
    if min(left, top, width - right, height - bottom) < -_BORDER_TOLERANCE:
        return "extends beyond the image, so training clips it", False
    return None
