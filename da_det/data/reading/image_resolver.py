"""Resolution of the image paths that are written in a label file."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from da_det.data.reading.file_index import IMAGE_SUFFIXES, DatasetPath
from da_det.data.reading.records import Dataset, Record

# Label Studio prefixes a file name with one hash on upload, and with another on export.
_EXPORT_HASH = re.compile(r"^[0-9a-f]{8}__")
_ALL_HASHES = re.compile(r"^(?:[0-9a-f]{8}__)?(?:[0-9a-f]{8}-)?")

_MAX_SEARCH_DEPTH = 3
_MAX_PATH_DIRECTORIES = 20


def get_stem(path: str) -> str:
    """Return the base name of `path` without its last suffix, in Unicode NFC."""
    return unicodedata.normalize("NFC", path.rpartition(os.sep)[2].rpartition(".")[0])


def get_directory(path: str) -> str:
    """Return the directory of `path`. This is several times faster than `os.path.dirname`."""
    return path.rpartition(os.sep)[0]


def has_hash_prefix(name: str) -> bool:
    """Return whether the base name of the path `name` starts with a hash from Label Studio."""
    base_names = os.path.basename(name), _split_path(name)[-1]
    return any(_ALL_HASHES.sub("", base_name) != base_name for base_name in base_names)


def list_image_directories(label_file: str) -> list[Path]:
    """Return the directories in which tools put the images of `label_file`, most likely first."""
    path = Path(label_file)
    directory = path.parent
    parent = directory.parent
    splits = [path.stem.rpartition("_")[2], path.stem.partition("_")[2] or path.stem]
    return [
        path.with_suffix(""),
        directory,
        *(directory / "images" / split for split in splits),
        directory / "images",
        *(directory / split for split in splits),
        directory / "data",
        directory / "labels",  # `suggest` writes its images here, or to the next directory.
        parent / "labels",
        *(parent / split for split in splits),
        *(parent / "images" / split for split in splits),
        parent / "images",
        parent,
    ]


def add_listed_images(
    dataset: Dataset, names: list[str], label_file: str, required: bool
) -> list[Record]:
    """Call `ImagePathResolver.add_images` on the `list_image_directories` of `label_file`."""
    resolver = ImagePathResolver(list_image_directories(label_file))
    return resolver.add_images(dataset, names, label_file, required)


class ImagePathResolver:
    """Finds the files that a label file lists, whose paths may be those of another machine.

    Args:
        directories: searched in order. After the first match, only that directory is searched.
    """

    def __init__(self, directories: Iterable[Path]) -> None:
        self.directories = [str(path) for path in dict.fromkeys(directories) if os.path.isdir(path)]
        self._name_by_image: dict[str, str] = {}
        self._has_path_match = False
        self._name_index: ImageNameIndex | None = None

    def resolve_path(self, name: str, exists: Callable[[str], bool] = os.path.isfile) -> str | None:
        """Return the first path for which `exists` is true, dropping leading parts of `name`."""
        for suffix in _iter_path_suffixes(name):
            for directory in self.directories:
                path = os.path.join(directory, suffix)
                if exists(path):
                    if not os.path.isabs(suffix):
                        self.directories = [directory]
                    return os.path.normpath(path) if "./" in path else path
        return None

    def add_images(
        self, dataset: Dataset, names: list[str], label_file: str, required: bool
    ) -> list[Record]:
        """Add images to a dataset, and return one record per name.

        Args:
            dataset: receives the records and the issues.
            names: the image paths as they are written in the label file.
            label_file: the file that lists them.
            required: whether a missing image is an error. If false, it is skipped with a warning.
        """
        candidates = {}
        for name in dict.fromkeys(names):
            if path := self.resolve_path(name):
                candidates[name] = [path]
                self._has_path_match = True
        # Search by base name only if no path matched, or if the file may have been renamed.
        # Otherwise, a file with the same base name in another directory is a different image.
        unresolved_names = [
            name
            for name in names
            if name not in candidates and (not self._has_path_match or _may_be_renamed(name))
        ]
        if unresolved_names:
            candidates |= self._search_by_name(dataset, unresolved_names, label_file)
        return [
            self._add_record(dataset, name, candidates.get(name, []), label_file, required)
            for name in names
        ]

    def _search_by_name(
        self, dataset: Dataset, names: list[str], label_file: str
    ) -> dict[str, list[str]]:
        """Return the images that each of `names` could mean, judging by its base name."""
        if self._name_index is None:
            if self._has_path_match and len(self.directories) == 1:
                images = DatasetPath(self.directories[0], _MAX_SEARCH_DEPTH).images
            else:
                images = _list_export_images(Path(label_file))
            self._name_index = ImageNameIndex(images)
        candidates = {name: self._name_index.find_images(name) for name in names}
        moved_images = [
            images[0]
            for name, images in candidates.items()
            if len(images) == 1 and not _may_be_renamed(name)
        ]
        if moved_images and not self._name_by_image:
            message = f"its images were found by name alone, such as {moved_images[0]}."
            dataset.add_issue(label_file, message, fatal=False)
        return candidates

    def _add_record(
        self, dataset: Dataset, name: str, candidates: list[str], label_file: str, required: bool
    ) -> Record:
        # Two names, such as a/1.jpg and b/1.jpg, must not resolve to the same file.
        if len(candidates) == 1 and self._name_by_image.setdefault(candidates[0], name) == name:
            record = {"file_name": candidates[0]}
            dataset.records.append(record)
            return record
        if len(candidates) > 1:
            message = (
                f"the image {name} could be {candidates[0]} or {candidates[1]}. Add its directory."
            )
        else:
            message = f"the image {name} was not found in {' or '.join(self.directories)}."
        record = {"file_name": os.path.join(os.path.dirname(label_file), name)}
        dataset.add_issue(record["file_name"], message, fatal=required)
        if required:
            dataset.records.append(record)
        return record


class ImageNameIndex:
    """Finds `images` by the end of their paths, ignoring the suffix and Label Studio's hashes."""

    def __init__(self, images: list[str]) -> None:
        self._images_by_key = defaultdict(list)
        for image in images:
            *directories, base_name = image.split(os.sep)
            base_name = _EXPORT_HASH.sub("", base_name)
            for spelling in (base_name, base_name.rpartition(".")[0]):
                for key in _build_index_keys(directories, spelling):
                    self._images_by_key[key].append(image)

    def find_images(self, name: str) -> list[str]:
        """Return the images that have the base name of `name`, and most of its directories."""
        *directories, base_name = _split_path(name)
        for spelling in (_EXPORT_HASH.sub("", base_name), _ALL_HASHES.sub("", base_name)):
            for key in _build_index_keys(directories, spelling):
                if key in self._images_by_key:
                    return self._images_by_key[key]
        return []


def _may_be_renamed(name: str) -> bool:
    """Return whether the image's file may have another base name than `name` has."""
    return has_hash_prefix(name) or not name.lower().endswith(IMAGE_SUFFIXES)


def _list_export_images(label_file: Path) -> list[str]:
    """Return the images near `label_file`, except those of another split or another label file."""
    root = label_file.parent
    if root.name.lower() in ("annotations", "labels"):
        root = root.parent
    export = DatasetPath(root, _MAX_SEARCH_DEPTH)
    other_files = set(export.find_files(label_file.suffix.lower())) - {str(label_file)}
    other_directories = {str(Path(path).with_suffix("")) for path in other_files}
    split = export.get_split(str(label_file))

    @cache
    def is_searchable(directory: str) -> bool:
        if directory in other_directories:
            return False
        return split is None or export.get_split(directory) in (None, split)

    return [image for image in export.images if is_searchable(get_directory(image))]


def _split_path(name: str) -> list[str]:
    return re.split(r"[/\\]", unquote(name))


def _build_index_keys(directories: list[str], base_name: str) -> list[tuple[str, ...]]:
    """Return the base name, as Label Studio sanitises it, after its last 3, 2, 1 and 0 parents."""
    base_name = unicodedata.normalize("NFC", base_name).replace(" ", "_")
    base_name = re.sub(r"[^\w.-]", "", base_name)
    parents = directories[-3:]
    return [(*parents[start:], base_name) for start in range(len(parents) + 1)]


def _iter_path_suffixes(name: str) -> Iterator[str]:
    """Yield the path `name`, then ever shorter suffixes of it, in each usual encoding."""
    name = name.replace("\\", "/").rstrip("/")
    yield name
    decoded_name = unquote(name)
    spellings = [name] + [unicodedata.normalize(form, decoded_name) for form in ("NFC", "NFD")]
    directory_count = min(name.count("/"), _MAX_PATH_DIRECTORIES)
    for part_count in range(directory_count + 1, 0, -1):
        for spelling in dict.fromkeys(spellings):
            yield "/".join(spelling.split("/")[-part_count:])
