"""A private cache of the files that are extracted from archives and label files."""

import hashlib
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from da_det.utils.files import get_cache_directory

_MAX_IDLE_SECONDS = 14 * 24 * 3600


def extract_cached(content_key: bytes, extract: Callable[[Path], object]) -> Path:
    """Return a directory of extracted files that only the current user can read.

    Args:
        content_key: identifies the content. Equal keys share one directory.
        extract: writes the files into the empty directory that it is given, on a cache miss.
    """
    cache_root = get_cache_directory() / "extracted"
    cache_root.mkdir(mode=0o700, parents=True, exist_ok=True)
    _evict_idle_entries(cache_root)
    entry = cache_root / hashlib.sha256(content_key).hexdigest()[:32]
    # Readers also search a label file's parent directory, which must not contain other entries.
    contents = entry / "contents"
    if not contents.is_dir():
        entry.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=entry) as temporary_directory:
            staged_contents = Path(temporary_directory, "contents")
            staged_contents.mkdir()
            extract(staged_contents)
            try:
                staged_contents.rename(contents)
            except OSError:
                if not contents.is_dir():  # Otherwise, a concurrent process finished first.
                    raise
    entry.touch()
    return contents


@cache
def _evict_idle_entries(cache_root: Path) -> None:
    """Delete the entries that have not been used for two weeks. This runs once per process."""
    for entry in cache_root.iterdir():
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > _MAX_IDLE_SECONDS:
                shutil.rmtree(entry)
