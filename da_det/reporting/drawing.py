"""Drawing boxes and their labels on an image."""

import colorsys
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution

from PIL import Image, ImageDraw, ImageFont

Color = tuple[int, ...]

_MIN_LONG_SIDE = 640  # A smaller image is enlarged, or its labels would cover it.
_MAX_LABEL_LENGTH = 60


@dataclass(frozen=True)
class BoxDrawing:
    """One box to draw."""

    corners: Sequence[float]
    """XYXY, in the pixels of the image."""
    label: str
    color: Color
    line_scale: float = 1.0
    """The line width, as a multiple of the default for the image's size."""


def draw_styled_boxes(
    image: Image.Image, boxes: Iterable[BoxDrawing], min_font_fraction: float = 0.0
) -> Image.Image:
    """Return an RGB copy of `image` with `boxes`, enlarged by an integer factor if it is small.

    Args:
        image: in any mode.
        boxes: earlier ones are drawn over later ones. A label that would overlap another is
            omitted.
        min_font_fraction: the minimum font size of the labels, relative to the image's width.
    """
    scale = math.ceil(_MIN_LONG_SIDE / max(image.size))
    size = image.width * scale, image.height * scale
    canvas = image.convert("RGB").resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(canvas)
    line_width = max(round(max(size) / 450), 2)
    boxes = [box for box in boxes if all(map(math.isfinite, box.corners))]
    for box in reversed(boxes):
        corners = _scale_and_clip(box.corners, scale, size)
        draw.rectangle(corners, outline=box.color, width=max(round(line_width * box.line_scale), 1))

    font_size = max(7 * line_width, round(min_font_fraction * canvas.width))
    font = _load_font(font_size)
    label_height = font_size + 2 * line_width
    label_areas: list[tuple[float, ...]] = []
    for box in boxes:
        text = " ".join(box.label.split())[:_MAX_LABEL_LENGTH]
        if not text:
            continue
        left, top, _, bottom = _scale_and_clip(box.corners, scale, size)
        label_width = font.getlength(text) + 2 * line_width
        x = max(min(left, canvas.width - label_width), 0)
        for y in (top - label_height, bottom, top):
            area = x, y, x + label_width, y + label_height
            is_inside = 0 <= y <= canvas.height - label_height
            if is_inside and not any(_intersects(area, other) for other in label_areas):
                label_areas.append(area)
                draw.rectangle(area, fill=box.color)
                draw.text((x + line_width, y + label_height / 2), text, "black", font, anchor="lm")
                break
    return canvas


def draw_boxes(
    image: Image.Image,
    boxes_xyxy: Iterable[Sequence[float]],
    labels: list[str],
    class_ids: list[int],
) -> Image.Image:
    """Return a copy of `image` with boxes in one color per class. See `draw_styled_boxes`.

    Args:
        image: in any mode.
        boxes_xyxy: in the pixels of `image`.
        labels: the text of each box.
        class_ids: the class of each box, which decides its color.
    """
    boxes = [
        BoxDrawing(corners, label, _get_class_color(class_id))
        for corners, label, class_id in zip(boxes_xyxy, labels, class_ids, strict=True)
    ]
    return draw_styled_boxes(image, boxes)


def draw_detections(
    image: Image.Image,
    boxes_xyxy: list[list[float]],
    class_ids: list[int],
    scores: list[float],
    class_names: list[str],
) -> Image.Image:
    """Call `draw_boxes` with labels that are made of `class_names` and `scores`."""
    labels = [
        f"{class_names[class_id]} {score:.0%}"
        for class_id, score in zip(class_ids, scores, strict=True)
    ]
    return draw_boxes(image, boxes_xyxy, labels, class_ids)


def _scale_and_clip(
    corners: Sequence[float], scale: int, size: tuple[int, int]
) -> tuple[int, int, int, int]:
    width, height = size
    left, right = sorted(round(min(max(float(x) * scale, 0), width - 1)) for x in corners[0::2])
    top, bottom = sorted(round(min(max(float(y) * scale, 0), height - 1)) for y in corners[1::2])
    return left, top, right, bottom


def _intersects(first: Sequence[float], second: Sequence[float]) -> bool:
    overlaps_in_x = first[0] < second[2] and second[0] < first[2]
    return overlaps_in_x and first[1] < second[3] and second[1] < first[3]


def _get_class_color(class_id: int) -> Color:
    """Return a color that is light enough for black text. Hues are a golden angle apart."""
    hue = (0.14 + 0.382 * class_id) % 1
    return tuple(round(255 * channel) for channel in colorsys.hls_to_rgb(hue, 0.62, 1))


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's font, since Pillow's default has few glyphs beyond ASCII."""
    path = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(path), size)
