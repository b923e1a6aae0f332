"""Pre-labels as files that CVAT and Label Studio import."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from da_det.structures import BoxTable
from da_det.utils.files import write_file, write_json

IMAGE_DIRECTORY = "labels"
COCO_FILE = "labels.json"
TASKS_FILE = "label_studio.json"
INTERFACE_FILE = "label_studio.xml"


@dataclass(frozen=True)
class ExportedImage:
    """A file in `IMAGE_DIRECTORY`, with its size in pixels and its pre-labels."""

    file_name: str
    width: int
    height: int
    boxes: BoxTable


def write_prelabels(
    output_directory: Path, images: Sequence[ExportedImage], class_names: Sequence[str]
) -> None:
    """Write the annotation files. They omit scores and model names, which could bias an annotator.

    Args:
        output_directory: the parent of `IMAGE_DIRECTORY`.
        images: the images and their boxes.
        class_names: the name of each class id.
    """
    write_json(output_directory / TASKS_FILE, [_build_task(x, class_names) for x in images])
    write_file(output_directory / INTERFACE_FILE, _build_interface(class_names))
    write_json(output_directory / COCO_FILE, _build_coco(images, class_names))


def _scale_boxes(table: BoxTable, width: float, height: float) -> list[tuple[int, list[float]]]:
    """Return the class id and the XYWH box of each row, in an image of the given size."""
    boxes = []
    for class_id, corners in zip(table.label.tolist(), table.boxes.tolist(), strict=True):
        left, top, right, bottom = corners
        box = [left * width, top * height, (right - left) * width, (bottom - top) * height]
        boxes.append((class_id, [round(value, 3) for value in box]))
    return boxes


def _build_coco(images: Sequence[ExportedImage], class_names: Sequence[str]) -> dict[str, Any]:
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        for class_id, box in _scale_boxes(image.boxes, image.width, image.height):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": class_id + 1,
                "bbox": box,
                "area": round(box[2] * box[3], 3),
                "segmentation": [],
                "iscrowd": 0,
            }
            annotations.append(annotation)
    return {
        "info": {"description": "Model-labelled, to be corrected"},
        "licenses": [],
        "categories": [
            {"id": category_id, "name": name, "supercategory": ""}
            for category_id, name in enumerate(class_names, 1)
        ],
        "images": [
            {"id": image_id, "file_name": x.file_name, "width": x.width, "height": x.height}
            for image_id, x in enumerate(images, 1)
        ],
        "annotations": annotations,
    }


def _build_task(image: ExportedImage, class_names: Sequence[str]) -> dict[str, Any]:
    """Return a Label Studio task, whose boxes are in percent of the image's sides."""
    regions = []
    for index, (class_id, box) in enumerate(_scale_boxes(image.boxes, 100, 100)):
        value = dict(zip(("x", "y", "width", "height"), box, strict=True))
        region = {
            "id": f"box{index}",
            "from_name": "label",
            "to_name": "image",
            "type": "rectanglelabels",
            "original_width": image.width,
            "original_height": image.height,
            "value": {**value, "rotation": 0, "rectanglelabels": [class_names[class_id]]},
        }
        regions.append(region)
    url = f"/data/local-files/?d={IMAGE_DIRECTORY}/{quote(image.file_name, errors='replace')}"
    return {"data": {"image": url}, "predictions": [{"model_version": "da_det", "result": regions}]}


def _build_interface(class_names: Sequence[str]) -> str:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    labels = ElementTree.SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in class_names:
        ElementTree.SubElement(labels, "Label", value=name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode") + "\n"
