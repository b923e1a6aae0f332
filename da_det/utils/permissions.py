"""The files that can execute code, and that the user has named on this machine."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from da_det.utils.files import get_cache_directory, write_file

_permitted_paths: set[str] = set()  # for this process, since the cache may be read-only


def permit_file(path: str) -> None:
    """Record that the user has named `path`, so that configs may refer to it from now on."""
    real_path = os.path.realpath(path)
    if os.path.isfile(real_path):
        _permitted_paths.add(real_path)
        with suppress(OSError):
            write_file(_get_record_path(real_path), real_path)


def is_file_permitted(path: str) -> bool:
    """Return whether `permit_file` has been called for `path`, by any process of this user."""
    real_path = os.path.realpath(path)
    return real_path in _permitted_paths or _get_record_path(real_path).exists()


def _get_record_path(real_path: str) -> Path:
    digest = hashlib.sha256(os.fsencode(real_path)).hexdigest()
    return get_cache_directory() / "permitted" / digest
