"""Atomic file writes, versioned JSON files and the cache directory."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from platformdirs import user_cache_path

from da_det.errors import SetupError
from da_det.utils.directory_lock import find_enclosing_lock


@contextmanager
def attach_path_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the file name of an `OSError` that has none, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block exits without an exception.

    Inside a locked directory, the temporary file is created in the lock's state directory, where
    the next job finds it after a kill, and the completed file is recorded as the job's own.

    Args:
        path: the destination. Missing parent directories are created.
        durable: call `fsync` before the rename, which is slow for many small files.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = find_enclosing_lock(path)
    if lock:
        temporary_path = lock.temporary_directory / uuid.uuid4().hex
    else:
        temporary_path = path.with_name(f".da_det.{uuid.uuid4().hex}.tmp")
    try:
        with attach_path_to_errors(path):
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            if lock:
                lock.record_file(path, temporary_path.stat())
            temporary_path.replace(path)
    except OSError as error:
        if error.filename == str(temporary_path):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose files are written atomically into `directory` on exit.

    It is for libraries that open their output files themselves.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = find_enclosing_lock(directory / "file")
    parent = lock.temporary_directory if lock else directory
    with tempfile.TemporaryDirectory(prefix=".da_det.", dir=parent) as name:
        staging_directory = Path(name)
        yield staging_directory
        for path in sorted(filter(Path.is_file, staging_directory.rglob("*"))):
            destination = directory / path.relative_to(staging_directory)
            with path.open("rb") as source, atomic_write(destination) as file:
                shutil.copyfileobj(source, file)


def write_file(path: Path, content: str | bytes) -> None:
    """Write `content` to `path` atomically. Text is encoded as UTF-8."""
    if isinstance(content, str):
        content = content.encode(errors="replace")
    with atomic_write(path) as file:
        file.write(content)


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` as JSON, atomically. NaN and infinity are written as null."""
    finite_content = json.loads(json.dumps(content), parse_constant=lambda _: None)
    write_file(path, json.dumps(finite_content, indent=2) + "\n")


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    """Read a JSON object that has a "format_version" key. Return {} if the file does not exist.

    Args:
        path: the JSON file.
        version: the highest format version that the caller supports.
    """
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format_version"] > version
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise SetupError(
            f"{path} is damaged, or was not written by da_det. Move it elsewhere. ({error})"
        ) from error
    if is_newer:
        raise SetupError(f"{path} has a newer format version than {version}. Upgrade da_det.")
    return content


def get_cache_directory() -> Path:
    """Return the user's cache directory for da_det, such as ~/.cache/da_det."""
    return user_cache_path("da_det")
