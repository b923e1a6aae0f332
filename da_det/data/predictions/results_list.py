"""Resolving the image ids and category ids of a bare list of COCO results."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from da_det.data.predictions.rows import (
    Row,
    get_class_name,
    get_file_name,
)
from da_det.data.reading.class_names import normalize_class_name
from da_det.data.reading.image_resolver import get_stem
from da_det.data.reading.records import Dataset

logger = logging.getLogger(f"detectron2.{__name__}")


def complete_results_list(
    rows: list[Row], dataset: Dataset, dataset_name: str, class_names: Sequence[str]
) -> dict[str, Any]:
    """Return a full COCO document for a bare list, with the names of the ids that it uses."""
    paths_by_id = _index_images_by_id(dataset)
    unnamed_image_ids = {row["image_id"] for row in rows if not get_file_name(row)}
    uses_dataset_ids = unnamed_image_ids <= paths_by_id.keys() and not any(
        _contradicts_image_id(row, paths_by_id) for row in rows
    )
    if not uses_dataset_ids:
        paths_by_id = _index_images_by_stem(dataset)
    images = []
    for image_id in unnamed_image_ids:
        paths = paths_by_id.get(image_id, [])
        if len(paths) != 1:
            raise ValueError(
                f"it is a bare list, and its image_id {image_id!r} is the id or the file name stem "
                f"of {len(paths)} images in {dataset_name}. Add a file_name to each row."
            )
        images.append({"id": image_id, "file_name": paths[0]})
    for path in _list_images_without_rows(rows, dataset, dataset_name, images):
        images.append({"id": ("without rows", path), "file_name": path})
    images.sort(key=lambda image: image["file_name"])

    unnamed_category_ids = {row["category_id"] for row in rows if not get_class_name(row)}
    class_by_id = {category_id: name for name, category_id in dataset.category_ids.items()}
    if unnamed_category_ids and not (uses_dataset_ids and class_by_id):
        class_by_id = _name_category_ids(unnamed_category_ids, class_names, class_by_id)
    categories = [{"id": category_id, "name": name} for category_id, name in class_by_id.items()]
    return {"images": images, "categories": categories, "annotations": rows}


def _list_images_without_rows(
    rows: list[Row], dataset: Dataset, dataset_name: str, images_with_ids: list[Row]
) -> list[str]:
    """A bare list cannot list an image without detections, so it covers the whole dataset."""
    stems = {get_stem(name) for name in map(get_file_name, rows) if name}
    paths = {record["file_name"] for record in dataset.records}
    unnamed_paths = {path for path in paths if get_stem(path) not in stems}
    if stems and unnamed_paths == paths:
        raise ValueError(f"none of its file names is that of an image in {dataset_name}.")
    return sorted(unnamed_paths - {image["file_name"] for image in images_with_ids})


def _index_images_by_id(dataset: Dataset) -> dict[Any, list[str]]:
    image_ids = dataset.image_ids
    if dataset.format == "registered":
        image_ids = {record["file_name"]: record.get("image_id", "") for record in dataset.records}
    paths_by_id = defaultdict(list)
    for path, image_id in image_ids.items():
        paths_by_id[image_id].append(path)
    return paths_by_id


def _index_images_by_stem(dataset: Dataset) -> dict[Any, list[str]]:
    """Ultralytics' "image_id" is the stem of the file name, as an integer if it is numeric."""
    paths_by_stem: dict[Any, list[str]] = defaultdict(list)
    for record in dataset.records:
        stem = get_stem(record["file_name"])
        paths_by_stem[stem].append(record["file_name"])
        if stem.isdecimal():
            paths_by_stem[int(stem)].append(record["file_name"])
    return paths_by_stem


def _contradicts_image_id(row: Row, paths_by_id: dict[Any, list[str]]) -> bool:
    """Return whether the row's "image_id" is not the id that the dataset gives its "file_name"."""
    file_name = get_file_name(row)
    if file_name is None or "image_id" not in row:
        return False
    return get_stem(file_name) not in map(get_stem, paths_by_id.get(row["image_id"], ()))


def _name_category_ids(
    category_ids: set[Any], class_names: Sequence[str], dataset_class_by_id: dict[int, str]
) -> dict[int, str]:
    """Name the category ids of a list that was not written with the dataset's own ids."""
    suggestion = 'Add a "category_name" to each row, or write a COCO file with "categories".'
    names = list(map(normalize_class_name, class_names))
    if not names:
        if dataset_class_by_id:
            return dataset_class_by_id
        raise ValueError(f"it is a bare list, and its category ids have no names. {suggestion}")

    numberings = [dict(enumerate(names, first_id)) for first_id in (0, 1)]
    numberings = [numbering for numbering in numberings if category_ids <= numbering.keys()]
    if dataset_class_by_id:
        for numbering in numberings:
            if all(numbering[key] == dataset_class_by_id.get(key) for key in category_ids):
                return numbering
        raise ValueError(
            "its image ids are not the dataset's, so its category ids could number the classes "
            f"{names} or be the dataset's {dataset_class_by_id}. {suggestion}"
        )
    if len(numberings) != 1:
        raise ValueError(
            f"it is a bare list, and its category ids {sorted(category_ids)} do not show whether "
            f"they number the classes {names} from 0 or from 1. {suggestion}"
        )
    logger.warning(
        f"The predictions have no class names, so their ids are read as {numberings[0]}."
    )
    return numberings[0]
