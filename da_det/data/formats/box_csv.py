"""Tables with a header and one box per row, as Roboflow, TensorFlow and Open Images write them."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from da_det.data.images import ImageError, inspect_image
from da_det.data.reading.class_names import parse_class_name
from da_det.data.reading.file_index import DatasetPath, parse_split_name
from da_det.data.reading.format_registry import read_label_files, register_format
from da_det.data.reading.image_resolver import add_listed_images
from da_det.data.reading.records import Dataset, Record, make_annotation, parse_image_size
from da_det.data.reading.text import prefix_errors, read_ascii_prefix, read_text

Row = dict[str, str]
"""The cells of one row under the keys of `_COLUMN_ALIASES`, and its line number under "line"."""

# The accepted names of each column, in lower case and without spaces or punctuation.
_COLUMN_ALIASES = {
    "image": ("filename", "imagename", "imagepath", "filepath", "image", "file", "path", "imageid"),
    "class": ("class", "classname", "label", "labelname", "category", "categoryname", "name"),
    "xmin": ("xmin", "x1", "left"),
    "ymin": ("ymin", "y1", "top"),
    "xmax": ("xmax", "x2", "right"),
    "ymax": ("ymax", "y2", "bottom"),
    "width": ("width", "imagewidth"),
    "height": ("height", "imageheight"),
    "crowd": ("isgroupof", "iscrowd", "difficult"),
    "split": ("split", "subset"),
}
_CORNER_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
_REQUIRED_COLUMNS = ("image", "class", *_CORNER_COLUMNS)
_NUMERIC_COLUMNS = (*_CORNER_COLUMNS, "width", "height")
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d?[.,]\d{3}")  # 1,234 may be 1234 or 1.234.
_MAX_HEADER_LINE = 20


class _Header(NamedTuple):
    delimiter: str
    columns: list[str]


@register_format("CSV", order=110)
def read_csv(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """Classes are in alphabetical order. Corners are in pixels, except in Open Images."""
    headers = {}
    for path in dataset_path.find_files(".csv", ".tsv"):
        if header := _find_header(path):
            headers[path] = header
    dataset = read_label_files(
        dataset_path, list(headers), lambda path: _read_file(path, headers[path], load_annotations)
    )
    if dataset is not None:
        dataset.assign_class_ids()
    return dataset


def _find_header(path: str) -> _Header | None:
    """Return the first line that has all of the required columns."""
    for line in read_ascii_prefix(path).splitlines()[:_MAX_HEADER_LINE]:
        for delimiter in ",;\t|":
            columns = _normalize_column_names(next(csv.reader([line], delimiter=delimiter)))
            if all(set(columns).intersection(_COLUMN_ALIASES[key]) for key in _REQUIRED_COLUMNS):
                return _Header(delimiter, columns)
    return None


def _normalize_column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[^a-z\d]", "", cell.lower()) for cell in cells]


def _read_file(path: str, header: _Header, load_annotations: bool) -> Dataset:
    rows = list(_iter_rows(path, header))
    rows_by_image = defaultdict(list)
    for row in rows:
        rows_by_image[row["image"]].append(row)

    # Few users download all of Open Images, so its missing images give one warning.
    is_open_images = {"imageid", "labelname"} <= set(header.columns)
    dataset = Dataset([], [])
    are_images_required = load_annotations and not is_open_images
    records = add_listed_images(dataset, list(rows_by_image), path, are_images_required)
    if is_open_images and dataset.records and len(dataset.records) < len(records):
        missing_count = len(records) - len(dataset.records)
        dataset.problems.clear()
        message = f"{missing_count:,} of its images were not found, so they are skipped."
        dataset.add_issue(path, message, fatal=False)
    if not load_annotations:
        return dataset

    images = {record["file_name"] for record in dataset.records}
    display_names = _read_class_descriptions(path, dataset) if is_open_images else {}
    decimal_marks = _detect_decimal_marks(rows, header.delimiter)
    if is_open_images:
        decimal_marks.add(".")
    for record, image_rows in zip(records, rows_by_image.values(), strict=True):
        if record["file_name"] not in images:
            continue
        record["annotations"] = []
        for row in image_rows:
            with dataset.collect_errors(path, f"line {row['line']}: "):
                row["class"] = display_names.get(row["class"], row["class"])
                _add_row(record, row, decimal_marks, is_normalized=is_open_images)

    if os.path.basename(path) == "_annotations.csv":  # Roboflow has no row for an empty image.
        for image in DatasetPath(Path(path).parent, max_depth=0).images:
            if image not in images:
                dataset.records.append({"file_name": image, "annotations": []})
                message = "it has no row, so it counts as an image without objects."
                dataset.add_issue(image, message, fatal=False)
    return dataset


def _locate_columns(header: _Header) -> dict[str, int]:
    """Return the index of each column of `_COLUMN_ALIASES` that the header has."""
    column_indices = {}
    for key, aliases in _COLUMN_ALIASES.items():
        indices = []
        for alias in aliases:
            indices += [index for index, name in enumerate(header.columns) if name == alias]
        if len(indices) > 1 and key not in ("image", "crowd"):
            raise ValueError(f"{len(indices)} of its columns could be the {key}. Keep one of them.")
        if indices:
            column_indices[key] = indices[0]
    if {"angle", "rotation", "x3"} & set(header.columns):
        raise ValueError("its boxes are rotated, which CSV does not support. Export them as DOTA.")
    return column_indices


def _iter_rows(path: str, header: _Header) -> Iterator[Row]:
    column_indices = _locate_columns(header)
    last_index = max(column_indices.values())
    stream = io.StringIO(read_text(path, max_mebibytes=512), newline="")
    reader = csv.reader(stream, delimiter=header.delimiter, skipinitialspace=True)
    if not any(_normalize_column_names(cells) == header.columns for cells in reader):
        raise ValueError("a quotation mark above its header is not closed.")
    for cells in reader:
        if not "".join(cells).strip() or _is_repeated_header(cells, header, last_index):
            continue
        has_valid_length = len(cells) > last_index and not any(cells[len(header.columns) :])
        if not has_valid_length or not cells[column_indices["image"]].strip():
            raise ValueError(
                f"line {reader.line_num} must name an image and have the {len(header.columns)} "
                "columns of the header. Remove the line, or quote the values that contain "
                f"{header.delimiter!r}."
            )
        row = {key: cells[index].strip() for key, index in column_indices.items()}
        row["line"] = str(reader.line_num)
        yield row


def _is_repeated_header(cells: list[str], header: _Header, probe_index: int) -> bool:
    """Concatenated tables repeat the header. One character rejects most rows quickly."""
    if len(cells) <= probe_index:
        return False
    if cells[probe_index].strip()[:1].lower() != header.columns[probe_index][:1]:
        return False
    return _normalize_column_names(cells) == header.columns


def _detect_decimal_marks(rows: list[Row], delimiter: str) -> set[str]:
    """Return which of "." and "," the unambiguous numbers in the table use as a decimal mark."""
    values = {row[key] for row in rows for key in _NUMERIC_COLUMNS if key in row}
    characters = set("".join(value for value in values if not _AMBIGUOUS_NUMBER.fullmatch(value)))
    decimal_marks = characters & {".", ","}
    if not decimal_marks and delimiter == ",":
        return {"."}
    return decimal_marks


def _parse_number(text: str, decimal_marks: set[str]) -> float:
    if _AMBIGUOUS_NUMBER.fullmatch(text) and decimal_marks != {text[-4]}:
        raise ValueError(
            f"{text} may have a decimal mark or a thousands separator. Write it without either."
        )
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{text!r} is not a number.") from None


def _add_row(record: Record, row: Row, decimal_marks: set[str], is_normalized: bool) -> None:
    """Add the image size, the split and the box of `row` to `record`."""
    width = _parse_number(row.get("width") or "0", decimal_marks)
    height = _parse_number(row.get("height") or "0", decimal_marks)
    for key, value in parse_image_size(width, height).items():
        if record.setdefault(key, value) != value:
            raise ValueError("its width and height differ from those in the image's other rows.")
    if split := parse_split_name(row.get("split", "")):
        record["split"] = split

    # An image without objects has a row whose cells are blank, or whose corners are all zero.
    if not any(row[key] for key in ("class", *_CORNER_COLUMNS)):
        return
    box = [_parse_number(row[key], decimal_marks) for key in _CORNER_COLUMNS]
    if not any(box):
        return
    if is_normalized:
        if not all(-0.5 <= value <= 1.5 for value in box):
            raise ValueError("the corners of Open Images are fractions of the image, from 0 to 1.")
        try:
            image_size = inspect_image(record["file_name"]).size
        except ImageError:  # `verify_images` reports it.
            return
        box = [value * side for value, side in zip(box, image_size * 2, strict=True)]
    annotation = make_annotation(parse_class_name(row["class"]), box, row.get("crowd"))
    record["annotations"].append(annotation)


def _read_class_descriptions(label_file: str, dataset: Dataset) -> dict[str, str]:
    """Return the names of Open Images' class ids, such as Car for /m/0k4j, from nearby tables."""
    label_directory = Path(label_file).parent
    names: dict[str, str] = {}
    for directory in (label_directory.parent, label_directory.parent / "metadata", label_directory):
        for path in sorted([*directory.glob("*class-desc*.csv"), *directory.glob("classes.csv")]):
            dataset.label_files.add(str(path))
            with prefix_errors(f"{path}: "):
                rows = list(csv.reader(read_text(str(path)).splitlines()))
            names |= {row[0]: row[1] for row in rows if len(row) > 1 and row[1]}
    return names
