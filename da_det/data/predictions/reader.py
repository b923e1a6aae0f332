"""Reading a predictions file, and matching its file names to images."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from da_det.data.datasets import read_dataset
from da_det.data.images import get_record_size
from da_det.data.predictions.results_list import complete_results_list
from da_det.data.predictions.rows import (
    PredictedBox,
    get_class_name,
    get_file_name,
    look_up_id,
    normalize_path,
    parse_row,
)
from da_det.data.reading.boxes import MAX_BOXES_PER_IMAGE
from da_det.data.reading.class_names import normalize_class_name
from da_det.data.reading.records import Record
from da_det.data.reading.text import PARSE_ERRORS, describe_error, read_json
from da_det.errors import SetupError
from da_det.structures import BoxTable


class Predictions:
    """A file with "images", "categories" and "annotations", or a bare list of COCO results.

    A row's own "file_name" and "category_name" take precedence over its ids. A row without a
    "score" has the score 1.

    Args:
        path: the JSON file.
        dataset_name: the dataset that a bare list describes. If it is a COCO dataset, its ids
            apply. Otherwise, an "image_id" is the stem of an image's file name.
        class_names: the names of a bare list's consecutive category ids, if the dataset's own ids
            do not apply.
        is_labelled: whether to read `dataset_name` as a labelled dataset.

    Attributes:
        classes: the class names.
        boxes: the detections of each image, under the file name that the file gives it.
    """

    def __init__(
        self,
        path: str,
        dataset_name: str,
        class_names: Sequence[str] = (),
        *,
        is_labelled: bool = False,
    ) -> None:
        self.path = path
        self.classes: list[str] = []
        self.boxes: dict[str, list[PredictedBox]] = {}
        try:
            document = read_json(os.path.expanduser(path))
            if isinstance(document, list):
                dataset = read_dataset(dataset_name, is_labelled)
                document = complete_results_list(document, dataset, dataset_name, class_names)
            self._read_document(document)
        except PARSE_ERRORS as error:
            raise SetupError(
                f"Cannot read {path} as COCO predictions: {describe_error(error)}"
            ) from error

    def _read_document(self, document: dict[str, Any]) -> None:
        class_by_id = {
            category["id"]: normalize_class_name(str(category["name"]))
            for category in document["categories"]
        }
        class_ids = {name: index for index, name in enumerate(dict.fromkeys(class_by_id.values()))}
        # `predict` also lists video frames, which are not image files.
        frame_ids = {image["id"] for image in document["images"] if "frame" in image}
        file_name_by_id = {
            image["id"]: normalize_path(image["file_name"])
            for image in document["images"]
            if "frame" not in image
        }
        self.boxes = {file_name: [] for file_name in file_name_by_id.values()}
        if len(self.boxes) < len(file_name_by_id):
            raise ValueError("two images have the same file_name. Add their directories.")

        for row in document["annotations"]:
            if row.get("iscrowd") or row.get("image_id") in frame_ids:
                continue
            file_name = get_file_name(row) or look_up_id(row, "image_id", file_name_by_id)
            class_name = get_class_name(row) or look_up_id(row, "category_id", class_by_id)
            boxes = self.boxes.setdefault(file_name, [])
            boxes.append(parse_row(row, class_ids.setdefault(class_name, len(class_ids))))
            if len(boxes) > MAX_BOXES_PER_IMAGE:
                raise ValueError(
                    f"{file_name} exceeds the limit of {MAX_BOXES_PER_IMAGE:,} boxes per image. "
                    "Raise the detector's score threshold."
                )
        self.classes = list(class_ids)

    def match_files(
        self, target_files: Sequence[str], other_files: Sequence[str]
    ) -> dict[str, str]:
        """Map each image file that has predictions to its key in `boxes`.

        The predictions may come from another machine, so a name matches the file with which it
        shares the longest path suffix.

        Args:
            target_files: image paths, which win a tie with `other_files`.
            other_files: further image paths, such as those of the source.
        """
        files_by_suffix = defaultdict(list)
        for path in dict.fromkeys([*target_files, *other_files]):
            for suffix in _list_path_suffixes(path):
                files_by_suffix[suffix].append(path)
        preferred_files = set(target_files)
        matches: dict[str, str] = {}
        match_lengths: dict[str, int] = {}
        for name in sorted(self.boxes):
            for suffix in _list_path_suffixes(name):
                candidates = files_by_suffix.get(suffix, [])
                if os.path.isabs(name) and os.path.exists(name):  # Only a copy of it can match.
                    candidates = [path for path in candidates if _has_same_content(path, name)]
                if not candidates:
                    continue
                candidates = [path for path in candidates if path in preferred_files] or candidates
                if len(candidates) > 1:
                    raise SetupError(
                        f"In {self.path}, {name} could be {candidates[0]} or {candidates[1]}. "
                        "Add its directory."
                    )
                if len(suffix) > match_lengths.get(candidates[0], 0):
                    matches[candidates[0]] = name
                    match_lengths[candidates[0]] = len(suffix)
                break
        return matches

    def build_table(self, records: Sequence[Record], matches: dict[str, str]) -> BoxTable:
        """Return the boxes in `records` (images or tiles), given `matches` from `match_files`."""
        rows = []
        for image_index, record in enumerate(records):
            boxes = self.boxes.get(matches.get(record["file_name"], ""))
            if not boxes:
                continue
            origin_x, origin_y = record.get("crop", (0, 0))[:2]
            image_width, image_height = get_record_size(record)
            for class_id, score, (left, top, width, height), _ in boxes:
                corners = (
                    (left - origin_x) / image_width,
                    (top - origin_y) / image_height,
                    (left + width - origin_x) / image_width,
                    (top + height - origin_y) / image_height,
                )
                clipped_corners = [min(max(value, 0), 1) for value in corners]
                rows.append([image_index, class_id, score, *clipped_corners])
        table = BoxTable.from_rows(rows)
        return table[(table.boxes[:, 2:] > table.boxes[:, :2]).all(1)]


def _list_path_suffixes(path: str) -> list[tuple[str, ...]]:
    """Return the suffixes of the components of `path`, longest first."""
    parts = PurePosixPath(unicodedata.normalize("NFC", path)).parts
    return [parts[start:] for start in range(len(parts))]


def _has_same_content(path: str, other_path: str) -> bool:
    if path == other_path:
        return True
    return os.path.isfile(path) and filecmp.cmp(path, other_path, shallow=False)
