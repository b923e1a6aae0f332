"""Pairing of images with label files, for formats that have one label file per image."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable

from da_det.data.reading.file_index import DatasetPath
from da_det.data.reading.image_resolver import (
    ImageNameIndex,
    get_directory,
    get_stem,
    has_hash_prefix,
)
from da_det.data.reading.records import Dataset, Record

LabelReader = Callable[[str, str], Record]
"""`reader(label_file, image)` returns the keys to add to the image's record."""


def group_by_stem(paths: Iterable[str]) -> dict[str, list[str]]:
    """Return `paths` grouped by their base names without suffix."""
    groups = defaultdict(list)
    for path in paths:
        groups[get_stem(path)].append(path)
    return groups


def filter_siblings(paths: list[str], references: Iterable[str]) -> list[str]:
    """Return the `paths` that are in the same directory as one of `references`."""
    directories = set(map(get_directory, references))
    return [path for path in paths if get_directory(path) in directories]


def pair_label_files(label_files: list[str], images: list[str]) -> dict[str, str]:
    """Map each of `images` to the one of `label_files` that has its stem, if there is one.

    Among files with the same stem, those whose paths share the most directory names are paired.
    """
    if not label_files:
        return {}
    pairs: dict[str, str] = {}
    images_by_stem = group_by_stem(images)
    for stem, files in group_by_stem(label_files).items():
        # The label file of a.jpg is a.txt or a.jpg.txt.
        candidates = images_by_stem.get(stem) or images_by_stem.get(get_stem(stem), [])
        if len(files) == len(candidates) == 1:
            pairs.setdefault(candidates[0], files[0])
        elif candidates:
            for image, label_file in _rank_by_shared_directories(files, candidates):
                pairs.setdefault(image, label_file)
    return pairs | _pair_hashed_files(label_files, images, pairs)


def _get_directory_names(path: str) -> set[str]:
    return set(path.split(os.sep)[:-1])


def _rank_by_shared_directories(label_files: list[str], images: list[str]) -> list[tuple[str, str]]:
    """Return (closest image, label file) for each label file, the closest pairs first."""
    images_by_directory_name = defaultdict(list)
    for image in images:
        for name in _get_directory_names(image):
            images_by_directory_name[name].append(image)
    matches = []
    for label_file in label_files:
        names = _get_directory_names(label_file)
        # Compare only with the images under the rarest shared directory name. This stays linear
        # when thousands of videos each have a frame with this stem.
        groups = filter(None, map(images_by_directory_name.get, sorted(names)))
        candidates = min(groups, key=len, default=images)
        shared_counts = {image: len(names & _get_directory_names(image)) for image in candidates}
        closest_image = max(shared_counts, key=shared_counts.__getitem__)
        matches.append((-shared_counts[closest_image], label_file, closest_image))
    return [(image, label_file) for _, label_file, image in sorted(matches)]


def _pair_hashed_files(
    label_files: list[str], images: list[str], pairs: dict[str, str]
) -> dict[str, str]:
    """Pair the remaining label files whose names start with a hash from Label Studio."""
    hashed_files = sorted(filter(has_hash_prefix, set(label_files) - set(pairs.values())))
    if not hashed_files:
        return {}
    index = ImageNameIndex([image for image in images if image not in pairs])
    new_pairs: dict[str, str] = {}
    for label_file in hashed_files:
        candidates = index.find_images(get_stem(label_file))
        if len(candidates) != 1:
            continue
        first_file = new_pairs.setdefault(candidates[0], label_file)
        if first_file != label_file:
            raise ValueError(
                f"{first_file} and {label_file} both label {candidates[0]}. Remove one of them."
            )
    return new_pairs


def read_paired_labels(
    images: list[str], pairs: dict[str, str], read_file: LabelReader, load_annotations: bool
) -> Dataset:
    """Return a dataset that has one label file per image.

    Args:
        images: the images, in the order of the records.
        pairs: maps an image to its label file. An image without one has no objects.
        read_file: reads one label file.
        load_annotations: if false, only the images are listed.
    """
    dataset = Dataset([{"file_name": image} for image in images], [])
    dataset.directories.update(map(get_directory, pairs.values()))
    if not load_annotations:
        return dataset
    for image, record in zip(images, dataset.records, strict=True):
        record["annotations"] = []
        if image in pairs:
            with dataset.collect_errors(pairs[image]):
                record.update(read_file(pairs[image], image))
        else:
            message = "it has no label file, so it counts as an image without objects."
            dataset.add_issue(image, message, fatal=False)
    return dataset


def read_text_labels(
    dataset_path: DatasetPath,
    label_files: list[str],
    read_file: LabelReader,
    load_annotations: bool,
) -> Dataset | None:
    """Pair and read text files whose rows contain class names. Return None if none pairs.

    Args:
        dataset_path: the directory that contains the images.
        label_files: the candidate text files.
        read_file: reads one label file.
        load_annotations: if false, only the images are listed.
    """
    pairs = pair_label_files(label_files, dataset_path.images)
    if not pairs:
        return None
    images = filter_siblings(dataset_path.images, pairs)
    dataset = read_paired_labels(images, pairs, read_file, load_annotations)
    dataset.report_unpaired(filter_siblings(label_files, pairs.values()), pairs)
    dataset.assign_class_ids()
    return dataset
