"""Splitting off labelled source images to score on, so that every class is among them."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from da_det.structures import Record

_MIN_IMAGES_PER_CLASS = 5  # so that the AP of a rare class rests on more than one object
_MIN_GROUPS = 5  # with fewer videos, one video would be a large part of the source
# The names that CVAT, Roboflow and FFmpeg's users give to the extracted frames of a video.
_FRAME_NAME = re.compile(r"(.*(?:frame|_(?:mp4|avi|mov|mkv)))[-_]?\d+(?:_.*)?", re.IGNORECASE)


def split_holdout(
    records: list[Record], sample_size: int, max_fraction: float
) -> tuple[list[Record], list[Record]]:
    """Split the source into records to train on and records to score on.

    The tiles of one image, and the frames of one video, are never on both sides. The result is the
    same in every run.

    Args:
        records: the labelled source images, or their tiles.
        sample_size: about how many records to score on.
        max_fraction: the largest fraction of the source to keep out of training. With 0, or if the
            source is too small to spare an image, all records train and some also score.
    """
    candidates = [record for record in records if "width" in record]
    groups = _group_overlapping_records(candidates)
    held_out_groups = _sample_groups(groups, sample_size, max_fraction) if max_fraction else []
    held_out = [record for group in held_out_groups for record in group]
    if not _get_class_ids(held_out):
        return records, _sample_records(candidates, sample_size)

    held_out_ids = set(map(id, held_out))
    training = [record for record in records if id(record) not in held_out_ids]
    if len(held_out) > len(held_out_groups):  # a large image or a video can exceed the sample size
        held_out = _sample_records(held_out, sample_size)
    return training, held_out


def _group_overlapping_records(records: Sequence[Record]) -> list[list[Record]]:
    """Group `records` by video if there are enough videos, and otherwise by image."""
    by_image: dict[object, list[Record]] = defaultdict(list)
    by_video: dict[object, list[Record]] = defaultdict(list)
    for index, record in enumerate(records):
        image_key = record["file_name"] if "crop" in record else index
        by_image[image_key].append(record)
        by_video[_get_video_key(record) or image_key].append(record)
    if len(by_video) >= _MIN_GROUPS:
        return list(by_video.values())
    # Consecutive frames overlap most, so a few long videos are cut into contiguous segments.
    if len(by_video) < len(by_image):
        images = sorted(by_image.values(), key=lambda group: str(group[0].get("file_name")))
        segment_size = max(len(images) // (2 * _MIN_GROUPS), 1)
        return [
            [record for image in images[start : start + segment_size] for record in image]
            for start in range(0, len(images), segment_size)
        ]
    return list(by_image.values())


def _get_video_key(record: Record) -> tuple[object, ...] | None:
    """Return a value that the frames of one video share, or None for a still image."""
    for key in ("video", "video_id"):
        if record.get(key) is not None:
            return record.get("domain"), record[key]
    path = PurePath(record.get("file_name", ""))
    match = _FRAME_NAME.fullmatch(path.stem)
    return (path.parent, match[1]) if match else None


def _sample_records(records: Sequence[Record], sample_size: int) -> list[Record]:
    groups = _sample_groups([[record] for record in records], sample_size, max_fraction=1.0)
    return [group[0] for group in groups]


def _sample_groups(
    groups: Sequence[list[Record]], sample_size: int, max_fraction: float
) -> list[list[Record]]:
    """Return `groups` that together have about `sample_size` records and show every class.

    The sample takes at most `max_fraction` of all records, and of the groups that show any one
    class. A class in two groups or more always gives one.
    """
    order = random.Random(0).sample(range(len(groups)), len(groups))
    group_classes = [_get_class_ids(group) for group in groups]
    class_groups = defaultdict(list)
    for index in order:
        for class_id in group_classes[index]:
            class_groups[class_id].append(index)
    quotas = {
        class_id: max(int(max_fraction * len(indices)), min(len(indices) - 1, 1))
        for class_id, indices in class_groups.items()
    }
    sample_size = min(sample_size, int(max_fraction * sum(map(len, groups))))
    if not sample_size:
        return []

    selected: dict[int, list[Record]] = {}
    class_counts = dict.fromkeys(class_groups, 0)

    def select_group(index: int) -> None:
        class_ids = group_classes[index]
        if index in selected or any(class_counts[k] >= quotas[k] for k in class_ids):
            return
        selected[index] = groups[index]
        for class_id in class_ids:
            class_counts[class_id] += 1

    groups_per_class = min(max(sample_size // max(len(class_groups), 1), 1), _MIN_IMAGES_PER_CLASS)
    for class_id in sorted(class_groups, key=lambda class_id: len(class_groups[class_id])):
        for index in class_groups[class_id]:
            if class_counts[class_id] >= groups_per_class:
                break
            select_group(index)
    for index in order:
        if sum(map(len, selected.values())) >= sample_size:
            break
        select_group(index)
    return list(selected.values())


def _get_class_ids(records: Sequence[Record]) -> set[int]:
    return {
        box["category_id"]
        for record in records
        for box in record["annotations"]
        if not box.get("iscrowd")
    }
