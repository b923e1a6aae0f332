"""COCO JSON."""

import os
from contextlib import suppress
from typing import Any

from pycocotools.mask import frPyObjects

from da_det.data.images import ImageError, inspect_image
from da_det.data.reading.class_names import normalize_class_name, parse_class_name
from da_det.data.reading.file_index import DatasetPath
from da_det.data.reading.format_registry import read_label_files, register_format
from da_det.data.reading.image_resolver import add_listed_images
from da_det.data.reading.records import (
    XYWH,
    Dataset,
    Record,
    get_box_corners,
    make_annotation,
    parse_image_size,
)
from da_det.data.reading.shapes import compute_polygon_bounds, compute_rotated_box_bounds
from da_det.data.reading.text import PARSE_ERRORS, describe_error

_OTHER_TASKS = ("person_keypoints_", "captions_", "panoptic_", "stuff_", "labels_", "image_info_")


@register_format("COCO JSON", order=60)
def read_coco(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """Classes are in the order of their ids, as in Detectron2. Keypoints are not read."""
    documents = dataset_path.json_documents
    is_directory = dataset_path.path.is_dir()
    label_files = [path for path in documents if _is_coco(documents[path], is_directory)]
    label_files = _filter_by_prefix(label_files, "instances_") or label_files
    dataset = read_label_files(
        dataset_path, label_files, lambda path: _read_file(path, documents[path], load_annotations)
    )
    if dataset is not None:
        other_files = [path for path in documents if path not in dataset.label_files]
        other_task_files = _filter_by_prefix(other_files, *_OTHER_TASKS)
        dataset.mark_unused("files of other COCO tasks", other_task_files)
    return dataset


def _is_coco(document: Any, is_in_directory: bool) -> bool:
    if not isinstance(document, dict):
        return False
    if "categories" in document:  # Accept a file without "images", in order to report that key.
        return "images" in document or "annotations" in document
    return "images" in document and not is_in_directory


def _filter_by_prefix(paths: list[str], *prefixes: str) -> list[str]:
    return [path for path in paths if os.path.basename(path).startswith(prefixes)]


def _read_file(path: str, document: dict[str, Any], load_annotations: bool) -> Dataset:
    dataset = Dataset([], [])
    images = document["images"]
    names = [image["file_name"] for image in images]
    records = add_listed_images(dataset, names, path, required=load_annotations)
    records_by_id: dict[str, Record] = {}
    for image, record in zip(images, records, strict=True):
        image_id = _parse_id(image["id"])
        if records_by_id.setdefault(str(image_id), record) is not record:
            raise ValueError(f"two images have the id {image_id!r}. Make the ids unique.")
        record["image_id"] = dataset.image_ids[record["file_name"]] = image_id
        record.update(parse_image_size(image.get("width"), image.get("height")))
    info = document.get("info")
    if isinstance(info, dict) and info.get("contributor") == "Label Studio":
        _apply_orientation_to_sizes(dataset.records)

    with suppress(*PARSE_ERRORS):  # A target does not need valid categories.
        for category in sorted(document["categories"], key=lambda category: int(category["id"])):
            name = normalize_class_name(parse_class_name(category["name"]))
            dataset.category_ids[name] = int(category["id"])
    if load_annotations and not document.get("annotations"):
        _check_no_misplaced_boxes(document)
    if load_annotations and "annotations" in document:
        _read_annotations(dataset, path, document, records_by_id)
    return dataset


def _parse_id(value: Any) -> int | str:
    if isinstance(value, float) and value.is_integer():  # pandas writes 1 as 1.0.
        return int(value)
    return value if isinstance(value, int) else str(value)


def _apply_orientation_to_sizes(records: list[Record]) -> None:
    """Label Studio's boxes describe the upright image, but its sizes ignore EXIF orientation."""
    for record in records:
        with suppress(ImageError):  # `verify_images` reports it.
            header = inspect_image(record["file_name"])
            swapped_size = record.get("height"), record.get("width")
            if header.orientation > 4 and header.size == swapped_size:
                record["width"], record["height"] = header.size


def _check_no_misplaced_boxes(document: dict[str, Any]) -> None:
    for container in [document, *document["images"]]:
        for key, value in container.items():
            if not (isinstance(value, list) and value and isinstance(value[0], dict)):
                continue
            if value[0].keys() & {"bbox", "segmentation", "category_id"}:
                raise ValueError(
                    f"its boxes are under the key {key!r}. Move them to a top-level 'annotations'."
                )


def _read_annotations(
    dataset: Dataset, path: str, document: dict[str, Any], records_by_id: dict[str, Record]
) -> None:
    categories = sorted(document["categories"], key=lambda category: category["id"])
    dataset.classes = [parse_class_name(category["name"]) for category in categories]
    class_ids = {str(_parse_id(category["id"])): index for index, category in enumerate(categories)}
    if len(class_ids) < len(categories):
        raise ValueError("two categories have the same id. Make the ids unique.")
    for record in records_by_id.values():
        record["annotations"] = []

    degenerate_annotations = []
    for row in document["annotations"]:
        try:
            annotation = _parse_annotation(row, _look_up_id(row, "category_id", class_ids))
            _look_up_id(row, "image_id", records_by_id)["annotations"].append(annotation)
            if row.get("segmentation") and "segmentation" not in annotation:
                degenerate_annotations.append(annotation)
        except PARSE_ERRORS as error:
            dataset.add_issue(path, f"annotation {row.get('id')}: {describe_error(error)}")
    # In a dataset with masks, a polygon of under three points is an empty mask, not a missing one.
    if degenerate_annotations and any("segmentation" in box for box in dataset.get_annotations()):
        for annotation in degenerate_annotations:
            annotation["segmentation"] = [annotation["bbox"][:2] * 3]


def _look_up_id[Value](row: Record, key: str, values_by_id: dict[str, Value]) -> Value:
    value = values_by_id.get(str(_parse_id(row[key])))
    if value is None:
        raise ValueError(f"it has the {key} {row[key]!r}, which the file does not list.")
    return value


def _parse_annotation(row: Record, class_id: int) -> Record:
    mask = _parse_segmentation(row.get("segmentation"))
    box = row.get("bbox")
    if not box and mask and isinstance(mask, list):
        coordinates = [value for polygon in mask for value in polygon]
        box = _convert_to_xywh(compute_polygon_bounds(coordinates))
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f"its bbox is {box}, not [x, y, width, height].")
    annotation = make_annotation(class_id, box, row.get("iscrowd"), XYWH)
    attributes = row.get("attributes")
    if mask:
        annotation["segmentation"] = mask
    elif isinstance(attributes, dict) and attributes.get("rotation"):
        # CVAT stores a rotated box before its rotation. The box of a mask is already axis-aligned.
        angle = float(attributes["rotation"])
        corners = compute_rotated_box_bounds(get_box_corners(annotation), angle)
        annotation["bbox"] = _convert_to_xywh(corners)
    return annotation


def _parse_segmentation(segmentation: Any) -> Any:
    """Return the valid polygons, or a compressed RLE, which is what Detectron2 requires."""
    if not segmentation:
        return None
    if isinstance(segmentation, list):
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return [polygon for polygon in polygons if len(polygon) >= 6 and len(polygon) % 2 == 0]
    run_lengths = segmentation["counts"]
    if not isinstance(run_lengths, list):
        return segmentation
    height, width = segmentation["size"]
    if sum(run_lengths) != height * width or min(run_lengths) < 0:
        raise ValueError("the run lengths of its mask do not add up to the mask's size.")
    return frPyObjects(segmentation, height, width)


def _convert_to_xywh(box: list[float]) -> list[float]:
    left, top, right, bottom = box
    return [left, top, right - left, bottom - top]
