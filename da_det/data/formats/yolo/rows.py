"""The rows of a YOLO label file, which does not state whether they are boxes or polygons."""

import math

from da_det.data.images import ImageError, inspect_image
from da_det.data.reading.records import Record, make_annotation
from da_det.data.reading.shapes import make_polygon_annotation
from da_det.data.reading.text import read_rows

_MAX_BOX_ROW_LENGTH = 6  # A class, a box, and a score or a track id.


def read_label_rows(num_classes: int, label_file: str, image: str) -> Record:
    """Return the numeric "rows" of a label file, and the "width" and "height" of its image.

    Args:
        num_classes: the exclusive upper bound of a class index.
        label_file: the text file.
        image: the image file. If it is unreadable, the result is empty.
    """
    try:
        width, height = inspect_image(image).size
    except ImageError:  # `verify_images` reports it.
        return {}

    def parse_row(line: str) -> list[float]:
        row = list(map(float, line.split()))
        if not (row[0].is_integer() and 0 <= row[0] < num_classes):
            raise ValueError(
                f"the {num_classes} class names are numbered from 0 to {num_classes - 1}."
            )
        if len(row) < 5:
            raise ValueError("a YOLO row is a class, then centre and size, or a polygon.")
        if len(row) == _MAX_BOX_ROW_LENGTH and not _is_score_or_track_id(row[-1]):
            raise ValueError("its last value is neither a score nor a track id. Remove it.")
        _check_normalized(row[1:5])
        return row

    return {"rows": read_rows(label_file, parse_row), "width": width, "height": height}


def _is_score_or_track_id(value: float) -> bool:
    return 0 <= value <= 1 or (value > 0 and value.is_integer())


def _check_normalized(coordinates: list[float]) -> None:
    if min(coordinates) < -1 or max(coordinates) >= 2 or math.isnan(sum(coordinates)):
        raise ValueError("YOLO's coordinates are fractions of the image, from 0 to 1.")


def are_polygon_rows(rows_by_file: dict[str, list[list[float]]], task: str) -> bool:
    """Return whether rows of over six values are polygons, and not boxes with further values.

    Args:
        rows_by_file: the rows of each label file.
        task: the `task` of the data.yaml, or "".

    Raises:
        ValueError: if both interpretations are plausible.
    """
    if task in ("pose", "segment", "obb"):
        return task != "pose"
    long_rows = []
    example_file = None
    for label_file, rows in rows_by_file.items():
        long_rows += [row[1:] for row in rows if len(row) > _MAX_BOX_ROW_LENGTH]
        if long_rows and example_file is None:
            example_file = label_file
    if not long_rows:
        return True

    flagged_rows = list(filter(_has_flags_after_box, long_rows))
    are_all_flagged = len(flagged_rows) == len(long_rows)
    if any(max(values[4:]) >= 2 for values in flagged_rows):  # A coordinate is always below 2.
        if are_all_flagged:
            return False
    else:
        have_varying_lengths = len(set(map(len, long_rows))) > 1
        if have_varying_lengths or sum(map(_is_parallelogram, long_rows)) > len(long_rows) / 2:
            return True
        if not are_all_flagged and sum(map(_is_plausible_pose, long_rows)) < 0.8 * len(long_rows):
            return True
    raise ValueError(
        f"{example_file}: its rows are ambiguous. They could be polygons, or boxes followed by "
        "keypoints or other values. Add `task: segment` or `task: pose` to a data.yaml that has "
        "the class names."
    )


def _has_flags_after_box(values: list[float]) -> bool:
    """Return whether a score and a track id follow the box, or keypoints with visibility flags."""
    if len(values) == 6:
        low, high = sorted(values[4:])
        return 0 <= low <= 1 and (high.is_integer() or low == 0)
    return len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}


def _is_parallelogram(values: list[float]) -> bool:
    """Return whether `values` could be the four corners of a rotated box."""
    if len(values) != 8:
        return False
    x1, y1, x2, y2, x3, y3, x4, y4 = values
    return abs(x1 + x3 - x2 - x4) < 0.01 and abs(y1 + y3 - y2 - y4) < 0.01


def _is_plausible_pose(values: list[float]) -> bool:
    """Return whether `values` start with a box in the image that contains most later points."""
    center_x, center_y, width, height, *keypoints = values
    if abs(center_x - 0.5) + width / 2 > 0.55 or abs(center_y - 0.5) + height / 2 > 0.55:
        return False
    for stride in (2, 3):  # A keypoint may have a score. A missing keypoint is at (0, 0).
        is_inside = [
            x == y == 0 or (abs(x - center_x) <= 0.6 * width and abs(y - center_y) <= 0.6 * height)
            for x, y in zip(keypoints[::stride], keypoints[1::stride], strict=False)
        ]
        if sum(is_inside) > len(is_inside) / 2:
            return True
    return False


def convert_row(
    row: list[float], record: Record, class_ids: dict[int, int], has_polygons: bool
) -> Record:
    """Return the annotation of one row, in pixels.

    Args:
        row: a class index, then normalised coordinates.
        record: the image's record, with "width" and "height".
        class_ids: maps the row's class index to the dataset's.
        has_polygons: the result of `are_polygon_rows`.
    """
    class_id = class_ids[int(row[0])]
    image_width = record["width"]
    image_height = record["height"]
    if has_polygons and len(row) > _MAX_BOX_ROW_LENGTH:
        coordinates = row[1:]
        if len(coordinates) % 2:  # The last value is a score or a track id.
            coordinates.pop()
        _check_normalized(coordinates)
        polygon = []
        for x, y in zip(coordinates[::2], coordinates[1::2], strict=True):
            polygon += [x * image_width, y * image_height]
        return make_polygon_annotation(class_id, polygon)
    center_x, center_y, width, height = row[1:5]
    box = (
        (center_x - width / 2) * image_width,
        (center_y - height / 2) * image_height,
        (center_x + width / 2) * image_width,
        (center_y + height / 2) * image_height,
    )
    return make_annotation(class_id, box)
