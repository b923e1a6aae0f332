"""The representation of decoded pixels."""

import numpy as np
from PIL import Image

type Pixels = Image.Image | np.ndarray
"""An 8-bit PIL image, or an (H, W) or (H, W, 3) array of high-bit-depth values.

The array is a masked array if its file declares a value for missing data.
"""

# By EXIF orientation: whether to transpose, then the steps along the rows and the columns.
_ORIENTATION_TRANSFORMS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def normalize_pixels(pixels: Pixels) -> Pixels:
    """Convert any PIL image, or an (H, W) or (H, W, C) array with C <= 4, to `Pixels`.

    An alpha channel of high-bit-depth `pixels` is dropped.
    """
    if isinstance(pixels, Image.Image):
        return np.asarray(pixels) if pixels.mode.startswith(("I", "F")) else pixels
    if pixels.ndim == 3:
        pixels = pixels[..., 0] if pixels.shape[2] < 3 else pixels[..., :3]
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    return Image.fromarray(pixels) if pixels.dtype == np.uint8 else pixels


def get_pixels_size(pixels: Pixels) -> tuple[int, int]:
    """Return the width and height of `pixels`."""
    if isinstance(pixels, Image.Image):
        return pixels.size
    return pixels.shape[1], pixels.shape[0]


def to_float_array(values: np.ndarray) -> np.ndarray:
    """Return a float32 copy of `values`, with NaN for masked elements."""
    with np.errstate(over="ignore"):  # Markers of missing float64 data overflow to infinity.
        return np.ma.filled(values.astype(np.float32), np.nan)


def parse_orientation(tag_value: object) -> int:
    """Return the EXIF or TIFF orientation `tag_value` if it is valid, and otherwise 1."""
    if isinstance(tag_value, int) and tag_value in _ORIENTATION_TRANSFORMS:
        return int(tag_value)
    return 1


def apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return an upright view of (H, W, ...) `values`, given their EXIF `orientation`."""
    is_transposed, row_step, column_step = _ORIENTATION_TRANSFORMS[orientation]
    if is_transposed:
        values = values.swapaxes(0, 1)
    return values[::row_step, ::column_step]
