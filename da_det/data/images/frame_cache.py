"""A private cache of extracted frames, with least-recently-used eviction.

Each entry is a directory. A process lists the entries that it uses in a lease file, which it
keeps locked until it exits. Entries in a locked lease file are never evicted.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from da_det.utils.files import atomic_write, get_cache_directory

MAX_CACHE_BYTES = 10 * 2**30

_LEASE_SUFFIX = ".lease"
# Eviction reads the whole cache, so it runs after this fraction of the limit has been written.
_EVICTION_INTERVAL_FRACTION = 0.02


class FrameCache:
    """One process's access to a cache directory.

    Args:
        directory: the cache, which only its owner can read.
        max_bytes: the size above which entries that no process uses are evicted.
    """

    def __init__(self, directory: Path, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self.directory = directory
        self.max_bytes = max_bytes
        self._lease_descriptor: int | None = None
        self._bytes_until_eviction = 0.0

    def acquire_entry(self, key: str) -> Path:
        """Return the directory of the entry `key`, protected from eviction while this process runs.

        The directory is created if it does not exist.
        """
        entry = self.directory / key
        with self._lock():
            # The lease has no link if the user has deleted the cache.
            if self._lease_descriptor is None or not os.fstat(self._lease_descriptor).st_nlink:
                self._remove_expired_leases()
                self._lease_descriptor, _ = tempfile.mkstemp(_LEASE_SUFFIX, dir=self.directory)
                fcntl.flock(self._lease_descriptor, fcntl.LOCK_EX)
            os.write(self._lease_descriptor, f"{key}\n".encode())
            entry.mkdir(mode=0o700, exist_ok=True)
            entry.touch()  # Its modification time is that of its last use.
        return entry

    def commit_entry(self, entry: Path) -> None:
        """Account for the files written into `entry`, and evict other entries if necessary."""
        self._bytes_until_eviction -= _get_entry_size(entry)
        if self._bytes_until_eviction <= 0:
            self._bytes_until_eviction = _EVICTION_INTERVAL_FRACTION * self.max_bytes
            with self._lock():
                self._evict_entries()

    @contextmanager
    def _lock(self) -> Iterator[None]:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory.chmod(0o700)
        descriptor = os.open(self.directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _remove_expired_leases(self) -> None:
        for path in self.directory.glob(f"*{_LEASE_SUFFIX}"):
            with path.open("r+b") as lease, suppress(BlockingIOError):
                fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()

    def _evict_entries(self) -> None:
        self._remove_expired_leases()
        leased_keys = set()
        for path in self.directory.glob(f"*{_LEASE_SUFFIX}"):
            leased_keys.update(path.read_text().split())
        entries = sorted(filter(Path.is_dir, self.directory.iterdir()), key=os.path.getmtime)
        sizes = {entry: _get_entry_size(entry) for entry in entries}
        excess_bytes = sum(sizes.values()) - self.max_bytes
        for entry in entries:
            if excess_bytes > 0 and entry.name not in leased_keys:
                shutil.rmtree(entry, ignore_errors=True)
                excess_bytes -= sizes[entry]


def get_frame_cache() -> FrameCache:
    """Return this process's access to the user's frame cache."""
    return _get_cache_at(get_cache_directory() / "frames")


@contextmanager
def open_private_file(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for an atomic write, with access for its owner only."""
    with atomic_write(path, durable=False) as stream:
        os.fchmod(stream.fileno(), 0o600)
        yield stream


@cache
def _get_cache_at(directory: Path) -> FrameCache:
    return FrameCache(directory)


def _get_entry_size(entry: Path) -> int:
    size = 0
    for path in entry.iterdir():
        with suppress(FileNotFoundError):  # Another process has renamed its temporary file.
            size += path.stat().st_size
    return size
