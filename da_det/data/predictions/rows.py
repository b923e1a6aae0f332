"""One row of a predictions file."""

import math
from typing import Any, NamedTuple

from pycocotools import mask as mask_utils

from da_det.data.reading.class_names import normalize_class_name

Row = dict[str, Any]

_CLASS_NAME_KEYS = ("category_name", "class_name", "category", "label", "name")


class PredictedBox(NamedTuple):
    """One detection. `class_id` indexes `Predictions.classes`, and `box` is XYWH in pixels."""

    class_id: int
    score: float
    box: tuple[float, float, float, float]
    segmentation: Any


def parse_row(row: Row, class_id: int) -> PredictedBox:
    """Validate the box and the score of `row`, and return them with `class_id`."""
    segmentation = row.get("segmentation")
    if "bbox" not in row and isinstance(segmentation, dict):  # COCO's segmentation results.
        left, top, width, height = map(float, mask_utils.toBbox(segmentation))
    else:
        left, top, width, height = map(float, row["bbox"])
    if not math.isfinite(left + top + width + height) or min(width, height) < 0:
        raise ValueError(f"the bbox {row['bbox']} is not a valid [x, y, width, height].")
    score = float(row.get("score", 1))
    if not 0 <= score <= 1:
        raise ValueError(f"a box has the score {score}, which is not from 0 to 1.")
    return PredictedBox(class_id, score, (left, top, width, height), segmentation)


def get_file_name(row: Row) -> str | None:
    """Return the file name that `row` itself states, or None."""
    return normalize_path(row["file_name"]) if row.get("file_name") else None


def get_class_name(row: Row) -> str | None:
    """Return the class name that `row` itself states, or None."""
    for key in _CLASS_NAME_KEYS:
        if isinstance(row.get(key), str):
            return normalize_class_name(row[key])
    return None


def look_up_id(row: Row, key: str, names_by_id: dict[Any, str]) -> str:
    """Return the name in `names_by_id` of the id `row[key]`, or raise `ValueError`."""
    if row[key] not in names_by_id:
        raise ValueError(f"the box {row.get('bbox')} has the unknown {key} {row[key]!r}.")
    return names_by_id[row[key]]


def normalize_path(path: Any) -> str:
    """Return `path` with forward slashes."""
    return str(path).replace("\\", "/")
