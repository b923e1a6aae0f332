"""KITTI object labels."""

import re
from contextlib import suppress

from da_det.data.reading.file_index import DatasetPath
from da_det.data.reading.format_registry import register_format
from da_det.data.reading.label_pairing import read_text_labels
from da_det.data.reading.records import Dataset, Record, make_annotation
from da_det.data.reading.text import PARSE_ERRORS, read_lines, read_rows

# A name, which may contain spaces, then truncation, occlusion, angle, the box and the 3D fields.
_ROW = re.compile(r"(\S+(?:\s+[^\s\d.-]\S*)*)\s+(?:[-\d.]\S*\s+){3}(\S+)\s+(\S+)\s+(\S+)\s+(\S+)")


@register_format("KITTI", order=40)
def read_kitti(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """Classes are in alphabetical order. DontCare rows go to a record's "non_objects"."""
    root = dataset_path.with_counterpart
    label_files = [path for path in root.find_files(".txt") if not _is_calibration_file(path)]
    if not _is_kitti(label_files):
        return None
    dataset = read_text_labels(root, label_files, _read_file, load_annotations)
    if dataset is None:
        return None
    calibration_files = filter(_is_calibration_file, dataset_path.find_files(".txt"))
    dataset.mark_unused("calibration files", calibration_files)
    region_count = sum(len(record.get("non_objects", ())) for record in dataset.records)
    dataset.left_out["DontCare regions"] = region_count
    return dataset


def _is_calibration_file(path: str) -> bool:
    return "/calib/" in path or "/planes/" in path


def _is_kitti(label_files: list[str]) -> bool:
    """The first file that starts with a KITTI row or with two numbers decides."""
    for path in label_files:
        with suppress(*PARSE_ERRORS):
            first_line = read_lines(path)[0]
            if re.match(r"[\d.]+\s+[-\d.]+\s", first_line):
                return False
            if _ROW.match(first_line):
                return True
    return False


def _read_file(label_file: str, image: str) -> Record:
    record: Record = {"annotations": [], "non_objects": []}
    for annotation in read_rows(label_file, _parse_row):
        is_region = annotation["category_id"].lower() == "dontcare"
        record["non_objects" if is_region else "annotations"].append(annotation)
    return record


def _parse_row(line: str) -> Record:
    row = _ROW.match(line)
    if not row:
        raise ValueError("a KITTI row is a name, three numbers, then left, top, right, bottom.")
    name, *box = row.groups()
    return make_annotation(name, box)
