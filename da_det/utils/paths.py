"""The paths that users pass to commands."""

import os
from pathlib import Path
from typing import Any

PathLike = str | Path


def as_list(items: Any) -> list[Any]:
    """Return the iterable `items` as a list. A single name or path becomes a list of one."""
    return [items] if isinstance(items, str | os.PathLike) else list(items)
