"""The results of `predict` as JSON lines, from which a stopped job resumes, and as a COCO file."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from da_det.errors import SetupError
from da_det.utils.files import atomic_write, attach_path_to_errors, write_file

Json = dict[str, Any]


class PredictionLog:
    """A file with a header line, and then one entry per line. The caller holds the lock on it.

    An entry has a "file_name", and an "image" with "boxes", or an "error", or "warnings".

    Args:
        path: the file. It is created if it does not exist.
        job_digest: identifies the job. An existing file must have the same one.
    """

    def __init__(self, path: Path, job_digest: str) -> None:
        self.path = path
        header = json.dumps(job_digest).encode() + b"\n"
        if not path.exists():
            write_file(path, header)
        with path.open("rb") as file:
            if file.read(len(header)) != header:
                raise SetupError(
                    f"{path.parent} holds an unfinished job with another model, other settings or "
                    "other files. Repeat its command, or choose another --output."
                )

    def __iter__(self) -> Iterator[Json]:
        """Yield the entries, except a last one that a kill has truncated."""
        with self.path.open("rb") as lines:
            next(lines)
            for line in lines:
                if line.endswith(b"\n"):
                    yield json.loads(line)

    def append(self, entry: Json) -> None:
        """Add `entry` at the end of the file."""
        with attach_path_to_errors(self.path), self.path.open("ab") as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def truncate(self, entry_count: int) -> None:
        """Remove everything after the first `entry_count` entries."""
        with self.path.open("rb") as lines:
            size = sum(map(len, islice(lines, 1 + entry_count)))
        os.truncate(self.path, size)


def write_coco_file(
    path: Path, log: PredictionLog, category_ids: Sequence[int], class_names: Sequence[str]
) -> Counter[int]:
    """Write the entries of `log` to `path` in COCO format, holding one image in memory at a time.

    Args:
        path: the JSON file.
        log: the results.
        category_ids: the COCO id of each class id.
        class_names: the name of each class id.

    Returns:
        The number of detections by class id.
    """
    detection_counts: Counter[int] = Counter()

    def iter_annotations() -> Iterator[Json]:
        for entry in log:
            for box in entry.get("boxes", ()):
                class_id = box["category_id"]
                detection_counts[class_id] += 1
                yield box | {
                    "id": detection_counts.total(),
                    "image_id": entry["image"]["id"],
                    "category_id": category_ids[class_id],
                    "iscrowd": 0,
                    "area": box["bbox"][2] * box["bbox"][3],
                }

    categories = zip(category_ids, class_names, strict=True)
    with atomic_write(path) as file:
        file.write(b'{"info": {}')
        _write_list(file, "annotations", iter_annotations())
        _write_list(file, "images", (entry["image"] for entry in log if "image" in entry))
        _write_list(file, "categories", ({"id": id, "name": name} for id, name in categories))
        file.write(b"}\n")
    return detection_counts


def _write_list(file: BinaryIO, key: str, items: Iterable[Json]) -> None:
    file.write(f',\n"{key}": ['.encode())
    for index, item in enumerate(items):
        if index:
            file.write(b",\n")
        file.write(json.dumps(item).encode())
    file.write(b"]")
