import math

import numpy as np
import pytest
from PIL import Image

from da_det.reporting.drawing import draw_boxes


@pytest.mark.parametrize(("side", "scale"), [(64, 10), (2000, 1)])
def test_boxes_are_drawn_at_their_coordinates_in_their_class_color(side, scale):
    image = Image.new("L", (side, side))
    boxes = [[side * eighths / 8 for eighths in (left, 4, left + 1, 6)] for left in (1, 3, 5)]
    pixels = np.asarray(draw_boxes(image, boxes, ["a", "грузовик 車\n", ""], [0, 1, 0]))
    row = pixels[side * scale * 5 // 8]
    first, second, third = (tuple(row[int(box[0] * scale)]) for box in boxes)
    assert first == third != second
    assert any(first)
    assert any(second)
    assert not row[side * scale * 3 // 16].any()
    assert image.getbbox() is None


def test_label_of_an_out_of_bounds_box_is_visible():
    boxes = [(700, 700, -50, -50), (math.nan, 0, 5, 5)]
    image = Image.new("RGB", (640, 640))
    unlabelled = draw_boxes(image, boxes, ["", ""], [0, 0])
    labelled = draw_boxes(image, boxes, ["car", "car"], [0, 0])
    assert unlabelled.tobytes() != labelled.tobytes()
