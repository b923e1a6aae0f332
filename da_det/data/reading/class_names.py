"""Normalisation of class names, so that names that look the same compare equal."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

# NUL, soft hyphen, zero-width space, word joiner and byte-order mark.
_INVISIBLE_CHARACTERS = dict.fromkeys([0x0000, 0x00AD, 0x200B, 0x2060, 0xFEFF])


def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC, without invisible characters and with single spaces.

    Args:
        name: a class name from a label file, a config or a checkpoint. It may be empty.
    """
    composed_name = unicodedata.normalize("NFC", name.translate(_INVISIBLE_CHARACTERS))
    return " ".join(composed_name.split())


def parse_class_name(value: Any) -> str:
    """Return the `value` from a label file as a string, or raise `ValueError` if it is blank."""
    name = "" if value is None else str(value).strip()
    if not normalize_class_name(name):
        raise ValueError("a class has no name.")
    return name


def find_case_variants(class_names: Iterable[str]) -> list[list[str]]:
    """Return the groups of `class_names` that differ only in case."""
    groups = defaultdict(list)
    for name in dict.fromkeys(class_names):
        groups[name.casefold()].append(name)
    return [group for group in groups.values() if len(group) > 1]
