"""Inferring which of several targets a labelled image belongs to."""

import random
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from da_det.data.images import ImageError, open_record
from da_det.data.images.hashing import find_identical_files
from da_det.data.reading.records import Record

_SAMPLE_SIZE = 32  # images of each target whose appearance is measured
_THUMBNAIL_SIZE = (64, 64)


def assign_target(records: Sequence[Record], targets: Sequence[Sequence[Record]]) -> list[int]:
    """Return the index of the target of each of `records`.

    A copy of a target image belongs to that target. All other records belong to the one target
    that most of them resemble, since a labelled dataset usually comes from one site.

    Args:
        records: the images of one labelled dataset.
        targets: the unlabelled images of each target.
    """
    if len(targets) < 2:
        return [0] * len(records)
    indices: dict[int, int] = {}
    for target_index, target_records in enumerate(targets):
        for record_index, is_copy in enumerate(find_identical_files(records, target_records)):
            if is_copy:
                indices.setdefault(record_index, target_index)
    unassigned = [record for index, record in enumerate(records) if index not in indices]
    most_similar = _find_most_similar_target(unassigned, targets) if unassigned else 0
    return [indices.get(index, most_similar) for index in range(len(records))]


def _find_most_similar_target(
    records: Sequence[Record], targets: Sequence[Sequence[Record]]
) -> int:
    """Return the index of the target that has the nearest neighbour of most `records`."""
    target_features = [_sample_appearance_features(target) for target in targets]
    references = np.concatenate(target_features)
    reference_targets = np.repeat(range(len(targets)), list(map(len, target_features)))
    if not len(references):
        return 0
    differences = _sample_appearance_features(records)[:, None] - references
    distances = np.square(differences / (references.std(0) + 1)).sum(2)
    return int(np.bincount(reference_targets[distances.argmin(1)], minlength=1).argmax())


def _sample_appearance_features(records: Sequence[Record]) -> np.ndarray:
    """Return (N, 8) rows: the size, and each channel's mean and deviation, of sampled images."""
    rows = []
    for record in random.Random(0).sample(records, min(_SAMPLE_SIZE, len(records))):
        with suppress(ImageError):
            image = open_record(record)
            pixels = np.asarray(image.resize(_THUMBNAIL_SIZE), float).reshape(-1, 3)
            rows.append([*image.size, *pixels.mean(0), *pixels.std(0)])
    return np.reshape(rows, (-1, 8))
