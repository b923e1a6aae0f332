"""A ZIP archive of a dataset in any other format, as CVAT, Roboflow and Label Studio export it."""

import shutil
import zipfile
import zlib
from functools import partial
from pathlib import Path

from da_det.data.reading.extraction_cache import extract_cached
from da_det.data.reading.file_index import IMAGE_SUFFIXES, VIDEO_SUFFIXES, DatasetPath
from da_det.data.reading.format_registry import read_path, register_format
from da_det.data.reading.records import Dataset

_MAX_GIBIBYTES = 16
_MAX_FILE_COUNT = 1_000_000
_SUGGESTION = "Extract it, and pass the directory."


@register_format("ZIP archive", order=200)
def read_zip_archive(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """Extract the archive to the cache, and read the result. Nested archives are not opened."""
    if not dataset_path.path.is_file() or not dataset_path.find_files(".zip"):
        return None
    try:
        with zipfile.ZipFile(dataset_path.path) as archive:
            members = [(info.filename, info.file_size, info.CRC) for info in archive.infolist()]
            directory = extract_cached(repr(members).encode(), partial(_extract_archive, archive))
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"the archive is damaged ({error}). Export it again.") from error
    except RuntimeError as error:  # Encryption, or an unsupported compression method.
        raise ValueError(f"the archive cannot be opened ({error}). {_SUGGESTION}") from error

    if not DatasetPath(directory).find_files(*IMAGE_SUFFIXES, *VIDEO_SUFFIXES):
        raise ValueError(
            "the archive contains no images. Export it with its images, or extract it next to "
            "them and pass that directory."
        )
    dataset = read_path(str(directory), load_annotations)
    if dataset is not None:
        dataset.label_files.add(str(dataset_path.path))
    return dataset


def _extract_archive(archive: zipfile.ZipFile, directory: Path) -> None:
    members = archive.infolist()
    byte_count = sum(member.file_size for member in members)
    if byte_count > _MAX_GIBIBYTES << 30 or len(members) > _MAX_FILE_COUNT:
        raise ValueError(
            f"the archive exceeds the limit of {_MAX_GIBIBYTES} GiB or {_MAX_FILE_COUNT:,} files. "
            + _SUGGESTION
        )
    if byte_count > shutil.disk_usage(directory).free:
        raise ValueError(f"its content does not fit on the disk of {directory}. {_SUGGESTION}")
    # `extractall` confines every member to the directory, and creates no symbolic links.
    archive.extractall(directory)
