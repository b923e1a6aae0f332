"""The `check` command, which reports the content and the defects of a dataset."""

import io
import itertools
import math
import os
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from da_det.data.images import open_record, verify_images
from da_det.data.images.intensity_range import attach_intensity_range
from da_det.data.images.video import verify_video
from da_det.data.reading.boxes import MAX_BOXES_PER_IMAGE, verify_boxes
from da_det.data.reading.format_registry import build_unknown_format_error, read_path
from da_det.data.reading.records import Dataset, Record, ValidationIssue, get_box_corners
from da_det.data.reading.unused import find_unread_labels
from da_det.data.unused_counts import count_unused
from da_det.errors import SetupError
from da_det.utils.files import write_file
from da_det.utils.output_guard import check_output_outside_inputs, guard_output_directory

_MAX_PRINTED_PROBLEMS = 20


@dataclass
class Check:
    """The result of `check`. The attribute names are the keys of `--json`.

    Attributes:
        format: the name of the file format.
        images: the number of images.
        clips: the number of videos and multi-page TIFF files.
        boxes: the number of boxes, without ignore regions.
        classes: that number for each class that has boxes, in the dataset's order.
        ignored: the number of crowd regions and difficult boxes.
        background: the number of images without objects.
        splits: the number of images in each split, if there are several.
        box_sizes: the min, median and max of the square root of the box area, in pixels.
        objects_per_image: the min, median and max.
        unused: the number of unused files, pages and shapes, by type.
        unused_files: the unused files, by type.
        unread_labels: the unused files that appear to contain labels.
        problems: the errors and warnings of each file, errors first.
        usable: whether a run would accept the dataset, and `unread_labels` is empty.
        drawn: the paths of the drawings.
    """

    format: str
    images: int
    clips: int
    boxes: int
    classes: dict[str, int]
    ignored: int
    background: int
    splits: dict[str, int]
    box_sizes: dict[str, float]
    objects_per_image: dict[str, float]
    unused: dict[str, int]
    unused_files: dict[str, list[str]]
    unread_labels: list[str]
    problems: dict[str, list[str]]
    usable: bool
    drawn: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [f"Format: {self.format}", *self._format_images(), *self._format_boxes()]
        lines += self._format_unused() + self._format_problems()
        if self.drawn:
            lines.append(f"Drew {len(self.drawn)} images in {os.path.dirname(self.drawn[0])}")
        return "\n".join(lines)

    def _format_images(self) -> list[str]:
        line = f"Images: {self.images:,}"
        if self.splits:
            split_counts = [f"{count:,} {name}" for name, count in self.splits.items()]
            line += f" ({', '.join(split_counts)})"
        if self.background:
            line += f", {self.background:,} without objects"
        if self.clips:
            return [line, f"Videos and multi-page TIFF files: {self.clips:,}"]
        return [line]

    def _format_boxes(self) -> list[str]:
        lines = [f"Boxes: {self.boxes:,}"]
        if self.ignored:
            lines[0] += f", and {self.ignored:,} crowd or difficult"
        name_width = max(map(len, self.classes), default=0)
        lines += [f"  {name:{name_width}} {count:9,}" for name, count in self.classes.items()]
        template = "{min:,g} to {max:,g}, median {median:,g}"
        if self.box_sizes:
            lines.append(f"Box size in pixels: {template.format_map(self.box_sizes)}")
        if self.boxes and self.objects_per_image:
            lines.append(f"Objects per image: {template.format_map(self.objects_per_image)}")
        return lines

    def _format_unused(self) -> list[str]:
        lines = ["Not used:"] if self.unused else []
        for item_type, count in self.unused.items():
            line = f"  {item_type}: {count:,}"
            if item_type in self.unused_files:
                line += f", such as {self.unused_files[item_type][0]}"
            lines.append(line)
        return lines

    def _format_problems(self) -> list[str]:
        problems = []
        for path, messages in self.problems.items():
            problems += [f"  {path}: {message}" for message in messages]
        lines = [f"Problems: {len(problems) or 'none'}", *problems[:_MAX_PRINTED_PROBLEMS]]
        if len(problems) > _MAX_PRINTED_PROBLEMS:
            lines.append(
                f"  and {len(problems) - _MAX_PRINTED_PROBLEMS:,} more, which --json lists"
            )
        if self.unread_labels:
            lines.append("Files that look like labels were not read, so no run would use them.")
        elif not self.usable:
            lines.append("A run rejects this dataset until its errors are fixed.")
        return lines


def check(dataset: str | Path, *, draw: str | Path | None = None, samples: int = 12) -> Check:
    """Read a dataset as a run would, and validate every image, video and box.

    Args:
        dataset: a path or a registered name.
        draw: a directory, outside the dataset, in which to save images with their boxes drawn.
            No existing file is replaced.
        samples: the number of images to draw.
    """
    name = str(dataset)
    contents = _read_dataset(name)
    records = contents.records
    unreadable_files = _get_failed_files(contents.problems)
    resolved_records = _exclude_files(records, unreadable_files)
    if draw:
        check_output_outside_inputs(draw, [name, *contents.directories], resolved_records)

    media_issues = verify_images(resolved_records)
    for clip in contents.clips:
        media_issues += verify_video(clip)
    unreadable_files |= _get_failed_files(media_issues)
    readable_records = _exclude_files(records, unreadable_files)

    is_labelled = "annotations" in records[0] if records else not contents.clips
    issues = [*contents.problems, *media_issues, *verify_boxes(records)]
    if records and is_labelled:
        issues += _verify_has_objects(name, contents)
    if not (records or contents.clips or issues):
        raise SetupError(f"{dataset} holds no images. Check the path.")
    unread_labels = [issue._replace(fatal=True) for issue in find_unread_labels(contents)]
    # A run skips the unreadable files of a target, and rejects a labelled dataset that has any.
    has_media = bool(readable_records or set(contents.clips) - unreadable_files)
    has_label_errors = is_labelled and any(issue.fatal for issue in issues)

    annotations = contents.get_annotations()
    objects = _filter_objects(annotations)
    object_counts = [len(_filter_objects(record.get("annotations", []))) for record in records]
    split_counts = Counter(record["split"] for record in records if record.get("split"))
    return Check(
        format=contents.format,
        images=len(records),
        clips=len(contents.clips),
        boxes=len(objects),
        classes=_count_by_class(contents, objects),
        ignored=len(annotations) - len(objects),
        background=sum(record.get("annotations") == [] for record in records),
        splits=dict(split_counts) if len(split_counts) > 1 else {},
        box_sizes=_summarize_values(_compute_box_sizes(objects)),
        objects_per_image=_summarize_values(object_counts) if is_labelled else {},
        unused=count_unused(contents),
        unused_files=contents.unused,
        unread_labels=[issue.file for issue in unread_labels],
        problems=_group_issues_by_file(unread_labels + issues),
        usable=has_media and not has_label_errors and not unread_labels,
        drawn=_draw_samples(contents, readable_records, Path(draw), samples) if draw else [],
    )


def _read_dataset(name: str) -> Dataset:
    if name and os.path.exists(os.path.expanduser(name)):
        dataset = read_path(name, labels=True) or read_path(name, labels=False)
        if dataset is None:
            raise build_unknown_format_error(name)
        return dataset
    # Only Detectron2 knows the registered names, and it is slow to import.
    from da_det.data.datasets import read_dataset

    return read_dataset(name, labels=True)


def _get_failed_files(issues: list[ValidationIssue]) -> set[str]:
    return {issue.file for issue in issues if issue.fatal}


def _exclude_files(records: list[Record], paths: set[str]) -> list[Record]:
    return [record for record in records if record.get("file_name") not in paths]


def _filter_objects(annotations: list[Record]) -> list[Record]:
    return [annotation for annotation in annotations if not annotation.get("iscrowd")]


def _verify_has_objects(name: str, dataset: Dataset) -> list[ValidationIssue]:
    """Report a labelled dataset that has no box to train on."""
    annotations = dataset.get_annotations()
    if not annotations:
        message = "its labels contain no boxes, so it can only be a target."
        return [ValidationIssue(name, message, fatal=False)]
    if not _filter_objects(annotations):
        message = (
            "every box is a crowd region, and those do not train. If each is one object, export "
            "the dataset again or set DA.TRAIN_ON_CROWDS True."
        )
        return [ValidationIssue(name, message)]
    return []


def _group_issues_by_file(issues: list[ValidationIssue]) -> dict[str, list[str]]:
    messages: dict[str, list[str]] = {}
    for issue in sorted(issues, key=lambda issue: not issue.fatal):
        severity = "error" if issue.fatal else "warning"
        messages.setdefault(issue.file, []).append(f"{severity}: {issue.cause}")
    return messages


def _get_class_name(dataset: Dataset, class_id: int) -> str:
    return dataset.classes[class_id] if 0 <= class_id < len(dataset.classes) else str(class_id)


def _count_by_class(dataset: Dataset, objects: list[Record]) -> dict[str, int]:
    class_ids = sorted(annotation["category_id"] for annotation in objects)
    return dict(Counter(_get_class_name(dataset, class_id) for class_id in class_ids))


def _compute_box_sizes(objects: list[Record]) -> list[float]:
    sizes = []
    for left, top, right, bottom in map(get_box_corners, objects):
        area = (right - left) * (bottom - top)
        if 0 <= area < math.inf:
            sizes.append(math.sqrt(area))
    return sizes


def _summarize_values(values: Sequence[float]) -> dict[str, float]:
    if not values:
        return {}
    summary = {"min": min(values), "median": statistics.median(values), "max": max(values)}
    return {name: round(value, 1) for name, value in summary.items()}


def _draw_samples(
    dataset: Dataset, records: list[Record], directory: Path, sample_count: int
) -> list[str]:
    """Draw evenly spaced images, preferring those with objects. Return the paths."""
    records = [record for record in records if record.get("annotations")] or records
    records = attach_intensity_range(records, None)
    sample_count = min(sample_count, len(records))
    directory = directory.expanduser()
    drawings = {}
    for index in range(sample_count):
        record = records[index * len(records) // sample_count]
        content = _render_record(dataset, record)
        stem = f"{index:02d}_{Path(record['file_name']).stem[:60]}"
        drawings[_choose_drawing_path(directory, stem, content)] = content
    new_paths = [path for path in drawings if not path.exists()]
    try:
        with guard_output_directory(directory, [path.name for path in new_paths]) as output:
            for path in new_paths:
                write_file(output / path.name, drawings[path])
    except OSError as error:
        raise SetupError(f"Cannot write to --draw {directory}: {error}.") from error
    return list(map(str, drawings))


def _choose_drawing_path(directory: Path, stem: str, content: bytes) -> Path:
    """Return the first of STEM.jpg, STEM_2.jpg, ... that is unused or already holds `content`."""
    path = directory / f"{stem}.jpg"
    versions = itertools.count(2)
    while os.path.lexists(path) and not (path.is_file() and path.read_bytes() == content):
        path = directory / f"{stem}_{next(versions)}.jpg"
    return path


def _render_record(dataset: Dataset, record: Record) -> bytes:
    """Return a JPEG of the image with its valid boxes."""
    from da_det.reporting.drawing import draw_boxes

    boxes = []
    labels = []
    class_ids = []
    for annotation in record.get("annotations", [])[:MAX_BOXES_PER_IMAGE]:
        if _get_failed_files(verify_boxes([record | {"annotations": [annotation]}])):
            continue
        label = _get_class_name(dataset, annotation["category_id"])
        boxes.append(get_box_corners(annotation))
        labels.append(f"{label} (ignored)" if annotation.get("iscrowd") else label)
        class_ids.append(annotation["category_id"])
    buffer = io.BytesIO()
    draw_boxes(open_record(record), boxes, labels, class_ids).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
