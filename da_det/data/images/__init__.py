"""Decoding of images and videos into upright 8-bit pixels.

A high-bit-depth image has more than 8 bits per channel. Its intensity range, the "window" of its
record, is the pair of values that are mapped to 0 and 255.
"""

from da_det.data.images.decoding import read_high_bit_depth_values
from da_det.data.images.image_errors import ImageError, to_validation_issue
from da_det.data.images.limits import is_too_thin
from da_det.data.images.loading import open_record, read_image, read_record
from da_det.data.images.tiff import count_pages
from da_det.data.images.verification import (
    find_unreadable_images,
    get_record_size,
    inspect_image,
    verify_images,
)

__all__ = [
    "ImageError",
    "count_pages",
    "find_unreadable_images",
    "get_record_size",
    "inspect_image",
    "is_too_thin",
    "open_record",
    "read_high_bit_depth_values",
    "read_image",
    "read_record",
    "to_validation_issue",
    "verify_images",
]
