"""Label Studio's native exports: JSON and JSON-MIN."""

from collections import Counter
from typing import Any
from urllib.parse import parse_qs, urlsplit

from da_det.data.reading.class_names import parse_class_name
from da_det.data.reading.file_index import IMAGE_SUFFIXES, DatasetPath
from da_det.data.reading.format_registry import read_label_files, register_format
from da_det.data.reading.image_resolver import add_listed_images
from da_det.data.reading.records import Dataset, Record, make_annotation, parse_image_size
from da_det.data.reading.shapes import (
    compute_ellipse_bounds,
    compute_rotated_box_bounds,
    flatten_points,
    make_polygon_annotation,
)

_GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points")
_AREA_KEYS = {"height", "radiusX", "points"}
_UNSUPPORTED_KEYS = {"rle", "imageDataURL", "vertices", "sequence"}


@register_format("Label Studio JSON", order=90)
def read_label_studio(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """Classes are in alphabetical order. Predictions are not read."""
    documents = dataset_path.json_documents
    label_files = [path for path, document in documents.items() if _is_export(document)]
    dataset = read_label_files(
        dataset_path, label_files, lambda path: _read_file(path, documents[path], load_annotations)
    )
    if dataset is not None:
        dataset.assign_class_ids()
    return dataset


def _is_export(document: Any) -> bool:
    return isinstance(document, list) and any(map(_is_task, document))


def _is_task(task: Any) -> bool:
    if not isinstance(task, dict):
        return False
    if "annotation_id" in task:
        return True
    return "data" in task and ("annotations" in task or "completions" in task)


def _read_file(path: str, tasks: list[Record], load_annotations: bool) -> Dataset:
    dataset = Dataset([], [])
    if not load_annotations:
        names = list(dict.fromkeys(map(_get_image_name, tasks)))
        add_listed_images(dataset, names, path, required=False)
        return dataset

    # A submission is one annotator's work on one image. JSON-MIN repeats a task for each.
    submissions: dict[str, list[Record]] = {}
    for task in tasks:
        submissions.setdefault(_get_image_name(task), []).extend(_get_submissions(task))
    names = [name for name in submissions if submissions[name]]
    if skipped_count := len(submissions) - len(names):
        message = f"{skipped_count:,} of its tasks were skipped or never annotated, and are unused."
        dataset.add_issue(path, message, fatal=False)
    records = add_listed_images(dataset, names, path, required=True)
    for name, record in zip(names, records, strict=True):
        record["annotations"] = []
        with dataset.collect_errors(path, f"image {name}: "):
            results = _select_submission(submissions[name])["result"]
            record.update(_parse_results(results, dataset.left_out))
    return dataset


def _get_image_name(task: Record) -> str:
    """Return the path in the task's image URL, which may be an upload, a local file or remote."""
    fields = task.get("data", task)
    paths = {key: _get_url_path(value) for key, value in fields.items() if isinstance(value, str)}
    if paths.get("image"):
        return paths["image"]
    images = {path for path in paths.values() if path.lower().endswith(IMAGE_SUFFIXES)}
    if len(images) != 1:
        raise ValueError(f"task {task.get('id')} names {len(images)} images; expected one.")
    return images.pop()


def _get_url_path(url: str) -> str:
    if "?" not in url:
        return url
    parts = urlsplit(url)
    query = parse_qs(parts.query)
    return (query.get("d") or query.get("filepath") or [parts.path])[0]


def _get_submissions(task: Record) -> list[Record]:
    if "data" in task:
        return [
            submission
            for submission in task.get("annotations") or task.get("completions") or ()
            if not submission.get("was_cancelled") and not submission.get("skipped")
        ]
    results = _get_minimal_results(task)
    return [{"result": results}] if results or task.get("annotation_id") else []


def _get_minimal_results(task: Record) -> list[Record]:
    """Return the results of a JSON-MIN task, which has one list per control and no region ids.

    If the shape and its label are separate controls, both list the region with equal geometry.
    """
    values = []
    for field in task.values():
        if isinstance(field, list):
            values += [value for value in field if isinstance(value, dict)]
    labelled_geometries = {_get_geometry_key(value) for value in values if _get_labels(value)}
    return [
        value | {"value": value}
        for value in values
        if _get_labels(value) or _get_geometry_key(value) not in labelled_geometries
    ]


def _get_geometry_key(value: Record) -> str:
    return repr([value.get(key) for key in _GEOMETRY_KEYS])


def _get_labels(value: Record) -> list[str]:
    """Return the names under keys such as "labels" and "rectanglelabels"."""
    return [name for key in value if key.endswith("labels") for name in value[key]]


def _select_submission(submissions: list[Record]) -> Record:
    ground_truth = [submission for submission in submissions if submission.get("ground_truth")]
    candidates = ground_truth or submissions
    if len(candidates) > 1:
        raise ValueError(
            f"it has {len(candidates)} annotations. Keep one, or mark one as the ground truth."
        )
    return candidates[0]


def _parse_results(results: list[Record], skipped_counts: Counter[str]) -> Record:
    # A shape, its label and its choices may be separate results with one region id.
    regions: dict[Any, Record] = {}
    for index, result in enumerate(results):
        region = regions.setdefault(result.get("id") or index, {"class_names": []})
        value = result.get("value", {})
        region.update(result | value)
        region["class_names"] += _get_labels(value)
    record: Record = {"annotations": []}
    for region in regions.values():
        if region.keys() & _UNSUPPORTED_KEYS:
            raise ValueError(
                "it has a brush mask, a vector or a video track, which are not supported. "
                "Export it as COCO."
            )
        if region.keys() & _AREA_KEYS:
            record.update(parse_image_size(region["original_width"], region["original_height"]))
            record["annotations"].append(_parse_region(region))
        else:
            skipped_counts[f"{region.get('type', 'other')} results"] += 1
    return record


def _parse_region(region: Record) -> Record:
    image_width = float(region["original_width"])
    image_height = float(region["original_height"])

    def convert_to_pixels(x_percent: Any, y_percent: Any) -> tuple[float, float]:
        return float(x_percent) * image_width / 100, float(y_percent) * image_height / 100

    names = set(map(parse_class_name, region["class_names"]))
    if len(names) != 1:
        raise ValueError(f"a region has {len(names)} labels; expected one.")
    name = names.pop()
    if "points" in region:
        points = [convert_to_pixels(x, y) for x, y in region["points"]]
        return make_polygon_annotation(name, flatten_points(points))
    x, y = convert_to_pixels(region["x"], region["y"])
    angle = float(region.get("rotation") or 0)
    if "radiusX" in region:
        radius_x, radius_y = convert_to_pixels(region["radiusX"], region["radiusY"])
        return make_annotation(name, compute_ellipse_bounds(x, y, radius_x, radius_y, angle))
    width, height = convert_to_pixels(region["width"], region["height"])
    box = compute_rotated_box_bounds((x, y, x + width, y + height), angle, pivot=(x, y))
    return make_annotation(name, box)
