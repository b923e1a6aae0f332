"""Reading and validating one dataset, given its path or its registered name."""

import difflib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from da_det.config import get_head_key, get_num_classes
from da_det.data.class_mapping import IGNORE, map_classes, merge_class_names, renumber_classes
from da_det.data.formats import cityscapes
from da_det.data.images import ImageError, is_too_thin, verify_images
from da_det.data.images.hashing import get_file_name
from da_det.data.images.intensity_range import attach_intensity_range
from da_det.data.images.tiles import parse_tile_size
from da_det.data.images.video import extract_frames
from da_det.data.reading.boxes import verify_boxes
from da_det.data.reading.class_names import normalize_class_name
from da_det.data.reading.format_registry import build_unknown_format_error, read_path
from da_det.data.reading.records import Dataset, Record, ValidationIssue
from da_det.data.reading.unused import find_unread_labels
from da_det.errors import SetupError

logger = logging.getLogger(f"detectron2.{__name__}")

_MAX_TARGET_FRAMES = 1000  # shared by all videos of one target
_MIN_FRAMES_PER_VIDEO = 10
_MAX_LISTED_ISSUES = 5


def _register_cityscapes() -> None:
    for variant in cityscapes.VARIANTS:
        for split in ("train", "val"):
            name = f"{variant}_{split}"
            DatasetCatalog.register(name, partial(cityscapes.load_cityscapes, variant, split))
            MetadataCatalog.get(name).thing_classes = cityscapes.CLASSES


_register_cityscapes()


def resolve_dataset_name(name: str | os.PathLike[str]) -> str:
    """Return `name` unchanged if it is registered, and otherwise as an absolute path."""
    if name in DatasetCatalog.list():
        return str(name)
    return os.path.abspath(os.path.expanduser(name))


def read_dataset(name: str, labels: bool) -> Dataset:
    """Read all splits of a dataset.

    Args:
        name: a registered name, or a path in any known format.
        labels: whether to load the annotations.
    """
    dataset = _read_registered(name) if name in DatasetCatalog else _read_files(name, labels)
    _report_issues(name, dataset.problems)
    if not (dataset.records or dataset.clips):
        cause = dataset.problems[0].cause if dataset.problems else "check the path."
        raise SetupError(f"{name} holds no images: {cause}")
    return dataset


def read_unlabelled_dataset(name: str) -> Dataset:
    """Read the images of the dataset `name`, and frames of its videos, without any label.

    The order of the records does not depend on the format of the dataset.
    """
    dataset = read_dataset(name, labels=False)
    records = sorted(map(strip_labels, dataset.records), key=get_file_name)
    for video in dataset.clips:
        max_frames = max(_MAX_TARGET_FRAMES // len(dataset.clips), _MIN_FRAMES_PER_VIDEO)
        try:
            records += [{"file_name": path} for path in extract_frames(video, max_frames)]
        except ImageError as error:
            logger.warning("%s. Skipping it.", error)
    if not records:
        raise SetupError(f"No frame can be read from {name}.")
    return replace(dataset, records=records)


def read_labelled_dataset(name: str, for_evaluation: bool = False) -> Dataset:
    """Read one split of a labelled dataset, and validate its images and boxes.

    Args:
        name: a registered name, or a path in any known format.
        for_evaluation: of a dataset with splits, take "val" or "test" instead of "train".
    """
    dataset = read_dataset(name, labels=True)
    records = dataset.records
    if not all("annotations" in record for record in records):
        raise SetupError(f"{name} has no labels, so it can only be a target (DATASETS.TARGET).")
    if name not in DatasetCatalog:
        records = _select_split(name, records, for_evaluation)
    records = [dict(record) for record in records]  # a catalog may keep its own dicts
    _report_issues(name, verify_images(records) + verify_boxes(records))
    records = [record for record in records if not _has_unusable_shape(record)]
    return replace(dataset, records=records)


def merge_labelled_datasets(
    datasets: Mapping[str, Dataset],
    cfg: CfgNode,
    class_names: Sequence[str] = (),
    for_evaluation: bool = False,
) -> Dataset:
    """Concatenate labelled datasets, with one numbering of their classes.

    The records of the k-th dataset get the "domain" -k.

    Args:
        datasets: results of `read_labelled_dataset`, by name. They are not modified.
        cfg: gives `DA.CLASS_MAP` and the number of classes of the model.
        class_names: the class names of the model. By default, those of the datasets.
        for_evaluation: add the ignore regions as crowd annotations of every class, since a crowd
            region excuses only the detections of its own class.
    """
    num_classes = get_num_classes(cfg)
    mapped = {name: map_classes(dataset, cfg.DA.CLASS_MAP) for name, dataset in datasets.items()}
    merged_names = list(class_names) or merge_class_names(list(mapped.values()))
    merged_names = merged_names or [str(class_id) for class_id in range(num_classes)]
    if len(merged_names) != num_classes:
        origin = "DA.CLASSES" if class_names else " with ".join(datasets)
        raise SetupError(
            f"{get_head_key(cfg, 'NUM_CLASSES')} is {num_classes}, but {origin} has "
            f"{len(merged_names)}: {', '.join(merged_names)}. Set it to {len(merged_names)}."
        )
    records = []
    for dataset_index, (name, dataset) in enumerate(mapped.items()):
        for record in renumber_classes(dataset, merged_names, name):
            for region in record.pop("non_objects", ()):
                if for_evaluation and region["category_id"] == IGNORE:
                    record["annotations"] += [
                        region | {"category_id": class_id, "iscrowd": 1}
                        for class_id in range(num_classes)
                    ]
            records.append(record | {"domain": -dataset_index})
    return Dataset(records, merged_names)


def build_evaluation_dataset(
    name: str, dataset: Dataset, cfg: CfgNode, class_names: Sequence[str]
) -> Dataset:
    """Return a labelled dataset with the class ids and the preprocessing of a model.

    Args:
        name: the path or registered name, for error messages.
        dataset: the result of `read_labelled_dataset(name, for_evaluation=True)`.
        cfg: the config of the model.
        class_names: the class names of the model. If empty, those of the dataset.
    """
    dataset = merge_labelled_datasets({name: dataset}, cfg, class_names, for_evaluation=True)
    for index, record in enumerate(dataset.records):
        record.setdefault("image_id", index)
    return replace(dataset, records=attach_preprocessing(cfg, dataset.records))


def strip_labels(record: Record) -> Record:
    """Return the keys of `record` that locate and decode its image. Any other may be a label."""
    keys = ("file_name", "image_id", "height", "width", "window", "crop")
    return {key: record[key] for key in keys if key in record}


def get_intensity_range(cfg: CfgNode) -> Sequence[float]:
    """Return the intensity range that the user set in `cfg`, or else the fitted one."""
    return cfg.DA.WINDOW or cfg.DA.FITTED_WINDOW


def attach_preprocessing(cfg: CfgNode, records: list[Record]) -> list[Record]:
    """Return one dataset's `records` with the intensity range and the tile size of `cfg`."""
    tile_size = parse_tile_size(cfg.DA.TILE)
    records = attach_intensity_range(records, cfg.DA.WINDOW, cfg.DA.FITTED_WINDOW)
    if not tile_size:
        return records
    return [record | {"tile": tile_size} for record in records]


def _has_unusable_shape(record: Record) -> bool:
    return "width" in record and is_too_thin(record["width"], record["height"])


def _read_registered(name: str) -> Dataset:
    try:
        records = list(DatasetCatalog.get(name))
    except OSError as error:
        raise SetupError(
            f"Cannot read the dataset {name}: {error}. Put the file there, or set "
            "DETECTRON2_DATASETS to the directory that holds your datasets."
        ) from error
    metadata = MetadataCatalog.get(name)
    class_names = [normalize_class_name(str(x)) for x in metadata.get("thing_classes", [])]
    category_ids = {
        class_names[class_id]: category_id
        for category_id, class_id in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()
        if class_id < len(class_names)
    }
    return Dataset(records, class_names, "registered", category_ids=category_ids)


def _read_files(path: str, load_annotations: bool) -> Dataset:
    if not os.path.exists(os.path.expanduser(path)):
        similar_names = difflib.get_close_matches(path, DatasetCatalog.list(), n=1)
        suggestion = "Correct the path, or register the name."
        if similar_names:
            suggestion = f"Did you mean {similar_names[0]}?"
        raise SetupError(
            f"The dataset {path!r} is neither a registered name nor an existing path. {suggestion}"
        )
    dataset = read_path(path, load_annotations)
    if dataset is None:
        raise build_unknown_format_error(path)
    if load_annotations:
        dataset.problems += find_unread_labels(dataset)
    return dataset


def _select_split(name: str, records: list[Record], for_evaluation: bool) -> list[Record]:
    """Return the records of the preferred split, or all `records` if there is no such split."""
    preferences = [("val",), ("test",)] if for_evaluation else [("train", None)]
    for split_names in preferences:
        selected = [record for record in records if record.get("split") in split_names]
        if not selected:
            continue
        if len(selected) < len(records):
            split = selected[0].get("split") or "train"
            logger.warning(
                "Using the %s split of %s: %d of %d images",
                *(split, name, len(selected), len(records)),
            )
        return selected
    return records


def _report_issues(name: str, issues: list[ValidationIssue]) -> None:
    """Raise `SetupError` if any of `issues` is fatal, and otherwise log them as a warning."""
    errors = [issue for issue in issues if issue.fatal]
    reported = errors or issues
    listing = "".join(f"\n  {issue.file}: {issue.cause}" for issue in reported[:_MAX_LISTED_ISSUES])
    if len(reported) > _MAX_LISTED_ISSUES:
        num_omitted = len(reported) - _MAX_LISTED_ISSUES
        listing += f"\n  and {num_omitted} more, which `da-det check {name}` lists."
    if errors:
        raise SetupError(f"Cannot use {name}:{listing}")
    if issues:
        logger.warning("In %s:%s", name, listing)
