"""The errors of image and video decoders, converted to one type that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import UnidentifiedImageError

from da_det.data.reading.records import ValidationIssue
from da_det.errors import SetupError


class ImageError(SetupError, OSError):
    """An image or a video cannot be used. The message names the file and the cause."""


class UnsupportedLayoutError(ValueError):
    """A file is intact, but only a custom mapper can interpret its channels."""


@contextmanager
def convert_decoder_errors(path: str | Path) -> Iterator[None]:
    """Re-raise any exception as an `ImageError` that names `path`."""
    try:
        yield
    except Exception as error:  # Decoders raise many unrelated types.
        cause = "it is in no known format" if isinstance(error, UnidentifiedImageError) else error
        raise ImageError(f"Cannot use the image {path}: {cause}") from error


def to_validation_issue(path: str, error: Exception, fatal: bool = True) -> ValidationIssue:
    """Convert an `ImageError` about `path` to a `ValidationIssue`.

    Args:
        path: the file that `error` names.
        error: the exception. One that does not name `path` stands for an empty file.
        fatal: whether the issue is an error. Otherwise it is a warning.
    """
    cause = str(error).partition(f"{path}: ")[2] or "it is empty"
    return ValidationIssue(path, f"{cause}.", fatal)
