"""YOLO text labels, as boxes or polygons, with a data.yaml or with files of class names."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from da_det.data.formats.yolo.names import (
    NAME_FILE_SUFFIXES,
    YAML_SUFFIXES,
    ClassList,
    ClassListResolver,
    map_class_indices,
    read_class_list,
)
from da_det.data.formats.yolo.rows import are_polygon_rows, convert_row, read_label_rows
from da_det.data.reading.file_index import IMAGE_SUFFIXES, DatasetPath, parse_split_name
from da_det.data.reading.format_registry import read_path, register_format
from da_det.data.reading.image_resolver import ImagePathResolver
from da_det.data.reading.label_pairing import filter_siblings, pair_label_files, read_paired_labels
from da_det.data.reading.records import Dataset
from da_det.data.reading.text import PARSE_ERRORS, read_json, read_lines, read_yaml
from da_det.data.reading.unused import mark_unused_files

_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")


@register_format("YOLO", order=50)
def read_yolo(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """The path is a data.yaml, an image list, a directory, or a file of class names."""
    path = str(dataset_path.path)
    if dataset_path.path.is_dir():
        return _read_directory(dataset_path.with_counterpart, load_annotations)
    parent = DatasetPath(dataset_path.path.parent)
    if dataset_path.find_files(*NAME_FILE_SUFFIXES):
        return _read_directory(parent.with_counterpart, load_annotations, names_file=path)
    if dataset_path.find_files(".data"):
        return _read_directory(parent.with_counterpart, load_annotations)
    if dataset_path.find_files(*YAML_SUFFIXES):
        config = read_yaml(path)
        if isinstance(config, dict) and any(key.lower() in _SPLIT_KEYS for key in config):
            return _read_splits(path, config, load_annotations, names_file=path)
        return _read_directory(parent, load_annotations, names_file=path)
    if dataset_path.find_files(".txt"):
        lines = read_lines(path)
        if lines and lines[0].lower().endswith(IMAGE_SUFFIXES):
            return _read_splits(path, {"train": path}, load_annotations)
    return None


def _read_directory(
    root: DatasetPath, load_annotations: bool, names_file: str | None = None
) -> Dataset | None:
    label_files = [
        path for path in root.find_files(".txt") if not path.lower().endswith(NAME_FILE_SUFFIXES)
    ]
    pairs = pair_label_files(label_files, root.images)
    if not (pairs and names_file) and not any(map(_starts_with_numbers, pairs.values())):
        return None
    images = filter_siblings(root.images, pairs)
    dataset = _read_labels(images, pairs, root.path, names_file, load_annotations)
    dataset.directories.add(str(root.path))
    unpaired_files = set(filter_siblings(label_files, pairs.values())) - set(pairs.values())
    dataset.report_unpaired(filter(_starts_with_numbers, unpaired_files), pairs)
    return dataset


def _starts_with_numbers(path: str) -> bool:
    with suppress(*PARSE_ERRORS):
        return bool(re.match(r"[\d.]+[\s,]+[-\d.]", read_lines(path)[0]))
    return False


def _read_splits(
    config_file: str, config: dict[str, Any], load_annotations: bool, names_file: str | None = None
) -> Dataset:
    listing = _list_split_images(config_file, config, load_annotations)
    splits: dict[str, str | None] = {}
    for record in listing.records:
        splits.setdefault(record["file_name"], record["split"])

    pairs = {}
    other_formats = Dataset([], [])
    if load_annotations:
        for image in splits:
            if label_file := _find_label_file(image):
                pairs[image] = label_file
        other_formats = _read_other_formats(listing.directories, pairs)
    other_images = {record["file_name"] for record in other_formats.records}
    images = sorted(splits.keys() - other_images)
    dataset = _read_labels(images, pairs, Path(config_file).parent, names_file, load_annotations)
    if other_images and not images:
        dataset.format = other_formats.format
        dataset.classes = read_class_list(config_file).class_names
    dataset.extend(other_formats)

    dataset.problems += listing.problems
    dataset.label_files.add(config_file)
    dataset.directories |= listing.directories
    for record in dataset.records:
        record["split"] = splits.get(record["file_name"])
    return dataset


def _list_split_images(config_file: str, config: dict[str, Any], required: bool) -> Dataset:
    """Return a record with a "split" for each image in the directories and lists of `config`."""
    config_directory = Path(config_file).parent
    roots = _list_dataset_roots(config_directory, str(config.get("path", "")).replace("\\", "/"))
    config = {key.lower(): value for key, value in config.items()}  # CVAT writes "Train".
    listing = Dataset([], [])
    for key in _SPLIT_KEYS:
        value = config.get(key) or []
        for name in [value] if isinstance(value, str) else value:
            path = _resolve_split_path(name, config_directory, roots)
            start_index = len(listing.records)
            if path is None:
                message = f"{key}: {name} was not found, so it is skipped."
                listing.add_issue(config_file, message, fatal=False)
            elif os.path.isdir(path):
                listing.directories.add(path)
                listing.records += [{"file_name": image} for image in DatasetPath(path).images]
            else:
                resolver = ImagePathResolver([Path(path).parent, *roots])
                resolver.add_images(listing, read_lines(path), path, required)
            for record in listing.records[start_index:]:
                record["split"] = parse_split_name(key)
    return listing


def _resolve_split_path(name: str, config_directory: Path, roots: list[Path]) -> str | None:
    if name.startswith("../"):
        # Roboflow writes ../train/images for the train/images that is next to the file.
        resolver = ImagePathResolver([config_directory])
        if path := resolver.resolve_path(name.removeprefix("../"), os.path.isdir):
            return path
    return ImagePathResolver(roots).resolve_path(name, os.path.exists)


def _list_dataset_roots(config_directory: Path, stated_root: str) -> list[Path]:
    """Return the directories that the key `path` may mean, including Ultralytics' defaults."""
    if not stated_root:
        return [config_directory, config_directory / "datasets"]
    bases = [config_directory / "datasets", Path.cwd()]
    with suppress(*PARSE_ERRORS):
        settings = read_json(os.path.expanduser("~/.config/Ultralytics/settings.json"))
        bases.append(Path(settings["datasets_dir"]))
    parent = config_directory.parent
    bases += [Path.cwd() / "datasets", parent, parent / "datasets"]
    fallback_roots = [Path(os.path.normpath(base / stated_root)) for base in bases]
    return [config_directory / stated_root, config_directory, *fallback_roots]


def _find_label_file(image: str) -> str | None:
    sibling_file = image.rpartition(".")[0] + ".txt"
    candidates = ["/labels/".join(sibling_file.rsplit("/images/", 1)), sibling_file]
    return next(filter(os.path.isfile, candidates), None)


def _read_other_formats(split_directories: set[str], pairs: dict[str, str]) -> Dataset:
    """Read the split directories that have no YOLO labels, such as those with a labelTxt/."""
    dataset = Dataset([], [])
    read_images = set(pairs)
    for directory in sorted(split_directories):
        split_path = DatasetPath(directory)
        images = set(split_path.images)
        if not images or not images.isdisjoint(read_images):
            continue
        subset = read_path(directory, labels=True)
        if subset is None:
            # List the label directory as unused, so that labels in an unknown format are reported.
            subset = Dataset([{"file_name": image} for image in images], [])
            mark_unused_files(subset, split_path.with_counterpart)
        subset.records = [
            record
            for record in subset.records
            if record["file_name"] in images and "annotations" in record
        ]
        read_images |= images
        dataset.format = dataset.format or subset.format
        dataset.extend(subset)
    return dataset


def _read_labels(
    images: list[str],
    pairs: dict[str, str],
    root: Path,
    names_file: str | None,
    load_annotations: bool,
) -> Dataset:
    """Read the label files in `pairs`. `names_file` is the class list that the user passed."""
    if not load_annotations or not images:
        return Dataset([{"file_name": image} for image in images], [])
    dataset = Dataset([], [])
    resolve_class_list = cache(ClassListResolver(dataset, root, names_file).resolve_class_list)
    default_directory = os.path.dirname(min(pairs.values())) if pairs else str(root)
    images_by_class_list = defaultdict(list)
    for image in images:
        directory = os.path.dirname(pairs[image]) if image in pairs else default_directory
        images_by_class_list[resolve_class_list(directory)].append(image)
    for class_list, group_images in images_by_class_list.items():
        dataset.extend(_read_group(group_images, pairs, class_list))
    dataset.records.sort(key=lambda record: record["file_name"])
    return dataset


def _read_group(images: list[str], pairs: dict[str, str], class_list: ClassList) -> Dataset:
    """Read the label files of `images`, which share one class list."""
    group_pairs = {image: pairs[image] for image in images if image in pairs}
    read_file = partial(read_label_rows, len(class_list.lines))
    dataset = read_paired_labels(images, group_pairs, read_file, load_annotations=True)
    dataset.classes = class_list.class_names
    rows_by_file = {}
    used_indices: set[int] = set()
    for record in dataset.records:
        if rows := record.get("rows"):
            rows_by_file[pairs[record["file_name"]]] = rows
            used_indices.update(int(row[0]) for row in rows)
    class_ids = map_class_indices(class_list, used_indices)
    has_polygons = are_polygon_rows(rows_by_file, class_list.task)
    for record in dataset.records:
        if rows := record.pop("rows", None):
            with dataset.collect_errors(pairs[record["file_name"]]):
                record["annotations"] = [
                    convert_row(row, record, class_ids, has_polygons) for row in rows
                ]
    return dataset
