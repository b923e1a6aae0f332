"""Pascal VOC XML, in the VOCdevkit layout or any other."""

import os
import re
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element

from da_det.data.reading.class_names import parse_class_name
from da_det.data.reading.file_index import IMAGE_SUFFIXES, DatasetPath, parse_split_name
from da_det.data.reading.format_registry import register_format
from da_det.data.reading.image_resolver import get_stem
from da_det.data.reading.label_pairing import (
    filter_siblings,
    group_by_stem,
    pair_label_files,
    read_paired_labels,
)
from da_det.data.reading.records import Dataset, Record, make_annotation, parse_image_size
from da_det.data.reading.shapes import compute_rotated_box_bounds
from da_det.data.reading.text import (
    PARSE_ERRORS,
    prefix_errors,
    read_ascii_prefix,
    read_lines,
    read_xml,
)

_IMAGE_LIST = re.compile(r"(?P<root>.*)/image_?sets/(?:[^/]+/)?[^/]+\.txt", re.IGNORECASE)
_MAIN_LIST = re.compile(r"/image_?sets/main/[^/]+$|/main/(train|val|test)\.txt$", re.IGNORECASE)
_PER_CLASS_LIST = re.compile(r"_(train|val|trainval|test)\.txt$")


@register_format("Pascal VOC", order=20)
def read_voc(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """The path is a directory, or an image list in ImageSets. Classes are in alphabetical order."""
    list_match = _IMAGE_LIST.fullmatch(str(dataset_path.path))
    root = DatasetPath(list_match["root"]) if list_match else dataset_path.with_counterpart
    label_files = root.find_files(".xml")
    pairs = pair_label_files(label_files, root.images)
    unpaired_files = _pair_by_filename_element(label_files, root.images, pairs)
    if not pairs:
        if unpaired_files:
            raise ValueError(f"the image of {unpaired_files[0]} was not found.")
        return None
    images = filter_siblings(root.images, pairs)
    if list_match:
        dataset = _read_listed_images(str(dataset_path.path), images, pairs, load_annotations)
        dataset.directories.add(str(root.path))
    else:
        dataset = _read_all_splits(root, images, pairs, load_annotations)
        dataset.report_unpaired(unpaired_files, pairs)
    dataset.assign_class_ids()
    return dataset


def _read_listed_images(
    list_file: str, images: list[str], pairs: dict[str, str], load_annotations: bool
) -> Dataset:
    image_by_name = _read_image_list(list_file, group_by_stem(images))
    listed_images = sorted(set(filter(None, image_by_name.values())))
    dataset = read_paired_labels(listed_images, pairs, _read_file, load_annotations)
    dataset.label_files.add(list_file)
    for name, image in image_by_name.items():
        if image is None:
            dataset.add_issue(list_file, f"its image {name} was not found.", load_annotations)
    return dataset


def _read_all_splits(
    root: DatasetPath, images: list[str], pairs: dict[str, str], load_annotations: bool
) -> Dataset:
    list_files = list(filter(_MAIN_LIST.search, root.find_files(".txt")))
    splits, unlisted_images = _assign_splits(list_files, images)
    listed_images = [image for image in images if image not in unlisted_images]
    dataset = read_paired_labels(listed_images, pairs, _read_file, load_annotations)
    dataset.label_files.update(list_files)
    if unlisted_images:
        dataset.mark_unused("label files in no list", filter(None, map(pairs.get, unlisted_images)))
        example, list_directory = next(iter(unlisted_images.items()))
        message = (
            f"{len(unlisted_images):,} images in none of its lists are skipped, such as {example}."
        )
        dataset.add_issue(list_directory, message, fatal=False)
    for record in dataset.records:
        if split := splits.get(record["file_name"]):
            record["split"] = split
    return dataset


def _assign_splits(
    list_files: list[str], images: list[str]
) -> tuple[dict[str, str | None], dict[str, str]]:
    """Return the split of each listed image, and the list directory of each unlisted image."""
    splits: dict[str, str | None] = {}
    unlisted_images: dict[str, str] = {}
    for directory in dict.fromkeys(map(os.path.dirname, list_files)):
        files = [path for path in list_files if os.path.dirname(path) == directory]
        files = [path for path in files if not _PER_CLASS_LIST.search(path)] or files
        root_prefix = os.path.join(Path(directory).parents[1], "")
        covered_images = [image for image in images if image.startswith(root_prefix)]
        images_by_stem = group_by_stem(covered_images)
        split_names = set()
        for path in sorted(files, key=_get_list_precedence):
            split = parse_split_name(get_stem(path))
            split_names.add(split)
            with prefix_errors(f"{path}: "):
                listed_images = _read_image_list(path, images_by_stem).values()
            splits.update(dict.fromkeys(filter(None, listed_images), split))
        # If there are only val and test lists, the unlisted images are the training set.
        if not split_names <= {"val", "test"}:
            unlisted_images |= {image: directory for image in covered_images if image not in splits}
    return splits, unlisted_images


def _get_list_precedence(list_file: str) -> tuple[bool, bool, str]:
    """Later lists override earlier ones. Lists without a split name come first, then trainval."""
    stem = get_stem(list_file)
    return parse_split_name(stem) is not None, "trainval" not in stem, list_file.lower()


def _pair_by_filename_element(
    label_files: list[str], images: list[str], pairs: dict[str, str]
) -> list[str]:
    """Add unpaired files to `pairs` by their <filename>, and return those that have no image."""
    remaining_files = sorted(set(label_files) - set(pairs.values()))
    if not remaining_files:
        return []
    images_by_stem = group_by_stem(images)
    unpaired_files = []
    for path in remaining_files:
        if "<annotations" in read_ascii_prefix(path):  # Another root element; the file may be huge.
            continue
        with suppress(*PARSE_ERRORS):
            root = read_xml(path)
            if root.tag != "annotation":
                continue
            stem = _get_image_stem(root.findtext("filename", "").strip())
            candidates = images_by_stem.get(stem, [])
            if len(candidates) == 1 and candidates[0] not in pairs:
                pairs[candidates[0]] = path
            else:
                unpaired_files.append(path)
    return unpaired_files


def _get_image_stem(name: str) -> str:
    """Return the stem of an image name that may have backslashes, and may lack a suffix."""
    name = name.replace("\\", os.sep)
    return get_stem(name if name.lower().endswith(IMAGE_SUFFIXES) else f"{name}.")


def _read_image_list(list_file: str, images_by_stem: dict[str, list[str]]) -> dict[str, str | None]:
    """Return the image of each listed name, or None. In a per-class list, a flag follows it."""
    image_by_name = {}
    for name in read_lines(list_file):
        if _get_image_stem(name) not in images_by_stem:
            name = re.sub(r"\s(-1|0|1)$", "", name).strip()
        candidates = images_by_stem.get(_get_image_stem(name), [])
        candidates = [image for image in candidates if f"/{name}" in image] or candidates
        image_by_name[name] = candidates[0] if candidates else None
    return image_by_name


def _read_file(label_file: str, image: str) -> Record:
    root = read_xml(label_file)
    if root.tag != "annotation":
        raise ValueError(f"its root is <{root.tag}>, but that of Pascal VOC is <annotation>.")
    annotations = list(map(_parse_object, root.findall("object")))
    if not annotations and root.find(".//xmin") is not None:
        raise ValueError("its boxes are not in <object> elements directly under <annotation>.")
    width = root.findtext("size/width", "").strip()
    height = root.findtext("size/height", "").strip()
    return {"annotations": annotations, **parse_image_size(width, height)}


def _parse_object(element: Element) -> Record:
    box_element = element.find("bndbox")
    if box_element is None:
        raise ValueError("an object has no <bndbox>.")
    left, top, right, bottom = (
        float(_get_required_text(box_element, tag)) for tag in ("xmin", "ymin", "xmax", "ymax")
    )
    box = [left - 1, top - 1, right, bottom]  # VOC counts pixels from 1.
    for attribute in element.findall("attributes/attribute"):
        if attribute.findtext("name") == "rotation":  # Written by CVAT.
            angle = float(_get_required_text(attribute, "value"))
            if angle:
                box = compute_rotated_box_bounds(box, angle)
    name = parse_class_name(_get_required_text(element, "name"))
    return make_annotation(name, box, element.findtext("difficult"))


def _get_required_text(parent: Element, tag: str) -> str:
    text = parent.findtext(tag, "").strip()
    if not text:
        raise ValueError(f"an object has no <{tag}>.")
    return text
