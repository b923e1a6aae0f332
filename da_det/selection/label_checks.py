"""Whether labelled images can measure a model.

They cannot if the model has trained on them, or if the labels are a model's own unedited boxes.
`suggest` keeps a record of its pre-labels beside its output and in the user's cache, so they are
recognised after a round trip through any labelling tool and format.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import torch
from scipy.spatial import KDTree

from da_det.data.images.hashing import compute_image_fingerprints, match_fingerprints
from da_det.errors import SetupError
from da_det.evaluation.inference import build_ground_truth_table
from da_det.selection.active_learning import build_prelabels
from da_det.structures import BoxTable, Record
from da_det.utils.files import get_cache_directory, write_file
from da_det.utils.paths import PathLike

PRELABEL_RECORD_NAME = ".prelabels"

_CACHE_DIRECTORY_NAME = "prelabels"
_TOLERANCE = 1.01  # in pixels: a format with integer coordinates rounds or truncates them
_MIN_IDENTICAL_BOXES = 10  # fewer labels can coincide with a good model's boxes by chance


class PrelabelledImage(msgspec.Struct, frozen=True):
    """The pre-labels of one image: a class name and an XYXY box, as fractions, for each."""

    fingerprint: str
    class_names: list[str]
    boxes: list[tuple[float, float, float, float]]


def exclude_training_images(
    records: Sequence[Record], training_fingerprints: Iterable[str]
) -> list[Record]:
    """Return the `records` that show none of the images with the `training_fingerprints`."""
    is_training_image = match_fingerprints(records, training_fingerprints)
    return [record for record, drop in zip(records, is_training_image, strict=True) if not drop]


def record_prelabels(
    output_directory: Path,
    records: Sequence[Record],
    prelabels: Sequence[BoxTable],
    class_names: Sequence[str],
) -> None:
    """Store pre-labels for `are_labels_unedited`.

    Args:
        output_directory: where the pre-labels are exported.
        records: the exported images.
        prelabels: the boxes of each record.
        class_names: the name of each class id.
    """
    images = [
        PrelabelledImage(
            fingerprint, [class_names[label] for label in table.label], table.boxes.tolist()
        )
        for fingerprint, table in zip(compute_image_fingerprints(records), prelabels, strict=True)
    ]
    content = msgspec.json.encode(images)
    write_file(output_directory / PRELABEL_RECORD_NAME, content)
    cache_name = f"{hashlib.sha256(content).hexdigest()}.json"
    with suppress(OSError):  # the cache may be read-only, and the first copy remains
        write_file(get_cache_directory() / _CACHE_DIRECTORY_NAME / cache_name, content)


def are_labels_unedited(
    records: Sequence[Record],
    class_names: Sequence[str],
    label_paths: Iterable[PathLike] = (),
    detections: Sequence[BoxTable] = (),
) -> bool:
    """Return whether labels are pre-labels or model predictions that nobody has edited.

    Moving, relabelling, deleting or adding a single box counts as an edit. Rounding does not.

    Args:
        records: the labelled images, with a "width" and a "height". They may combine several
            datasets, of which one unedited batch of pre-labels is enough.
        class_names: the name of each class id.
        label_paths: the datasets that `records` came from, near which a record is looked for.
        detections: the detections of up to two models in `records`, if they are available.
    """
    labels = build_ground_truth_table(records).split_by_image(len(records))
    sizes = [(record["width"], record["height"]) for record in records]
    signatures = np.array([_compute_signature(table) for table in labels]).reshape(-1, 5)
    for batch in _iter_prelabel_batches(label_paths, records):
        prelabel_tables = [_convert_to_table(image, class_names) for image in batch]
        # Fingerprints need decoding, so the boxes rule out an unrelated batch first.
        if not _has_any_signature(prelabel_tables, signatures, sizes):
            continue
        if _is_batch_unedited(batch, prelabel_tables, records, labels):
            return True
    if sum(map(len, labels)) < _MIN_IDENTICAL_BOXES:
        return False
    predictions = [table.split_by_image(len(records)) for table in detections]
    if any(_are_thresholded_predictions(labels, tables, sizes) for tables in predictions):
        return True
    if not predictions:
        return False
    prelabels = map(build_prelabels, predictions[0], predictions[-1])
    return all(map(_are_same_boxes, labels, prelabels, sizes))


def check_labels_edited(
    records: Sequence[Record],
    class_names: Sequence[str],
    label_paths: Sequence[PathLike] = (),
    detections: Sequence[BoxTable] = (),
) -> None:
    """Raise `SetupError` if `are_labels_unedited`, whose arguments these are."""
    if are_labels_unedited(records, class_names, label_paths, detections):
        description = ", ".join(map(str, label_paths)) or "The labelled dataset"
        raise SetupError(
            f"{description} has a model's own boxes as labels, unedited, so they can neither "
            "measure nor train a model. Correct them first, in a labelling tool."
        )


def _iter_prelabel_batches(
    label_paths: Iterable[PathLike], records: Sequence[Record]
) -> Iterator[list[PrelabelledImage]]:
    """Yield the stored results of `suggest` in the cache, and near the labels and their images."""
    locations = {Path(path).expanduser() for path in label_paths}
    locations |= {Path(record["file_name"]).parent for record in records if "file_name" in record}
    directories = locations | {location.parent for location in locations}
    paths = [directory / PRELABEL_RECORD_NAME for directory in directories]
    paths += (get_cache_directory() / _CACHE_DIRECTORY_NAME).glob("*.json")
    for path in paths:
        try:
            batch = msgspec.json.decode(path.read_bytes(), type=list[PrelabelledImage])
        except (OSError, msgspec.DecodeError):
            continue
        yield batch


def _convert_to_table(image: PrelabelledImage, class_names: Sequence[str]) -> BoxTable:
    """Return the boxes of the classes in `class_names`. Without any, the names are class ids."""
    class_ids = {name: class_id for class_id, name in enumerate(class_names)}
    if not class_names:
        class_ids = {name: int(name) for name in image.class_names if name.isdecimal()}
    rows = [
        [0, class_ids[name], 1, *box]
        for name, box in zip(image.class_names, image.boxes, strict=True)
        if name in class_ids
    ]
    return BoxTable.from_rows(rows)


def _compute_signature(table: BoxTable) -> list[float]:
    """Return the number of boxes and their mean corners, which are NaN without boxes."""
    return [len(table), *table.boxes.clamp(0, 1).mean(0).tolist()]


def _has_any_signature(
    tables: list[BoxTable], signatures: np.ndarray, sizes: list[tuple[int, int]]
) -> bool:
    """Return whether one of `tables` has, up to rounding, one of the (N, 5) `signatures`."""
    tolerances = 2 * _TOLERANCE / np.reshape(sizes, (-1, 2)).min(1)
    distances = (np.abs(signatures - _compute_signature(table)).max(1) for table in tables)
    return any((distance <= tolerances).any() for distance in distances)


def _is_batch_unedited(
    batch: list[PrelabelledImage],
    prelabels: list[BoxTable],
    records: Sequence[Record],
    labels: list[BoxTable],
) -> bool:
    """Return whether the images of `batch` among `records` all still have their pre-labels."""
    is_in_batch = match_fingerprints(records, [image.fingerprint for image in batch])
    indices = np.flatnonzero(is_in_batch)
    # A few images of a batch may need no edit, and then be part of a larger, corrected dataset.
    if not len(indices) or 2 * len(indices) < min(len(batch), len(records)):
        return False
    for index in indices:
        size = records[index]["width"], records[index]["height"]
        fingerprints = [
            image.fingerprint
            for image, table in zip(batch, prelabels, strict=True)
            if _are_same_boxes(labels[index], table, size)
        ]
        if not match_fingerprints([records[index]], fingerprints)[0]:
            return False
    return any(len(labels[index]) for index in indices)


def _are_thresholded_predictions(
    labels: list[BoxTable], predictions: list[BoxTable], sizes: list[tuple[int, int]]
) -> bool:
    """Return whether the labels are exactly the predictions above some threshold per class."""
    kept_tables = []
    dropped_tables = []
    for image_labels, image_predictions, size in zip(labels, predictions, sizes, strict=True):
        matches = _find_identical_boxes(image_labels, image_predictions, size)
        if (matches < 0).any():
            return False
        is_kept = torch.isin(torch.arange(len(image_predictions)), torch.from_numpy(matches))
        kept_tables.append(image_predictions[is_kept])
        dropped_tables.append(image_predictions[~is_kept])
    kept = BoxTable.cat(kept_tables)
    dropped = BoxTable.cat(dropped_tables)
    return not any(
        (dropped.score[dropped.label == class_id] > kept.score[kept.label == class_id].min()).any()
        for class_id in kept.label.unique()
    )


def _are_same_boxes(first: BoxTable, second: BoxTable, size: tuple[int, int]) -> bool:
    if len(first) != len(second):
        return False
    return bool((_find_identical_boxes(first, second, size) >= 0).all())


def _find_identical_boxes(first: BoxTable, second: BoxTable, size: tuple[int, int]) -> np.ndarray:
    """Return for each box of `first` the index of its equal in `second`, up to rounding, or -1.

    A format rounds either the corners, or one corner and the sides, so both are tried.
    """
    matches = np.full(len(first), -1)
    if not (len(first) and len(second)):
        return matches
    for use_sides in (True, False):
        tree = KDTree(_convert_to_points(second, size, use_sides))
        distances, indices = tree.query(_convert_to_points(first, size, use_sides), p=np.inf)
        matches = np.where(distances <= _TOLERANCE, indices, matches)
    return matches


def _convert_to_points(table: BoxTable, size: tuple[int, int], use_sides: bool) -> np.ndarray:
    """Return (D, 5) pixel coordinates, and a coordinate that keeps the classes apart."""
    boxes = table.boxes.double().clamp(0, 1).nan_to_num().numpy() * np.tile(size, 2)
    if use_sides:
        boxes[:, 2:] -= boxes[:, :2]
    return np.column_stack([boxes, 2 * _TOLERANCE * table.label.numpy()])
