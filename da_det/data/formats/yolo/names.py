"""The files that give names to YOLO's class indices."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from da_det.data.reading.class_names import normalize_class_name, parse_class_name
from da_det.data.reading.format_registry import MissingClassNamesError
from da_det.data.reading.records import Dataset, ValidationIssue
from da_det.data.reading.text import prefix_errors, read_json, read_text, read_yaml

YAML_SUFFIXES = (".yaml", ".yml")
NAME_FILE_SUFFIXES = (".names", ".labels", "classes.txt", "labels.txt", "names.txt")

_LABEL_STUDIO_NOTES = "/notes.json"
_MAX_CLASS_INDEX = 99_999
_MAX_PARENT_LEVELS = 2  # How far above a label directory the search may leave the dataset.


class ClassList(NamedTuple):
    """The content of a file of class names."""

    path: str
    lines: tuple[str, ...]  # By class index. A blank line is "".
    task: str = ""  # "pose", "segment" or "obb", if a YAML file states it.

    @property
    def class_names(self) -> list[str]:
        return [name for name in self.lines if name]


class ClassListResolver:
    """Finds the class list of each label directory.

    Args:
        dataset: receives an issue if two class lists conflict.
        root: the dataset's directory.
        names_file: the file of class names that the user passed, which takes precedence.
    """

    def __init__(self, dataset: Dataset, root: Path, names_file: str | None) -> None:
        self._dataset = dataset
        self._root = root
        self._user_list = read_class_list(names_file) if names_file else None
        self._read_directory = cache(_read_class_lists)

    def resolve_class_list(self, label_directory: str) -> ClassList:
        """Return the user's class list, or else the one nearest to `label_directory`."""
        candidates = self._find_candidates(Path(label_directory))
        if not candidates or not candidates[0].class_names:
            raise MissingClassNamesError(
                f"the YOLO labels in {label_directory} have no class names. List them under "
                "`names` in data.yaml, or one per line in classes.txt."
            )
        self._dataset.label_files.update(candidate.path for candidate in candidates)
        selected = candidates[0]
        for other in _select_lists_to_compare(candidates):
            if _have_conflicting_names(selected, other):
                self._report_conflict(selected, other)
            elif self._user_list is None:
                # A labelling tool's list may end at the last class that was used.
                longer = max(selected, other, key=lambda candidate: len(candidate.class_names))
                selected = longer._replace(task=selected.task or other.task)
        return selected

    def _find_candidates(self, label_directory: Path) -> list[ClassList]:
        """Return the class lists, nearest first. The search leaves the root only if it has none."""
        candidates = [self._user_list] if self._user_list else []
        for level, directory in enumerate([label_directory, *label_directory.parents]):
            is_in_dataset = level == 0 or directory.is_relative_to(self._root)
            if is_in_dataset or (level <= _MAX_PARENT_LEVELS and not candidates):
                candidates += self._read_directory(directory, required=not candidates)
        return candidates or self._read_directory(self._root, required=True)

    def _report_conflict(self, selected: ClassList, other: ClassList) -> None:
        message = f"its class names differ from those of {other.path}"
        if self._user_list:
            message += ", and take precedence."
        else:
            message += ". Remove one file, or pass the correct one as the dataset."
        issue = ValidationIssue(selected.path, message, fatal=self._user_list is None)
        if issue not in self._dataset.problems:
            self._dataset.problems.append(issue)


def _have_conflicting_names(first: ClassList, second: ClassList) -> bool:
    for first_name, second_name in zip(first.class_names, second.class_names, strict=False):
        if normalize_class_name(first_name) != normalize_class_name(second_name):
            return True
    return False


def _select_lists_to_compare(candidates: list[ClassList]) -> list[ClassList]:
    """Return the lists that must agree with the first: its siblings and the nearest YAML file.

    A directory's own list overrides that of a parent, but a YAML file covers the whole dataset.
    """
    others = candidates[1:]
    yaml_lists = [other for other in others if other.path.endswith(YAML_SUFFIXES)]
    if candidates[0].path.endswith(".json"):  # Label Studio's classes.txt may have another order.
        others = yaml_lists
    directory = max((os.path.dirname(candidate.path) for candidate in candidates[:2]), key=len)
    siblings = [other for other in others if os.path.dirname(other.path) == directory]
    return siblings + yaml_lists[:1]


def _read_class_lists(directory: Path, required: bool) -> list[ClassList]:
    """A malformed file is an error only if a list is `required` and `directory` has no other."""
    paths = [str(path) for path in sorted(directory.iterdir()) if not path.name.startswith(".")]
    class_lists = []
    errors = []
    for suffixes in (YAML_SUFFIXES, _LABEL_STUDIO_NOTES, NAME_FILE_SUFFIXES):
        for path in paths:
            if not path.endswith(suffixes):
                continue
            try:
                class_list = read_class_list(path)
            except ValueError as error:
                if suffixes != _LABEL_STUDIO_NOTES:  # Unrelated files have this name too.
                    errors.append(error)
                continue
            if class_list.class_names:
                class_lists.append(class_list)
    if errors and required and not class_lists:
        raise errors[0]
    return class_lists


def read_class_list(path: str) -> ClassList:
    """Read `path`: a YAML file, Label Studio's notes.json, or a file with one name per line."""
    with prefix_errors(f"{path}: "):
        if path.endswith(".json"):
            return _read_label_studio_notes(path)
        if path.lower().endswith(YAML_SUFFIXES):
            return _read_yaml_names(path)
        lines = map(str.strip, read_text(path).rstrip().splitlines())
        return ClassList(path, tuple(line for line in lines if not line.startswith("# ")))


def _read_label_studio_notes(path: str) -> ClassList:
    categories = read_json(path)["categories"]
    names = {category["id"]: parse_class_name(category["name"]) for category in categories}
    last_index = min(max(names), _MAX_CLASS_INDEX)
    return ClassList(path, tuple(names.get(index, "") for index in range(last_index + 1)))


def _read_yaml_names(path: str) -> ClassList:
    config = read_yaml(path)
    names = config.get("names") if isinstance(config, dict) else None
    if isinstance(names, dict):
        if sorted(map(int, names)) != list(range(len(names))):
            raise ValueError("its names are not numbered 0, 1, 2 and so on.")
        names = [names[key] for key in sorted(names, key=int)]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return ClassList(path, ())
    task = "pose" if config.get("kpt_shape") else str(config.get("task", ""))
    return ClassList(path, tuple(map(parse_class_name, names)), task)


def map_class_indices(class_list: ClassList, used_indices: set[int]) -> dict[int, int]:
    """Map the `used_indices` of the label rows to indices into `class_list.class_names`.

    Some tools count the blank lines of a class list, and some do not. It is an error if neither
    interpretation fits the rows, or if both fit and differ.
    """
    line_indices = [index for index, name in enumerate(class_list.lines) if name]
    counting_blanks = {
        index: class_id for class_id, index in enumerate(line_indices) if index in used_indices
    }
    skipping_blanks = {index: index for index in used_indices if index < len(line_indices)}
    mappings = [counting_blanks]
    if not class_list.path.endswith(".json"):
        mappings.append(skipping_blanks)
    valid_mappings = [mapping for mapping in mappings if mapping.keys() == used_indices]
    if not valid_mappings or valid_mappings[0] != valid_mappings[-1]:
        raise ValueError(
            f"{class_list.path}: it has no name for class {class_list.lines.index('')}, so the "
            "class indices are ambiguous. Remove the blank line, or put a name on it."
        )
    return valid_mappings[0]
