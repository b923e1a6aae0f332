"""CVAT's native XML exports: "CVAT for images" and "CVAT for video"."""

import math
import re
from collections import defaultdict
from xml.etree.ElementTree import Element

from da_det.data.reading.class_names import parse_class_name
from da_det.data.reading.file_index import DatasetPath, parse_split_name
from da_det.data.reading.format_registry import read_label_files, register_format
from da_det.data.reading.image_resolver import add_listed_images, get_stem, list_image_directories
from da_det.data.reading.records import Dataset, Record, make_annotation, parse_image_size
from da_det.data.reading.shapes import (
    compute_ellipse_bounds,
    compute_rotated_box_bounds,
    flatten_points,
    make_polygon_annotation,
    merge_grouped_annotations,
)
from da_det.data.reading.text import read_ascii_prefix, read_xml

_SHAPES_WITHOUT_BOX = ("tag", "points", "polyline", "skeleton", "cuboid")
_EXPORT_SUGGESTION = 'Export it as "CVAT for images", with "Save images" enabled.'


@register_format("CVAT XML", order=80)
def read_cvat(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """Classes are in the order of the task's labels. A project's subsets are its splits."""
    label_files = [
        path
        for path in dataset_path.find_files(".xml")
        if re.search(r"<annotations[\s>]", read_ascii_prefix(path))
    ]
    return read_label_files(
        dataset_path, label_files, lambda path: _read_file(path, load_annotations)
    )


def _read_file(path: str, load_annotations: bool) -> Dataset:
    root = read_xml(path)
    has_tracks = root.find("track") is not None
    images = _convert_tracks_to_images(root, path) if has_tracks else root.findall("image")
    if not images:
        raise ValueError(f"it has no <image> or <track> under <annotations>. {_EXPORT_SUGGESTION}")
    dataset = Dataset([], [])
    names = list(map(_get_image_name, images))
    records = add_listed_images(dataset, names, path, required=load_annotations)
    if not load_annotations:
        return dataset

    for image, name, record in zip(images, names, records, strict=True):
        record["annotations"] = []
        if split := parse_split_name(image.get("subset", "")):
            record["split"] = split
        with dataset.collect_errors(path, f"image {name}: "):
            record.update(parse_image_size(image.get("width"), image.get("height")))
            shapes = []
            for shape in image:
                if shape.tag in _SHAPES_WITHOUT_BOX:
                    dataset.left_out[f"{shape.tag} shapes"] += 1
                else:
                    shapes.append((_parse_shape(shape), _get_instance_group(shape)))
            record["annotations"] = merge_grouped_annotations(shapes)
    dataset.assign_class_ids(
        parse_class_name(label.findtext("name"))
        for label in root.findall("meta/*/labels/label")
        if label.findtext("type") not in _SHAPES_WITHOUT_BOX
    )
    return dataset


def _get_image_name(image: Element) -> str:
    subset = image.get("subset")
    return f"{subset}/{image.attrib['name']}" if subset else image.attrib["name"]


def _convert_tracks_to_images(root: Element, label_file: str) -> list[Element]:
    """Return an <image> element for each frame. CVAT exports the interpolated shapes too."""
    if len(root.findall("meta/project/tasks/task")) > 1 or root.find("image") is not None:
        raise ValueError(
            f"it has tracks together with other tasks or <image> elements. {_EXPORT_SUGGESTION}"
        )
    shapes_by_frame = defaultdict(list)
    for track in root.findall("track"):
        for shape in track:
            if shape.get("outside") != "1":
                shape.set("label", track.get("label", ""))
                shape.set("group_id", track.get("group_id", ""))
                shapes_by_frame[int(shape.attrib["frame"])].append(shape)

    frame_files = _find_frame_files(label_file)
    if missing_frames := shapes_by_frame.keys() - frame_files.keys():
        raise ValueError(
            f"it has tracks, but the image frame_{min(missing_frames):06d} was not found next to "
            f"it. {_EXPORT_SUGGESTION}"
        )
    # A job covers part of a video. The frames outside its range are unlabelled, not empty.
    start_frame = int(root.findtext("meta/*/start_frame") or 0)
    stop_frame = float(root.findtext("meta/*/stop_frame") or math.inf)
    width = root.findtext("meta//original_size/width", "")
    height = root.findtext("meta//original_size/height", "")
    images = []
    for frame_index, path in sorted(frame_files.items()):
        if start_frame <= frame_index <= stop_frame or frame_index in shapes_by_frame:
            image = Element("image", name=path, width=width, height=height)
            image.extend(shapes_by_frame[frame_index])
            images.append(image)
    return images


def _find_frame_files(label_file: str) -> dict[int, str]:
    """Return the images such as frame_000012.PNG, by index, from the first directory with any."""
    for directory in list_image_directories(label_file):
        frame_files = {}
        for image in DatasetPath(directory, max_depth=0).images:
            if match := re.fullmatch(r"frame_(\d+)", get_stem(image)):
                frame_files[int(match[1])] = image
        if frame_files:
            return frame_files
    return {}


def _get_instance_group(shape: Element) -> str | None:
    """Return the group id of a polygon or mask that is one part of an object, or None."""
    group_id = shape.get("group_id", "")
    if shape.tag in ("polygon", "mask") and group_id not in ("", "0"):
        return group_id
    return None


def _get_numbers(shape: Element, *keys: str) -> list[float]:
    return [float(shape.attrib[key]) for key in keys]


def _parse_shape(shape: Element) -> Record:
    name = parse_class_name(shape.get("label"))
    angle = float(shape.get("rotation") or 0)
    if shape.tag == "box":
        box = _get_numbers(shape, "xtl", "ytl", "xbr", "ybr")
        return make_annotation(name, compute_rotated_box_bounds(box, angle) if angle else box)
    if shape.tag == "polygon":
        points = [point.split(",") for point in shape.attrib["points"].split(";")]
        return make_polygon_annotation(name, flatten_points(points))
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = _get_numbers(shape, "cx", "cy", "rx", "ry")
        return make_annotation(name, compute_ellipse_bounds(x, y, radius_x, radius_y, angle))
    if shape.tag == "mask":
        left, top, width, height = _get_numbers(shape, "left", "top", "width", "height")
        return make_annotation(name, (left, top, left + width, top + height))
    raise ValueError(f"a <{shape.tag}> cannot be read as a box.")
