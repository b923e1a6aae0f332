"""The result of a reader: a dataset of image records, each with its annotations."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from da_det.data.reading.class_names import normalize_class_name
from da_det.data.reading.text import PARSE_ERRORS, describe_error

# The same alias as in da_det.structures, which imports PyTorch.
Record = dict[str, Any]

# The values of Detectron2's BoxMode.XYXY_ABS and BoxMode.XYWH_ABS.
XYXY = 0
XYWH = 1


class ValidationIssue(NamedTuple):
    """A defect in one file. A fatal issue stops a run, and any other is a warning."""

    file: str
    cause: str
    fatal: bool = True


@dataclass
class Dataset:
    """Image records in Detectron2's format, with the issues found while reading them.

    Attributes:
        records: one per image. "split" is "train", "val" or "test" if the dataset has splits.
            "non_objects" holds regions such as KITTI's DontCare, whose "category_id" is a name.
        classes: the class names, indexed by each annotation's "category_id".
        format: the name of the file format.
        problems: the errors and warnings.
        clips: the videos and multi-page TIFF files of an unlabelled dataset.
        category_ids: the id of each class name, if the label file assigns ids.
        image_ids: the id of each image path, if the label file assigns ids.
        label_files: the files that were read, other than images.
        directories: the directories that were scanned for images or label files.
        unused: the files that were not read, by file type, such as "videos".
        left_out: the number of labels that gave no annotation, by type, such as "tag shapes".
    """

    records: list[Record]
    classes: list[str]
    format: str = ""
    problems: list[ValidationIssue] = field(default_factory=list)
    clips: list[str] = field(default_factory=list)
    category_ids: dict[str, int] = field(default_factory=dict)
    image_ids: dict[str, int | str] = field(default_factory=dict)
    label_files: set[str] = field(default_factory=set)
    directories: set[str] = field(default_factory=set)
    unused: dict[str, list[str]] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def collect_errors(self, label_file: str, location: str = "") -> Iterator[None]:
        """Mark a file as read, and record a parse error as an issue so that reading continues.

        Args:
            label_file: the file that the block parses.
            location: a prefix for the message, such as "line 3: ".
        """
        self.label_files.add(label_file)
        try:
            yield
        except PARSE_ERRORS as error:
            self.add_issue(label_file, location + describe_error(error))

    def add_issue(self, path: str, message: str, fatal: bool = True) -> None:
        """Record `message` for the file `path`, as an error if `fatal` and else as a warning."""
        self.problems.append(ValidationIssue(path, message, fatal))

    def mark_unused(self, file_type: str, paths: Iterable[str]) -> None:
        """List `paths` in `unused`, under `file_type`."""
        for path in paths:
            self.unused.setdefault(file_type, []).append(path)

    def report_unpaired(self, label_files: Iterable[str], pairs: dict[str, str]) -> None:
        """Warn of each of `label_files` that `pairs` (image to label file) does not contain."""
        for label_file in sorted(set(label_files) - set(pairs.values())):
            self.add_issue(label_file, "no image has its name, so it is skipped.", fatal=False)
            self.mark_unused("label files without an image", [label_file])

    def get_annotations(self) -> list[Record]:
        """Return the annotations of all records, including ignore regions."""
        annotations = []
        for record in self.records:
            annotations += record.get("annotations", ())
        return annotations

    def remove_placeholder_boxes(self) -> None:
        """Remove boxes such as (0, 0, 0, 0), which tools write for an image without objects."""
        for record in self.records:
            annotations = record.get("annotations", ())
            if any(map(_is_placeholder, annotations)):
                record["annotations"] = [box for box in annotations if not _is_placeholder(box)]

    def assign_class_ids(self, declared_names: Iterable[str] = ()) -> None:
        """Replace the class name in each "category_id" by an index into `classes`.

        Args:
            declared_names: the first classes, in order. Any others follow alphabetically.
        """
        self.remove_placeholder_boxes()
        annotations = self.get_annotations()
        spellings = {annotation["category_id"] for annotation in annotations}
        names = {spelling: normalize_class_name(spelling) for spelling in spellings}
        ordered_names = [*map(normalize_class_name, declared_names), *sorted(names.values())]
        self.classes = list(dict.fromkeys(ordered_names))
        class_ids = {name: class_id for class_id, name in enumerate(self.classes)}
        for annotation in annotations:
            annotation["category_id"] = class_ids[names[annotation["category_id"]]]

    def normalize_classes(self) -> None:
        """Normalise `classes`, and merge the classes that are spellings of one name.

        Identical names stay separate, because Roboflow's placeholder category can have the name
        of a real class, and a model trained on that file has an output for each.
        """
        names: list[str] = []
        new_ids = []
        first_spellings: dict[str, tuple[str, int]] = {}
        for spelling in self.classes:
            name = normalize_class_name(spelling)
            first_spelling, first_id = first_spellings.setdefault(name, (spelling, len(names)))
            if spelling == first_spelling:
                new_ids.append(len(names))
                names.append(name)
            else:
                new_ids.append(first_id)
        if len(names) < len(self.classes):
            for annotation in self.get_annotations():
                annotation["category_id"] = new_ids[annotation["category_id"]]
        self.classes = names

    def extend(self, other: "Dataset") -> None:
        """Move the content of `other` into this dataset, matching classes by name."""
        known_names = set(self.classes)
        self.classes = self.classes + [name for name in other.classes if name not in known_names]
        if other.classes and other.classes != self.classes:
            class_ids = {name: class_id for class_id, name in enumerate(self.classes)}
            for annotation in other.get_annotations():
                annotation["category_id"] = class_ids[other.classes[annotation["category_id"]]]
        self.records += other.records
        self.category_ids |= other.category_ids
        self.image_ids |= other.image_ids
        self.problems += other.problems
        self.label_files |= other.label_files
        self.directories |= other.directories
        self.left_out += other.left_out
        for file_type, paths in other.unused.items():
            self.mark_unused(file_type, paths)


def _is_placeholder(annotation: Record) -> bool:
    # -1 is another usual placeholder, and is also what Pascal VOC's 1-based 0 becomes.
    return set(annotation["bbox"]) <= {0, -1} and "segmentation" not in annotation


def make_annotation(
    category: int | str, box: Iterable[Any], is_crowd: Any = False, box_mode: int = XYXY
) -> Record:
    """Return one annotation in Detectron2's format.

    Args:
        category: a class index, or a name for `Dataset.assign_class_ids` to replace.
        box: four numbers or numeric strings, in pixels.
        is_crowd: the format's flag for an ignore region, such as 1, "1" or "true".
        box_mode: `XYXY` or `XYWH`.
    """
    crowd_flag = bool(is_crowd) and str(is_crowd).strip().lower() in ("1", "1.0", "true")
    return {
        "bbox": list(map(float, box)),
        "bbox_mode": box_mode,
        "category_id": category,
        "iscrowd": int(crowd_flag),
    }


def get_box_corners(annotation: Record) -> list[float]:
    """Return the box of `annotation` as left, top, right and bottom."""
    if annotation.get("bbox_mode") == XYWH:
        left, top, width, height = annotation["bbox"][:4]
        return [left, top, left + width, top + height]
    return list(annotation["bbox"][:4])


def parse_image_size(width: Any, height: Any) -> Record:
    """Return a record's "width" and "height", or {} if `width` or `height` is 0 or missing."""
    try:
        size = {"width": int(float(width or 0)), "height": int(float(height or 0))}
    except (ValueError, OverflowError):
        raise ValueError(f"{width} x {height} is not a valid image size.") from None
    return size if all(size.values()) else {}
