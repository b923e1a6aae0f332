"""The files of a dataset that were not read, and the detection of labels among them."""

import os
import re
from contextlib import suppress

from da_det.data.reading.file_index import (
    FOREIGN_SUFFIXES,
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    DatasetPath,
    is_mask_image,
)
from da_det.data.reading.image_resolver import get_directory, get_stem
from da_det.data.reading.records import Dataset, ValidationIssue
from da_det.data.reading.text import read_ascii_prefix

_UNLABELLED_IMAGES = "images that the labels do not cover"
_MEDIA_TYPES = {
    **dict.fromkeys(IMAGE_SUFFIXES, _UNLABELLED_IMAGES),
    **{suffix: f"{suffix[1:].upper()} images" for suffix in FOREIGN_SUFFIXES},
    **dict.fromkeys(VIDEO_SUFFIXES, "videos"),
}

_CORNER_KEY = r"x[_ -]?(?:min|max)|x1|xtl|bbox\w*|bndbox"
_FOUR_NUMBERS = r"(?<![^\s,;|])(?:-?\d[\d.e-]{0,30}[ \t,;|]+){3}-?\d[\d.e-]{0,30}(?![^\s,;|])"
_IMAGE_NAME = "(?:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + r")\b"
_JSON_LABELS = (
    r'"(?:[\w-]{0,20}box(?:es|2d)?|annotations?|objects|shapes|regions|points|polygons?|coordinates'
    r'|segmentation|shape_attributes|\w{0,9}labels)"\s*:\s*(?:\[\s*[^\s\]]|\{\s*[^\s}])'
    rf'|"(?:{_CORNER_KEY}|left|x)"\s*:\s*"?-?\d'
)
# A table of boxes has corner columns, numeric rows without a header, or numbers next to an image
# name. A drone's position log also has the last form, so a latitude column excludes a table.
_TABLE_LABELS = (
    rf"\b(?:{_CORNER_KEY}|region_shape_attributes|original_width)\b|\A{_FOUR_NUMBERS}"
    rf"|\A[^\n]*\bx\b[^\n]*\by\b[^\n]*\bw(?:idth)?\b"
    rf"|\A(?![^\n]*lat(?:itude)?\b)(?=.*?{_IMAGE_NAME})(?=.*?{_FOUR_NUMBERS})"
)
_LABEL_PATTERNS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson", ".geojson", ".manifest", ".odgt"], _JSON_LABELS),
    **dict.fromkeys([".csv", ".tsv"], _TABLE_LABELS),
    **dict.fromkeys([".yaml", ".yml"], rf"\b(?:{_CORNER_KEY}):\s*[\[\d]"),
    ".xml": rf"<(?:{_CORNER_KEY}|robndbox|box|polygon|object|annotations?)[\s>]",
    ".txt": rf"{_FOUR_NUMBERS}|\bx_?min\b",
}
_BINARY_LABEL_NAME = re.compile(
    r"\.(tf)?record$|(label|annot|box|truth).*\.(mat|parquet|pkl|shp|xlsx?|ods)$", re.IGNORECASE
)
_UNSUPPORTED_TOOL_PATTERNS = {
    "VIA": "shape_attributes",
    "CreateML": r'"label"\s*:[^{}]*"coordinates"\s*:\s*\{',
}
_HEADER_BYTES = 1 << 13
_JSON_SCAN_BYTES = 1 << 26  # A JSON file may list all of its images before its first box.


def mark_unused_files(dataset: Dataset, dataset_path: DatasetPath) -> None:
    """Add to `dataset.unused` the unread files in `dataset_path`, and media next to its images."""
    images = {record["file_name"] for record in dataset.records}
    paths = set(dataset_path.files)
    for directory in set(map(get_directory, images - paths)):
        with suppress(OSError, ValueError):  # The directory of a missing image may be invalid.
            for name in os.listdir(directory):
                if not name.startswith(".") and _get_suffix(name) in _MEDIA_TYPES:
                    paths.add(os.path.join(directory, name))
    paths -= images.union(dataset.clips, dataset.label_files, *dataset.unused.values())
    for path in sorted(paths):
        dataset.mark_unused(_get_file_type(path), [path])


def _get_file_type(path: str) -> str:
    if is_mask_image(path):
        return "mask images"
    suffix = _get_suffix(path)
    if not suffix:
        return "files without a suffix"
    return _MEDIA_TYPES.get(suffix, f"{suffix} files")


def count_unused_files(dataset: Dataset) -> dict[str, int]:
    """Return the number of unused files in `dataset`, by type."""
    return {file_type: len(paths) for file_type, paths in dataset.unused.items() if paths}


def format_unused_counts(counts: dict[str, int]) -> str:
    """Return the `counts` of unused items, by type, as one line of text."""
    return ", ".join(f"{item_type} ({count:,})" for item_type, count in counts.items())


def find_unread_labels(dataset: Dataset) -> list[ValidationIssue]:
    """Return an issue for each unused file of `dataset` that appears to contain labels.

    A file whose image already has objects is a copy in another format, and is not reported. An
    issue is fatal if the file's image would otherwise train as an image without objects.
    """
    if not dataset.unused:
        return []
    labelled_records = [record for record in dataset.records if "annotations" in record]
    has_objects_by_stem: dict[str, bool] = {}
    for record in labelled_records:
        stem = get_stem(record["file_name"])
        has_objects_by_stem[stem] = has_objects_by_stem.get(stem) or bool(record["annotations"])
    for image in dataset.unused.get(_UNLABELLED_IMAGES, ()):
        has_objects_by_stem.pop(get_stem(image), None)  # The label file may belong to this image.

    if labelled_records:
        suggestion = (
            f"The dataset was read as {dataset.format}. Convert this file to that format, pass it "
            "as a separate dataset, or move it out."
        )
    else:
        suggestion = (
            "Export the labels in a supported format, such as COCO JSON, and keep the images next "
            "to them under the names that the labels use."
        )
    issues = []
    for file_type, paths in dataset.unused.items():
        if file_type != f"{_get_suffix(paths[0])} files":  # Media, or classified by the reader.
            continue
        for path in paths:
            has_objects = has_objects_by_stem.get(get_stem(path))
            if not has_objects and (label_type := _detect_label_type(path)):
                message = f"it looks like {label_type}, and was not read. {suggestion}"
                issues.append(ValidationIssue(path, message, fatal=has_objects is False))
    return issues


def _detect_label_type(path: str) -> str | None:
    """Return a description of the labels that `path` appears to contain, or None."""
    name = os.path.basename(path).lower()
    suffix = _get_suffix(name)
    if suffix not in _LABEL_PATTERNS or name.startswith(("readme", "licen")):
        return "labels" if _BINARY_LABEL_NAME.search(name) else None
    text = read_ascii_prefix(path, _JSON_SCAN_BYTES if suffix == ".json" else _HEADER_BYTES)
    if not text.strip() and re.search(r"annot|label", name) and suffix != ".txt":
        return "an empty label file"  # The result of a failed export.
    if not re.search(_LABEL_PATTERNS[suffix], text, re.IGNORECASE | re.DOTALL):
        return None
    for tool, pattern in _UNSUPPORTED_TOOL_PATTERNS.items():
        if re.search(pattern, text[:_HEADER_BYTES]):
            return f"{tool} labels"
    return "labels"


def _get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()
