"""The syntax of `--classes`: names separated by commas, where `\\,` is a comma inside a name."""

import re
from collections.abc import Sequence
from pathlib import Path

_FILE_SUFFIXES = (".txt", ".names")


def format_class_names(class_names: Sequence[str]) -> str:
    """Return the value of `--classes` that `parse_class_names` reads back as `class_names`."""
    text = ",".join(name.replace("\\", "\\\\").replace(",", "\\,") for name in class_names)
    if text and (len(class_names) == 1 or text.endswith(_FILE_SUFFIXES)):
        text += ","  # Without the comma, the text could be read as a file name.
    return text


def parse_class_names(text: str) -> list[str]:
    """Return the class names in `text`, or in the file that it names, which has one per line.

    Raises:
        OSError: if `text` ends in .txt or .names, and that file cannot be read.
    """
    try:
        names = Path(text).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except (OSError, RuntimeError):  # `expanduser` raises RuntimeError for an unknown ~user.
        if text.endswith(_FILE_SUFFIXES):
            raise
        fields = re.findall(r"(?:\\[\\,]|[^,])+", text)
        names = [re.sub(r"\\([\\,])", r"\1", field) for field in fields]
    return [name.strip() for name in names if name.strip()]
