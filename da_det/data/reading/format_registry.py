"""The registry of file formats, and the selection of a reader for a path."""

import gc
from collections.abc import Callable
from typing import NamedTuple

from da_det.data.reading.class_names import find_case_variants
from da_det.data.reading.file_index import DatasetPath
from da_det.data.reading.image_resolver import get_directory
from da_det.data.reading.records import Dataset
from da_det.data.reading.text import PARSE_ERRORS, describe_error, prefix_errors
from da_det.data.reading.unused import (
    count_unused_files,
    find_unread_labels,
    format_unused_counts,
    mark_unused_files,
)
from da_det.errors import SetupError
from da_det.utils.registry import Registry

Reader = Callable[[DatasetPath, bool], Dataset | None]
"""`reader(dataset_path, load_annotations)` returns None if the path is not in its format."""


class FileFormat(NamedTuple):
    reader: Reader
    order: int


FORMATS: Registry[FileFormat] = Registry("format")


class MissingClassNamesError(ValueError):
    """The labels have only class indices. Another format in the directory may have the names."""


def register_format(name: str, order: int = 1000) -> Callable[[Reader], Reader]:
    """Return a decorator that registers a `Reader`.

    Args:
        name: the name of the format, as `check` prints it.
        order: readers are tried in ascending order, and the first result is used.
    """

    def register_reader(reader: Reader) -> Reader:
        FORMATS.register(name)(FileFormat(reader, order))
        return reader

    return register_reader


def get_format_names() -> list[str]:
    """Return the names of the formats, in the order in which their readers are tried."""
    return sorted(FORMATS, key=lambda name: FORMATS[name].order)


def read_path(path: str, labels: bool) -> Dataset | None:
    """Read a dataset with the first reader that recognises it. Return None if none does.

    Args:
        path: a file or directory.
        labels: whether to load annotations. If false, only the images are listed.
    """
    # A large dataset is millions of lists and dicts, which the collector would scan repeatedly.
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        return _run_readers(path, labels)
    finally:
        if was_gc_enabled:
            gc.enable()


def _run_readers(path: str, load_annotations: bool) -> Dataset | None:
    dataset_path = DatasetPath(path)
    class_names_error = None
    for name in get_format_names():
        try:
            dataset = FORMATS[name].reader(dataset_path, load_annotations)
        except MissingClassNamesError as error:
            class_names_error = error
            continue
        except PARSE_ERRORS as error:
            raise SetupError(f"Cannot read {path}: {describe_error(error)}") from error
        if dataset is None:
            continue
        dataset.format = dataset.format or name
        if dataset_path.path.is_dir():
            dataset.directories.add(str(dataset_path.path))
        if load_annotations:
            _finalize_annotations(dataset, dataset_path)
        mark_unused_files(dataset, dataset_path)
        return dataset
    if class_names_error:
        raise SetupError(f"Cannot read {path}: {class_names_error}")
    return None


def _finalize_annotations(dataset: Dataset, dataset_path: DatasetPath) -> None:
    """Apply the rules that hold for every format."""
    dataset.remove_placeholder_boxes()
    dataset.normalize_classes()
    for variants in find_case_variants(dataset.classes):
        message = (
            f"the class names {' and '.join(map(repr, variants))} differ only in case. If they "
            "are one class, merge them with DA.CLASS_MAP."
        )
        if not any(issue.cause == message for issue in dataset.problems):
            dataset.add_issue(str(dataset_path.path), message, fatal=False)
    if dataset_path.path.is_dir():
        for record in dataset.records:
            record.setdefault("split", dataset_path.get_split(get_directory(record["file_name"])))


def build_unknown_format_error(path: str) -> SetupError:
    """Return the error for a `path` in which no reader finds labels, listing what it contains."""
    contents = read_path(path, labels=False)
    has_images = contents is not None
    if contents is None:
        contents = Dataset([], [])
        mark_unused_files(contents, DatasetPath(path))
    format_names = ", ".join(get_format_names())
    if unread_labels := find_unread_labels(contents):
        issue = unread_labels[0]
        return SetupError(
            f"No labels can be read from {path}. {issue.file}: {issue.cause} The supported "
            f"formats are: {format_names}."
        )
    if has_images:
        return SetupError(
            f"No labels can be read from {path}. Pass an annotation file, or a directory with "
            "labels and images. A directory of images alone can only be a target."
        )
    message = f"{path} holds no images in any supported format: {format_names}."
    if contents.unused:
        message += f" Not used: {format_unused_counts(count_unused_files(contents))}."
    return SetupError(message)


def read_label_files(
    dataset_path: DatasetPath, label_files: list[str], read_file: Callable[[str], Dataset]
) -> Dataset | None:
    """Read label files that each list their own images, such as one per split, as one dataset.

    Args:
        dataset_path: the path that contains the files.
        label_files: the files. If there are none, the result is None.
        read_file: reads one file.
    """
    if not label_files:
        return None
    dataset = Dataset([], [], label_files=set(label_files))
    label_file_by_image: dict[str, str] = {}
    for label_file in label_files:
        with prefix_errors(dataset_path.get_message_prefix(label_file)):
            subset = read_file(label_file)
        if len(label_files) > 1:
            split = dataset_path.get_split(label_file)
            for image_id, record in enumerate(subset.records, len(dataset.records)):
                first_file = label_file_by_image.setdefault(record["file_name"], label_file)
                if first_file != label_file:
                    raise ValueError(
                        f"{first_file} and {label_file} list the same images. Pass one of them."
                    )
                record["image_id"] = image_id
                record.setdefault("split", split)
        dataset.extend(subset)
    return dataset
