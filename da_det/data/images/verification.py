"""Fast checks of image files, and of the sizes that their labels state."""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from PIL import UnidentifiedImageError

from da_det.data.images.decoding import decode_image, get_orientation, open_image_header
from da_det.data.images.image_errors import (
    ImageError,
    UnsupportedLayoutError,
    convert_decoder_errors,
    to_validation_issue,
)
from da_det.data.images.limits import describe_thin_image, is_too_thin
from da_det.data.images.pixels import get_pixels_size
from da_det.data.images.tiff import is_tiff, open_tiff_frames
from da_det.data.reading.file_index import FOREIGN_SUFFIXES, IMAGE_SUFFIXES
from da_det.data.reading.records import Record, ValidationIssue

_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_MAX_END_MARKER_LENGTH = 8
_MIN_TRANSPOSED_ORIENTATION = 5


class ImageHeader(NamedTuple):
    """The geometry of an image file."""

    size: tuple[int, int]  # The width and height of the upright image.
    orientation: int  # The EXIF orientation, or 1.


def inspect_image(path: str) -> ImageHeader:
    """Return the header of the image at `path`, cached until the file changes.

    A JPEG or PNG with the right end marker is assumed to be complete. Other files are decoded.

    Raises:
        ImageError: if the file is unreadable.
    """
    with convert_decoder_errors(path):
        status = os.stat(path)
        return _inspect_file(path, status.st_size, (status.st_mtime_ns, status.st_ctime_ns))


def get_record_size(record: Record) -> tuple[int, int]:
    """Return the width and height of the upright image of `record`, or of its "crop"."""
    if "crop" not in record:
        return inspect_image(record["file_name"]).size
    left, top, right, bottom = record["crop"]
    return right - left, bottom - top


def verify_images(records: Iterable[Record]) -> list[ValidationIssue]:
    """Return the issues of the images of `records`, and set each readable one's true size.

    URLs and files that are not images, such as arrays, are left to the mapper that reads them.
    """
    issues = map(_verify_image, records)
    return [issue for issue in issues if issue is not None]


def find_unreadable_images(records: Iterable[Record]) -> list[ValidationIssue]:
    """Return an error for each file of `records` that is unreadable or too thin to use."""
    errors = []
    for path in dict.fromkeys(record.get("file_name") for record in records):
        record: Record = {"file_name": path}
        issue = _verify_image(record)
        is_thin = "width" in record and is_too_thin(record["width"], record["height"])
        if issue is not None and (issue.fatal or is_thin):
            errors.append(issue._replace(fatal=True))
    return errors


@lru_cache(maxsize=1 << 21)
def _inspect_file(path: str, file_size: int, _timestamps: tuple[int, int]) -> ImageHeader:
    with open(path, "rb") as stream:
        if is_tiff(stream):
            with open_tiff_frames(stream) as frames:
                return ImageHeader(get_pixels_size(frames[0].decode()), frames[0].orientation)
        image = open_image_header(stream)
        orientation = get_orientation(image)
        end_marker = _END_MARKERS.get(image.format or "")
        stream.seek(max(file_size - _MAX_END_MARKER_LENGTH, 0))
        if end_marker is None or not stream.read().endswith(end_marker):
            return ImageHeader(get_pixels_size(decode_image(stream)), orientation)
    if orientation >= _MIN_TRANSPOSED_ORIENTATION:
        return ImageHeader((image.height, image.width), orientation)
    return ImageHeader(image.size, orientation)


def _verify_image(record: Record) -> ValidationIssue | None:
    path = str(record.get("file_name", ""))
    if "://" in path or not path.lower().endswith((*IMAGE_SUFFIXES, *FOREIGN_SUFFIXES)):
        return None
    try:
        header = inspect_image(path)
    except ImageError as error:
        return to_validation_issue(path, error, fatal=not _needs_custom_mapper(path, error))
    width, height = header.size
    stated_size = (record.get("width") or width, record.get("height") or height)
    record["width"] = width
    record["height"] = height
    if stated_size != header.size:
        return ValidationIssue(path, _describe_size_mismatch(header, stated_size))
    if is_too_thin(width, height):
        cause = f"{describe_thin_image(width, height)}. It is skipped."
        return ValidationIssue(path, cause, fatal=False)
    if header.orientation != 1:
        cause = (
            f"it has EXIF orientation {header.orientation}. Boxes must describe the upright image."
        )
        return ValidationIssue(path, cause, fatal=False)
    return None


def _needs_custom_mapper(path: str, error: ImageError) -> bool:
    """Return whether the file may be intact, such as a multispectral TIFF or a raw photograph."""
    if isinstance(error.__cause__, UnsupportedLayoutError):
        return True
    is_unidentified = isinstance(error.__cause__, UnidentifiedImageError)
    return is_unidentified and path.lower().endswith(FOREIGN_SUFFIXES)


def _describe_size_mismatch(header: ImageHeader, stated_size: tuple[int, int]) -> str:
    width, height = header.size
    cause = f"it is {width} x {height}, but its labels say {stated_size[0]} x {stated_size[1]}."
    if header.orientation >= _MIN_TRANSPOSED_ORIENTATION and stated_size == (height, width):
        return (
            f"{cause} That is its size before EXIF orientation {header.orientation} is applied. "
            "If the boxes describe the upright image, swap the stated width and height. If they "
            "describe the stored pixels, remove the orientation tag."
        )
    return f"{cause} Relabel it."
