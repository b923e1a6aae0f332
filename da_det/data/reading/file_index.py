"""A dataset's path and the files below it, listed and parsed once for all readers."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from da_det.data.reading.text import prefix_errors, read_json

FOREIGN_SUFFIXES = (
    ".arw",
    ".avif",
    ".cr2",
    ".dcm",
    ".dng",
    ".exr",
    ".gif",
    ".heic",
    ".heif",
    ".nef",
)
"""The image formats that are not read from a directory, and are reported as unused."""
TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES: tuple[str, ...] = (
    *(".bmp", ".j2k", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".webp"),
    *TIFF_SUFFIXES,
)
VIDEO_SUFFIXES: tuple[str, ...] = (
    *(".3g2", ".3gp", ".asf", ".avi", ".f4v", ".flv", ".m2t", ".m2ts", ".m4v", ".mkv", ".mov"),
    *(".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".qt", ".ts", ".vob", ".webm", ".wmv"),
)

_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir")
_MASK_SUFFIXES = ("_color.png", "_instanceIds.png", "_labelIds.png", "TrainIds.png")

# Maps the conventional name of a label directory to the names of its image directory.
_IMAGE_DIRECTORY_NAMES = {
    "labels": ["images"],
    "annotations": ["JPEGImages", "images"],
    "annots": ["images"],
    "labelTxt": ["images"],
    "label_2": ["image_2"],
    "gtfine": ["leftImg8bit"],
}

_SPLIT_NAME = r"(train|val|test)(?:ing|id|idation|val)?\d*"
_SPLIT_PATTERN = re.compile(
    rf"(?:^|[/_]){_SPLIT_NAME}(?:_data)?[/.]"
    rf"|(?:^|[/_-]){_SPLIT_NAME}[_-](?:label|annotation)[\w-]*\.\w+/$",  # train_labels.csv
    re.IGNORECASE,
)


class DatasetPath:
    """A file or directory that the user passed as a dataset.

    Args:
        path: the file or directory.
        max_depth: how many levels of subdirectories are listed.
    """

    def __init__(self, path: str | Path, max_depth: int = 1000) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.max_depth = max_depth

    @cached_property
    def files(self) -> list[str]:
        """The file itself, or the sorted files below the directory, except hidden ones."""
        if self.path.is_file():
            return [str(self.path)]
        files = []
        visited = set()
        root_depth = str(self.path).count(os.sep)
        for directory, subdirectories, names in os.walk(self.path, followlinks=True):
            visited.add(os.path.realpath(directory))
            if directory.count(os.sep) - root_depth >= self.max_depth:
                subdirectories.clear()
            subdirectories[:] = [
                name
                for name in sorted(subdirectories)
                if not name.startswith(".")
                and name not in _SYSTEM_DIRECTORIES
                and os.path.realpath(os.path.join(directory, name)) not in visited
            ]
            prefix = os.path.join(directory, "")
            files += [prefix + name for name in names if not name.startswith(".")]
        return sorted(files)

    def find_files(self, *suffixes: str) -> list[str]:
        """Return the files whose lower-case path ends in one of `suffixes`."""
        return [path for path in self.files if path.lower().endswith(suffixes)]

    @cached_property
    def images(self) -> list[str]:
        """The image files, except segmentation masks."""
        return [path for path in self.find_files(*IMAGE_SUFFIXES) if not is_mask_image(path)]

    @cached_property
    def with_counterpart(self) -> "DatasetPath":
        """This directory together with its image or label directory, if that exists.

        A user can therefore pass either `labels/val` or `images/val`.
        """
        if not self.path.is_dir():
            return self
        parts = self.path.parts
        for index in reversed(range(1, len(parts))[-3:]):
            for name in _get_counterpart_names(parts[index]):
                counterpart = Path(*parts[:index], name, *parts[index + 1 :])
                if counterpart.is_dir():
                    combined = DatasetPath(self.path)
                    combined.files = self.files + DatasetPath(counterpart).files
                    return combined
        return self

    @cached_property
    def json_documents(self) -> dict[str, Any]:
        """The parsed content of each JSON file, without embedded images, to save memory."""
        documents = {}
        for path in self.find_files(".json"):
            with prefix_errors(self.get_message_prefix(path)):
                document = read_json(path)
            if isinstance(document, dict):
                document.pop("imageData", None)
            documents[path] = document
        return documents

    def get_split(self, path: str) -> str | None:
        """Return the split that `path`, a file or directory below this one, is named after."""
        relative_parts = path.split(os.sep)[len(self.path.parts) :]
        return parse_split_name("/".join(relative_parts))

    def get_message_prefix(self, path: str) -> str:
        """Return the prefix that identifies the file `path` in a message about this dataset."""
        if path == str(self.path):
            return ""
        return f"{os.path.relpath(path, self.path)}: "


def parse_split_name(name: str) -> str | None:
    """Return "train", "val" or "test" for a `name` such as `Validation` or `train2017`."""
    match = _SPLIT_PATTERN.search(f"{name}/")
    return (match[1] or match[2]).lower() if match else None


def is_mask_image(path: str) -> bool:
    """Return whether `path` is a segmentation mask of Pascal VOC or Cityscapes."""
    if "/SegmentationClass/" in path or "/SegmentationObject/" in path:
        return True
    return path.endswith(_MASK_SUFFIXES) and "_gt" in path


def _get_counterpart_names(directory_name: str) -> list[str]:
    for spelling in (directory_name, directory_name.lower()):
        if spelling in _IMAGE_DIRECTORY_NAMES:
            return _IMAGE_DIRECTORY_NAMES[spelling]
    label_names = [
        label_name
        for label_name, image_names in _IMAGE_DIRECTORY_NAMES.items()
        if directory_name in image_names
    ]
    return label_names + [name.title() for name in label_names]
