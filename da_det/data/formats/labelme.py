"""LabelMe JSON, with one file per image. AnyLabeling writes the same format."""

import base64
import math
import os
from collections import Counter
from pathlib import Path

from da_det.data.reading.class_names import parse_class_name
from da_det.data.reading.extraction_cache import extract_cached
from da_det.data.reading.file_index import DatasetPath
from da_det.data.reading.format_registry import register_format
from da_det.data.reading.image_resolver import ImagePathResolver, get_directory, get_stem
from da_det.data.reading.label_pairing import filter_siblings, pair_label_files, read_paired_labels
from da_det.data.reading.records import Dataset, Record, make_annotation, parse_image_size
from da_det.data.reading.shapes import (
    compute_ellipse_bounds,
    compute_polygon_bounds,
    flatten_points,
    make_polygon_annotation,
    merge_grouped_annotations,
)
from da_det.data.reading.text import prefix_errors, read_json

_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_POLYGON_SHAPES = ("polygon", "rotation", "oriented_rectangle", "quadrilateral")


@register_format("LabelMe", order=100)
def read_labelme(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """Classes are in alphabetical order. Polygons with one label and group id are one object.

    If a label file's image does not exist, the copy that is embedded in the file is used.
    """
    root = dataset_path.with_counterpart
    documents = {
        path: document
        for path, document in root.json_documents.items()
        if isinstance(document, dict) and "shapes" in document
    }
    if not documents:
        return None
    pairs = _pair_documents(documents, root.images)
    embedded_pairs = _extract_embedded_images(sorted(documents.keys() - set(pairs.values())))
    has_image_files = bool(pairs)
    pairs |= embedded_pairs
    if not pairs:
        raise ValueError(f"the image of {min(documents)} was not found.")

    skipped_counts: Counter[str] = Counter()
    images = sorted({*filter_siblings(root.images, pairs), *pairs} - embedded_pairs.keys())
    dataset = read_paired_labels(
        [*images, *embedded_pairs],
        pairs,
        lambda label_file, _: _parse_document(documents[label_file], skipped_counts),
        load_annotations,
    )
    dataset.left_out = skipped_counts
    dataset.report_unpaired(documents, pairs)
    for record in dataset.records[len(images) :]:
        label_file = embedded_pairs[record["file_name"]]
        record["split"] = dataset_path.get_split(get_directory(label_file))
        dataset.label_files.add(label_file)
        if has_image_files:
            message = "its image file was not found, so its embedded image is used."
            dataset.add_issue(label_file, message, fatal=False)
    dataset.assign_class_ids()
    return dataset


def _pair_documents(documents: dict[str, Record], images: list[str]) -> dict[str, str]:
    """Map images to label files by name first, because "imagePath" is stale after a rename."""
    pairs = pair_label_files(list(documents), images)
    image_by_label_file = {label_file: image for image, label_file in pairs.items()}
    paired_images = set(image_by_label_file.values())
    for label_file, document in documents.items():
        image_path = str(document.get("imagePath"))
        paired_image = image_by_label_file.get(label_file)
        if paired_image and image_path == os.path.basename(paired_image):
            continue
        stated_image = ImagePathResolver([Path(label_file).parent]).resolve_path(image_path)
        if stated_image is None or stated_image in paired_images:
            continue
        if paired_image is None or get_stem(stated_image) == get_stem(paired_image):
            paired_images.add(stated_image)
            image_by_label_file[label_file] = stated_image
    return {image: label_file for label_file, image in image_by_label_file.items()}


def _extract_embedded_images(label_files: list[str]) -> dict[str, str]:
    """Write each file's "imageData" to the cache, and map the cached images to the label files."""
    pairs = {}
    for label_file in label_files:
        with prefix_errors(f"{label_file}: imageData: "):
            if encoded_image := read_json(label_file).get("imageData"):
                pairs[_cache_image(label_file, base64.b64decode(encoded_image))] = label_file
    return pairs


def _cache_image(label_file: str, content: bytes) -> str:
    suffix = ".jpg" if content.startswith(b"\xff\xd8") else ".png"  # LabelMe embeds only these.
    name = get_stem(label_file) + suffix
    directory = extract_cached(
        os.fsencode(label_file) + content, lambda output: (output / name).write_bytes(content)
    )
    return str(directory / name)


def _parse_document(document: Record, skipped_counts: Counter[str]) -> Record:
    shapes = []
    for shape in document["shapes"]:
        shape_type = shape.get("shape_type") or "polygon"
        if shape_type in _SHAPES_WITHOUT_AREA:
            skipped_counts[f"{shape_type} shapes"] += 1
            continue
        group_id = None
        if shape_type == "polygon" and shape.get("group_id") is not None:
            group_id = str(shape["group_id"])
        shapes.append((_parse_shape(shape_type, shape), group_id))
    size = parse_image_size(document.get("imageWidth"), document.get("imageHeight"))
    return {"annotations": merge_grouped_annotations(shapes), **size}


def _parse_shape(shape_type: str, shape: Record) -> Record:
    name = parse_class_name(shape["label"])
    coordinates = flatten_points(shape["points"])
    point_count = len(coordinates) // 2
    is_difficult = shape.get("difficult")
    left, top, right, bottom = compute_polygon_bounds(coordinates)
    if shape_type in _POLYGON_SHAPES:
        return make_polygon_annotation(name, coordinates, is_difficult)
    if shape_type == "rectangle" and point_count in (2, 4):
        return make_annotation(name, (left, top, right, bottom), is_difficult)
    if shape_type == "mask":  # The points are its first and its last pixel.
        return make_annotation(name, (left, top, right + 1, bottom + 1), is_difficult)
    if shape_type == "circle" and point_count == 2:  # The centre, and a point on the circle.
        radius = math.dist(coordinates[:2], coordinates[2:])
        box = compute_ellipse_bounds(coordinates[0], coordinates[1], radius, radius)
        return make_annotation(name, box, is_difficult)
    raise ValueError(f"a {shape_type!r} shape of {point_count} points cannot be read as a box.")
