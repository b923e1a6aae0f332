"""DOTA text labels, whose rows are four corners, a class and a difficulty."""

import re

from da_det.data.reading.file_index import DatasetPath
from da_det.data.reading.format_registry import register_format
from da_det.data.reading.label_pairing import read_text_labels
from da_det.data.reading.records import Dataset, Record
from da_det.data.reading.shapes import make_polygon_annotation
from da_det.data.reading.text import read_ascii_prefix, read_rows

_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
_ROW = re.compile(
    r"(?P<corners>(?:[-+\d.][-+\d.eE]*\s+){8})(?![-+\d.eE\s]+$)"
    r"(?P<name>\S.*?)(?:\s+(?P<difficulty>[012]))?"
)


@register_format("DOTA", order=30)
def read_dota(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """Classes are in alphabetical order. The four corners give both the box and the mask."""
    root = dataset_path.with_counterpart
    label_files = root.find_files(".txt")
    if not _is_dota(label_files):
        return None
    return read_text_labels(root, label_files, _read_file, load_annotations)


def _is_dota(label_files: list[str]) -> bool:
    """The first line that starts with a header or with two numbers decides."""
    for path in label_files:
        for line in map(str.strip, read_ascii_prefix(path).splitlines()[:5]):
            if _HEADER.match(line) or _ROW.fullmatch(line):
                return True
            if re.match(r"[-\d.]+\s+[-\d.]+\s", line):
                return False
    return False


def _read_file(label_file: str, image: str) -> Record:
    return {"annotations": list(filter(None, read_rows(label_file, _parse_row)))}


def _parse_row(line: str) -> Record | None:
    # A header that is as long as a row has lost its line break, and must not hide that row.
    if _HEADER.match(line) and len(line.split()) < 8:
        return None
    row = _ROW.fullmatch(line)
    if not row or any(re.fullmatch(r"[-\d.]+", token) for token in row["name"].split()):
        raise ValueError("a DOTA row is eight coordinates, a class, and a difficulty of 0, 1 or 2.")
    polygon = list(map(float, row["corners"].split()))
    return make_polygon_annotation(row["name"], polygon, row["difficulty"] in ("1", "2"))
