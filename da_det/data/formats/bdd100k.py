"""BDD100K and Scalabel JSON, with one file per dataset, per video or per image."""

from pathlib import Path
from typing import Any

from da_det.data.reading.class_names import parse_class_name
from da_det.data.reading.file_index import IMAGE_SUFFIXES, DatasetPath
from da_det.data.reading.format_registry import register_format
from da_det.data.reading.image_resolver import ImagePathResolver, list_image_directories
from da_det.data.reading.records import Dataset, Record, make_annotation

_BENCHMARK_CLASSES = {
    *("pedestrian", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"),
    *("traffic light", "traffic sign"),
}
_LEGACY_CLASSES = {
    "person": "pedestrian",
    "bike": "bicycle",
    "motor": "motorcycle",
    "van": "car",
    "caravan": "car",
}
_IGNORED_CLASSES = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}
_FRAME_KEYS = {"labels", "objects", "attributes", "timestamp", "videoName", "url"}


@register_format("BDD100K", order=70)
def read_bdd100k(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """Classes are in alphabetical order. Lanes and drivable areas have no box, and are skipped."""
    dataset = Dataset([], [])
    resolvers: dict[tuple[Path, str | None], ImagePathResolver] = {}
    for label_file, document in dataset_path.json_documents.items():
        frames = _get_frames(document)
        if not frames:
            continue
        split = dataset_path.get_split(label_file)
        resolver_key = Path(label_file).parent, split
        if resolver_key not in resolvers:
            resolvers[resolver_key] = ImagePathResolver(_list_directories(label_file))
        resolver = resolvers[resolver_key]
        for frame_number, frame in enumerate(frames, 1):
            with dataset.collect_errors(label_file, f"frame {frame_number}: "):
                names = [_get_image_name(frame)]
                (record,) = resolver.add_images(dataset, names, label_file, load_annotations)
                if load_annotations:
                    record.update(annotations=[], split=split)
                    shapes = frame.get("labels") or frame.get("objects") or ()
                    boxes = [_parse_box(shape) for shape in shapes if shape.get("box2d")]
                    record["annotations"] = boxes
                    dataset.left_out["shapes with no box"] += len(shapes) - len(boxes)
    if not resolvers:
        return None
    _map_to_benchmark_classes(dataset.get_annotations())
    dataset.assign_class_ids()
    return dataset


def _get_frames(document: Any) -> list[Record]:
    """Return the frames of a JSON document, or [] if it is in another format."""
    frames = document
    if isinstance(document, dict) and isinstance(document.get("frames"), list):
        # The first release has one file per image, with the name outside the frames.
        defaults = {"name": document["name"]} if "name" in document else {}
        frames = [defaults | frame for frame in document["frames"]]
    if not (isinstance(frames, list) and frames and isinstance(frames[0], dict)):
        return []
    return frames if "name" in frames[0] and frames[0].keys() & _FRAME_KEYS else []


def _get_image_name(frame: Record) -> str:
    name = frame["name"]
    if not name.lower().endswith(IMAGE_SUFFIXES):
        name += ".jpg"
    video_name = frame.get("videoName") or frame.get("video_name")
    return f"{video_name}/{name}" if video_name else name


def _list_directories(label_file: str) -> list[Path]:
    path = Path(label_file)
    splits = path.stem.rpartition("_")[2], path.parent.name
    directories = list_image_directories(label_file)
    for root in path.parents[:4]:
        for subset in ("100k", "track", "10k"):
            directories += [root / "images" / subset / split for split in splits]
    return directories


def _parse_box(shape: Record) -> Record:
    attributes = shape.get("attributes") or {}
    is_crowd = attributes.get("crowd") or attributes.get("Crowd") or attributes.get("ignored")
    left, top, right, bottom = (float(shape["box2d"][key]) for key in ("x1", "y1", "x2", "y2"))
    box = left, top, right + 1, bottom + 1  # x2 and y2 are inclusive.
    return make_annotation(parse_class_name(shape["category"]), box, is_crowd)


def _map_to_benchmark_classes(annotations: list[Record]) -> None:
    """Rename classes as the BDD100K benchmark does, unless the dataset has custom classes."""
    names = {annotation["category_id"] for annotation in annotations}
    has_custom_classes = names - {*_BENCHMARK_CLASSES, *_LEGACY_CLASSES, *_IGNORED_CLASSES}
    if has_custom_classes and not names & {"other person", "other vehicle"}:
        return
    for annotation in annotations:
        name = annotation["category_id"]
        if name in _IGNORED_CLASSES:
            annotation.update(category_id=_IGNORED_CLASSES[name], iscrowd=1)
        elif name in _LEGACY_CLASSES:
            annotation["category_id"] = _LEGACY_CLASSES[name]
