"""The limits on the size of an image."""

MAX_PIXELS = 178_956_970
"""Pillow's default limit, applied to every format: about 13,400 x 13,400 pixels."""

PIXEL_LIMIT_MESSAGE = (
    f"its size exceeds the limit of {MAX_PIXELS:,} pixels. Split it into smaller images"
)

_MAX_ASPECT_RATIO = 100
_MIN_TILE_SIDE = 32  # An image with a shorter side of at least this can be split into tiles.


def check_pixel_count(width: int, height: int) -> None:
    """Raise `ValueError` if `width` x `height` exceeds `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise ValueError(PIXEL_LIMIT_MESSAGE)


def is_too_thin(width: int, height: int) -> bool:
    """Return whether an image of `width` x `height` pixels is unusable, whole or in tiles."""
    shorter_side = min(width, height)
    return shorter_side < _MIN_TILE_SIDE and max(width, height) > _MAX_ASPECT_RATIO * shorter_side


def describe_thin_image(width: int, height: int) -> str:
    """Return the cause to report for an image of `width` x `height` pixels that `is_too_thin`."""
    return (
        f"it is {width} x {height} pixels, which is too thin: with a side under {_MIN_TILE_SIDE} "
        f"pixels, the limit on the aspect ratio is {_MAX_ASPECT_RATIO}"
    )
