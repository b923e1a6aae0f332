"""The boxes that a second model gains and loses against a first one, counted and drawn."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image

from da_det.evaluation.disagreement import find_unmatched
from da_det.evaluation.matching import CONFIDENT_SCORE_THRESHOLD
from da_det.reporting.drawing import BoxDrawing, Color, draw_styled_boxes
from da_det.structures import BoxTable

GAINED_COLOR = (61, 255, 139)
LOST_COLOR = (255, 110, 110)
UNCHANGED_COLOR = (50, 140, 255)

Crop = tuple[int, int, int, int]

_MAX_DRAWN_SIDE = 900
_MAX_LABELS = 5  # Per image. More would cover the boxes of a crowded scene.
_LABEL_FONT_FRACTION = 1 / 38  # of the width, so that labels stay legible on a phone
_MIN_CROP_SIDE = 192
_MAX_CROP_RATIO = 20  # A crop's long side is at most this many times that of the changed box.


@dataclass(frozen=True)
class BoxChanges:
    """Two models' confident boxes in one image.

    A box is unchanged if the other model has one of its class with an IoU of at least 0.5.
    """

    unchanged_before: BoxTable
    unchanged_after: BoxTable
    lost: BoxTable
    gained: BoxTable

    @classmethod
    def from_detections(cls, before: BoxTable, after: BoxTable) -> "BoxChanges":
        """Match the detections `before` and `after` in one image."""
        before = before.filter_by_score(CONFIDENT_SCORE_THRESHOLD).sort_by_score()
        after = after.filter_by_score(CONFIDENT_SCORE_THRESHOLD).sort_by_score()
        is_lost = find_unmatched(before, after)
        is_gained = find_unmatched(after, before)
        return cls(before[~is_lost], after[~is_gained], before[is_lost], after[is_gained])

    @property
    def magnitude(self) -> float:
        """The sum of the scores of the gained and the lost boxes."""
        return float(self.lost.score.sum() + self.gained.score.sum())


def choose_crop(changes: BoxChanges, image_size: tuple[int, int]) -> Crop:
    """Return the whole image, or a part around the top changed box if that is too small to see.

    Args:
        changes: the boxes in the image.
        image_size: its width and height.
    """
    changed = BoxTable.cat([changes.lost, changes.gained])
    if not len(changed):
        return 0, 0, *image_size
    size = torch.tensor(image_size)
    corners = changed.boxes[changed.score.argmax()].view(2, 2) * size
    box_side = float((corners[1] - corners[0]).max())
    crop_side = max(_MAX_CROP_RATIO * box_side, _MIN_CROP_SIDE)
    crop_size = (size * min(crop_side / max(image_size), 1)).ceil()
    top_left = (corners.mean(0) - crop_size / 2).clamp(min=0).minimum(size - crop_size).floor()
    left, top, right, bottom = map(int, [*top_left, *(top_left + crop_size)])
    return left, top, right, bottom


def draw_changes(
    image: Image.Image, crop: Crop, changes: BoxChanges, class_names: Sequence[str]
) -> tuple[Image.Image, Image.Image]:
    """Return the crop with the first model's boxes, and with the second model's.

    Args:
        image: the whole image.
        crop: XYXY, in its pixels.
        changes: the boxes. Lost and gained ones get thick lines, and the top ones get labels.
        class_names: the name of each class id.
    """
    canvas = image.crop(crop)
    canvas.thumbnail((_MAX_DRAWN_SIDE, _MAX_DRAWN_SIDE))
    scale = canvas.width / (crop[2] - crop[0])

    def build_drawings(table: BoxTable, color: Color, sign: str = "") -> list[BoxDrawing]:
        boxes = (table.boxes * torch.tensor(image.size * 2) - torch.tensor(crop[:2] * 2)) * scale
        is_visible = ((boxes[:, 2:] > 0) & (boxes[:, :2] < torch.tensor(canvas.size))).all(1)
        drawings: list[BoxDrawing] = []
        for row in is_visible.nonzero().flatten().tolist():
            label = ""
            if sign and len(drawings) < _MAX_LABELS:
                label = f"{sign} {class_names[int(table.label[row])]} {table.score[row]:.0%}"
            drawings.append(BoxDrawing(boxes[row].tolist(), label, color, 1.6 if sign else 0.8))
        return drawings

    before = build_drawings(changes.lost, LOST_COLOR, "\N{MINUS SIGN}")
    before += build_drawings(changes.unchanged_before, UNCHANGED_COLOR)
    after = build_drawings(changes.gained, GAINED_COLOR, "+")
    after += build_drawings(changes.unchanged_after, UNCHANGED_COLOR)
    return (
        draw_styled_boxes(canvas, before, _LABEL_FONT_FRACTION),
        draw_styled_boxes(canvas, after, _LABEL_FONT_FRACTION),
    )
