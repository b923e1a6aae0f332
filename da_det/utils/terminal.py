"""Printing text that may come from users' files."""

import sys
from collections.abc import Sequence


def escape_unprintable(value: object) -> str:
    """Return `value` as text, with escapes for control characters and unencodable characters."""
    characters = [
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in str(value)
    ]
    encoding = sys.stdout.encoding or "utf-8"
    return "".join(characters).encode(encoding, "backslashreplace").decode(encoding)


def print_status(text: str) -> None:
    """Print `text` on standard error, which leaves standard output to a command's result."""
    print(escape_unprintable(text), file=sys.stderr, flush=True)


def describe_preprocessing(window: Sequence[float] | None, tile: int | None) -> dict[str, str]:
    """Describe what is done to images before inference, with one sentence per topic.

    Args:
        window: the intensity range of high-bit-depth images, if there is one.
        tile: the tile size in pixels, if images are tiled.
    """
    descriptions = {}
    if window:
        low, high = window
        descriptions["Pixels"] = f"high-bit-depth values from {low:g} to {high:g} become 0 to 255"
    if tile:
        descriptions["Tiles"] = f"large images are cut into overlapping tiles of {tile} pixels"
    return descriptions
