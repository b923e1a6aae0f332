"""An exclusive lock on an output directory, with a manifest of the files written under it."""

import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from da_det.errors import SetupError

STATE_DIRECTORY_NAME = ".da_det_unfinished"

# The size and the modification time in nanoseconds.
FileSignature = tuple[int, int]


@dataclass(frozen=True)
class DirectoryLock:
    """A held lock. Its state directory exists while a job runs, and after a job was killed."""

    directory: Path
    state_directory: Path
    process_id: int
    thread_id: int

    @property
    def temporary_directory(self) -> Path:
        return self.state_directory / "tmp"

    @property
    def manifest_path(self) -> Path:
        return self.state_directory / "manifest.jsonl"

    def record_file(self, path: Path, status: os.stat_result) -> None:
        """Append `path` to the manifest, with the size and modification time in `status`."""
        relative_path = (path.parent.resolve() / path.name).relative_to(self.directory)
        entry = [str(relative_path), status.st_size, status.st_mtime_ns]
        with self.manifest_path.open("a") as manifest:
            # The leading newline separates this entry from one that a kill has truncated.
            manifest.write("\n" + json.dumps(entry))

    def read_manifest(self) -> set[tuple[Path, FileSignature]]:
        """Return the path and signature of each file that an unfinished job has written."""
        if not self.manifest_path.exists():
            return set()
        entries = set()
        for line in self.manifest_path.read_bytes().splitlines():
            with suppress(ValueError):
                relative_path, size, modification_time = json.loads(line)
                entries.add((self.directory / relative_path, (size, modification_time)))
        return entries


_held_locks: dict[Path, DirectoryLock] = {}


def find_enclosing_lock(path: Path) -> DirectoryLock | None:
    """Return the innermost lock that this process holds on a directory that contains `path`."""
    parent = path.parent.resolve()
    locks = [
        lock
        for lock in list(_held_locks.values())
        if lock.process_id == os.getpid() and parent.is_relative_to(lock.directory)
    ]
    # Of two locks on one directory, prefer the one that this thread holds.
    return max(
        locks,
        key=lambda lock: (len(lock.directory.parts), lock.thread_id == threading.get_ident()),
        default=None,
    )


@contextmanager
def lock_directory(directory: str | Path, scope: str = "") -> Iterator[DirectoryLock]:
    """Create `directory`, and exclude other processes and threads from it. Calls may be nested.

    The temporary files of a killed job are removed. On exit, the lock leaves no file behind, and
    a directory that it created is removed if it is still empty.

    Args:
        directory: the directory to lock. A leading `~` is expanded.
        scope: a file name, to lock only that file of a directory that other jobs may share.

    Raises:
        SetupError: if another job holds the lock, or `directory` is not writable.
    """
    directory = Path(directory).expanduser().resolve()
    state_directory = directory / (STATE_DIRECTORY_NAME + (f".{scope}" if scope else ""))
    owner = os.getpid(), threading.get_ident()
    held_lock = _held_locks.get(state_directory)
    if held_lock and (held_lock.process_id, held_lock.thread_id) == owner:
        yield held_lock
        return

    lock = DirectoryLock(directory, state_directory, *owner)
    new_directories = [path for path in (directory, *directory.parents) if not os.path.exists(path)]
    file_lock = FileLock(state_directory / "lock", timeout=0)
    try:
        state_directory.mkdir(parents=True, exist_ok=True)
        file_lock.acquire()
    except Timeout as error:
        raise SetupError(
            f"Another run is using {directory / scope}. Stop it, or choose another output "
            "directory (--output or OUTPUT_DIR)."
        ) from error
    except OSError as error:
        raise SetupError(
            f"Cannot write to {directory}: {error.strerror}. Choose another output directory "
            "(--output or OUTPUT_DIR)."
        ) from error
    _held_locks[state_directory] = lock
    try:
        shutil.rmtree(lock.temporary_directory, ignore_errors=True)
        lock.temporary_directory.mkdir(exist_ok=True)
        yield lock
    finally:
        del _held_locks[state_directory]
        shutil.rmtree(state_directory, ignore_errors=True)
        file_lock.release()
        with suppress(OSError):
            for path in new_directories:
                path.rmdir()
