"""A persistent memo of values that are computed from the content of files."""

import os
import sqlite3
import stat
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import batched

from da_det.utils.files import get_cache_directory

_MAX_ROWS = 500_000
_MAX_THREADS = 8
_MAX_BATCH_SIZE = 64
# A file can change twice within one tick of its file system's clock, and keep its timestamps.
# Values of files that changed more recently than the coarsest tick (FAT's) are not stored.
_TIMESTAMP_RESOLUTION_NS = 2_000_000_000


def map_files_memoized(function: Callable[[str], str], paths: Iterable[str]) -> dict[str, str]:
    """Return `function(path)` for each path, reusing the values of unchanged files.

    A file is unchanged if its path, size, inode, mtime and ctime are. If the cache directory is
    not writable, every value is computed.

    Args:
        function: a thread-safe function of a file's content. Its name is part of the key, so
            rename it when its results change.
        paths: the files. Duplicates are evaluated once.
    """
    versions = {path: _get_file_version(path) for path in paths}
    keys = {
        path: os.fsencode(f"{function.__name__} {os.path.abspath(path)} {version}")
        for path, version in versions.items()
        if version is not None
    }
    values = _load_values(keys)
    missing_paths = [path for path in versions if path not in values]
    values |= _map_in_threads(function, missing_paths)
    _store_values({keys[path]: values[path] for path in missing_paths if path in keys})
    return values


def _map_in_threads(function: Callable[[str], str], paths: list[str]) -> dict[str, str]:
    """Return `function(path)` by path. Paths are batched: a task costs more than a small file."""

    def map_batch(batch: tuple[str, ...]) -> dict[str, str]:
        return {path: function(path) for path in batch}

    num_threads = min(_MAX_THREADS, os.process_cpu_count() or 1)
    batch_size = min(len(paths) // num_threads + 1, _MAX_BATCH_SIZE)
    values: dict[str, str] = {}
    with ThreadPoolExecutor(num_threads) as executor:
        for batch_values in executor.map(map_batch, batched(paths, batch_size, strict=False)):
            values |= batch_values
    return values


def _get_file_version(path: str) -> tuple[int, ...] | None:
    """Return the metadata that changes with a file's content, or None if it is unreliable."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    is_recent = time.time_ns() - status.st_ctime_ns < _TIMESTAMP_RESOLUTION_NS
    if is_recent or not stat.S_ISREG(status.st_mode):
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _open_database() -> sqlite3.Connection:
    path = get_cache_directory() / "file_memo.sqlite"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)
    connection = sqlite3.connect(path)
    connection.execute("CREATE TABLE IF NOT EXISTS memo (key BLOB PRIMARY KEY, value TEXT)")
    return connection


def _load_values(keys: dict[str, bytes]) -> dict[str, str]:
    values: dict[str, str] = {}
    if not keys:
        return values
    with suppress(OSError, sqlite3.Error), closing(_open_database()) as database:
        database.execute("BEGIN")  # One lock for all queries.
        for path, key in keys.items():
            row = database.execute("SELECT value FROM memo WHERE key = ?", (key,)).fetchone()
            if row is not None:
                values[path] = row[0]
    return values


def _store_values(values: dict[bytes, str]) -> None:
    if not values:
        return
    with suppress(OSError, sqlite3.Error), closing(_open_database()) as database, database:
        database.executemany("REPLACE INTO memo VALUES (?, ?)", values.items())
        database.execute(
            "DELETE FROM memo WHERE rowid <= (SELECT MAX(rowid) FROM memo) - ?", (_MAX_ROWS,)
        )
