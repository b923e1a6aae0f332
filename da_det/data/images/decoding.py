"""Decoding of still images at their stored bit depth."""

from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from da_det.data.images.image_errors import convert_decoder_errors
from da_det.data.images.limits import PIXEL_LIMIT_MESSAGE
from da_det.data.images.pixels import Pixels, apply_orientation, normalize_pixels, parse_orientation
from da_det.data.images.tiff import is_tiff, open_tiff_frames

# The formats that Pillow may try. EPS is excluded because its decoder runs an external program.
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "PPM", "GIF", "JPEG2000")
_EXIF_KEYS = {"exif", "xmp", "Raw profile type exif"}
_JPEG2000_CODESTREAM_MARKER = b"\xff\x4f\xff\x51"
_JPEG2000_DEPTH_OFFSET = 42  # From the marker to the first component's `Ssiz` field.


def decode_image(stream: IO[bytes]) -> Pixels:
    """Return the upright pixels of the image in `stream`, or of a TIFF's first frame."""
    if is_tiff(stream):
        with open_tiff_frames(stream) as frames:
            return frames[0].decode()
    image = open_image_header(stream)
    orientation = get_orientation(image)
    values = _decode_high_bit_depth(image, stream)
    if values is not None:
        return apply_orientation(values, orientation)
    image.load()
    image.info.pop("transparency", None)
    if orientation != 1:
        with suppress(Exception):  # It transposes first, then fails to rewrite damaged EXIF data.
            ImageOps.exif_transpose(image, in_place=True)
    return image


def read_high_bit_depth_values(path: str) -> np.ndarray | None:
    """Return the upright (H, W) or (H, W, 3) values of the image at `path`.

    Return None for an 8-bit image, without decoding it.
    """
    with convert_decoder_errors(path), open(path, "rb") as stream:
        if is_tiff(stream):
            with open_tiff_frames(stream) as frames:
                return np.asanyarray(frames[0].decode()) if frames[0].is_high_bit_depth else None
        image = open_image_header(stream)
        orientation = get_orientation(image)
        values = _decode_high_bit_depth(image, stream)
        return None if values is None else apply_orientation(values, orientation)


def open_image_header(stream: IO[bytes]) -> Image.Image:
    """Open `stream`, which is not a TIFF, with Pillow. The pixels are decoded on first use."""
    try:
        return Image.open(stream, formats=_PILLOW_FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(PIXEL_LIMIT_MESSAGE) from error


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation in the header of `image`, or 1 if it is missing or damaged."""
    if image.info.keys() & _EXIF_KEYS:
        with suppress(Exception):
            # The base class's method, because the override for PNG decodes the whole image.
            exif = Image.Image.getexif(image)
            return parse_orientation(exif.get(ExifTags.Base.Orientation))
    return 1


def _decode_high_bit_depth(image: Any, stream: IO[bytes]) -> np.ndarray | None:
    """Return the values of `image`, which was opened from `stream`, or None if it has 8 bits."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    # Pillow reduces images with several channels to 8 bits, so other decoders read those.
    decoder_arguments = image.tile[0].args if image.tile else None
    values = None
    if image.format == "PNG" and ";16" in str(decoder_arguments):
        values = _decode_png(_read_content(stream))
    elif image.format == "PPM" and image.mode == "RGB" and isinstance(decoder_arguments, tuple):
        max_value = decoder_arguments[-1]
        if max_value > 255:
            values = _decode_ppm(_read_content(stream))
    elif image.format == "JPEG2000":
        values = _decode_high_bit_depth_jpeg2000(_read_content(stream))
    return None if values is None else np.asarray(normalize_pixels(values))


def _read_content(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    return stream.read()


def _decode_png(content: bytes) -> np.ndarray:
    import imagecodecs

    return imagecodecs.png_decode(content)


def _decode_ppm(content: bytes) -> np.ndarray:
    import av  # Slow to import, and rarely needed.

    decoder: Any = av.CodecContext.create("ppm", "r")
    frames = decoder.decode(av.Packet(content)) or decoder.decode(None)
    return frames[0].to_ndarray(format="rgb48le")


def _decode_high_bit_depth_jpeg2000(content: bytes) -> np.ndarray | None:
    import imagecodecs

    depth_field = content[content.index(_JPEG2000_CODESTREAM_MARKER) + _JPEG2000_DEPTH_OFFSET]
    bit_depth = (depth_field & 0x7F) + 1
    if bit_depth <= 8:
        return None
    # Scale to 16 bits, as Pillow does for grayscale JPEG 2000.
    return imagecodecs.jpeg2k_decode(content) << max(16 - bit_depth, 0)
