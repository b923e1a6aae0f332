"""The 8-bit pixels of a record, after its intensity range and its crop are applied."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from da_det.data.images.decoding import decode_image
from da_det.data.images.image_errors import convert_decoder_errors
from da_det.data.images.intensity_mapping import IntensityRange, convert_to_8_bit
from da_det.data.images.limits import describe_thin_image, is_too_thin
from da_det.data.images.pixels import normalize_pixels
from da_det.data.reading.records import Record


def read_image(
    file: str | Path, format: str | None = None, window: IntensityRange | None = None
) -> np.ndarray:
    """Read an image as Detectron2's `read_image` does, and convert a high bit depth to 8 bits.

    Args:
        file: the path of the image.
        format: a Pillow mode, "BGR" or "YUV-BT.601", as in Detectron2.
        window: the high-bit-depth values that become 0 and 255, such as a record's "window". By
            default, 0 and 65535 for integers, and 0.0 and 1.0 for floats.

    Returns:
        The upright image, as an (H, W, C) array.

    Raises:
        ImageError: if the file cannot be decoded, or exceeds a limit on image size.
    """
    return read_record({"file_name": file, "window": window}, format)


def read_record(record: Record, format: str | None) -> np.ndarray:
    """Return the image of a record as an (H, W, C) array.

    Args:
        record: has a "file_name", and optionally a "window", a "crop" (left, top, right, bottom)
            and a "decoded_image": a PIL image or a grayscale or RGB array that replaces the file.
        format: as in `read_image`.
    """
    if format in ("RGB", "BGR") and _is_usable_without_conversion(record):
        return record["decoded_image"] if format == "RGB" else record["decoded_image"][..., ::-1]

    # Imported here so that `da-det check` starts without PyTorch.
    from detectron2.data.detection_utils import convert_PIL_to_numpy
    from detectron2.utils.file_io import PathManager

    with convert_decoder_errors(record["file_name"]):
        return convert_PIL_to_numpy(_load_image(record, PathManager.open), format)


def open_record(record: Record) -> Image.Image:
    """Return the pixels of `read_record(record, "RGB")` as a PIL image, without Detectron2."""
    with convert_decoder_errors(record["file_name"]):
        image = _load_image(record, open)
        return image if image.mode == "RGB" else image.convert("RGB")


def _is_usable_without_conversion(record: Record) -> bool:
    """Return whether the "decoded_image" of `record` is an 8-bit RGB array that needs no copy."""
    decoded_image = record.get("decoded_image")
    if not isinstance(decoded_image, np.ndarray) or "crop" in record:
        return False
    is_8_bit_rgb = decoded_image.dtype == np.uint8 and decoded_image.shape[2:] == (3,)
    return is_8_bit_rgb and not is_too_thin(decoded_image.shape[1], decoded_image.shape[0])


def _load_image(record: Record, open_file: Callable[[str, str], Any]) -> Image.Image:
    if record.get("decoded_image") is not None:
        pixels = normalize_pixels(record["decoded_image"])
    else:
        with open_file(str(record["file_name"]), "rb") as stream:
            pixels = decode_image(stream)
    if isinstance(pixels, np.ndarray):
        pixels = convert_to_8_bit(pixels, record.get("window"))
    if is_too_thin(*pixels.size):
        raise ValueError(describe_thin_image(*pixels.size))
    return pixels.crop(record["crop"]) if "crop" in record else pixels
