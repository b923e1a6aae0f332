"""TIFF decoding with tifffile.

A frame is one image of a file: a page, or the pages that hold the channels of one image.
Thumbnails, pyramid levels and masks are not frames.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from da_det.data.images.image_errors import UnsupportedLayoutError
from da_det.data.images.limits import check_pixel_count
from da_det.data.images.pixels import Pixels, apply_orientation, normalize_pixels, parse_orientation

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_AUXILIARY_SERIES_NAMES = ("thumbnail", "label", "macro", "overview", "map")
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
_GRAYSCALE_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_ALPHA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_MAX_SAMPLES_PER_PIXEL = 8
# The Pillow mode and the number of channels of the colour spaces that Pillow converts to RGB.
_PILLOW_MODES = {
    PHOTOMETRIC.SEPARATED: ("CMYK", 4),
    PHOTOMETRIC.YCBCR: ("YCbCr", 3),
    PHOTOMETRIC.CIELAB: ("LAB", 3),
}


@dataclass(frozen=True)
class TiffFrame:
    """One image of an open TIFF file.

    Attributes:
        series: the `tifffile.TiffPageSeries` that contains it.
        page_indices: the indices in `series` of its pages, one for each separately stored channel.
    """

    series: Any
    page_indices: list[int]

    @property
    def orientation(self) -> int:
        return parse_orientation(self.series.keyframe.tags.valueof("Orientation"))

    @property
    def is_high_bit_depth(self) -> bool:
        header = self.series.keyframe
        return header.photometric != PHOTOMETRIC.PALETTE and header.dtype not in (np.uint8, bool)

    def decode(self) -> Pixels:
        """Return the upright pixels."""
        header = self.series.keyframe
        check_pixel_count(header.imagewidth, header.imagelength)
        num_samples = header.samplesperpixel * len(self.page_indices)
        if num_samples > _MAX_SAMPLES_PER_PIXEL:
            raise _build_band_count_error(num_samples)
        if header.imagedepth > 1 or header.dtype is None or header.dtype.kind == "c":
            raise UnsupportedLayoutError("its samples are volumetric, complex or of unknown type")
        pages = [self._read_page(index) for index in self.page_indices]
        samples = pages[0] if len(pages) == 1 else np.concatenate(pages, axis=2)
        return _interpret_samples(apply_orientation(samples, self.orientation), header)

    def _read_page(self, index: int) -> np.ndarray:
        """Return the (H, W, C) samples of a page."""
        header = self.series.keyframe
        tiff = header.parent
        if self.series.is_truncated:  # ImageJ writes one header for all pages of a large stack.
            tiff.filehandle.seek(self.series.dataoffset + index * header.nbytes)
            samples = tiff.filehandle.read_array(tiff.byteorder + header.dtype.char, header.size)
        else:
            page = self.series[index]
            segments = zip(page.dataoffsets, page.databytecounts, strict=False)
            if any(offset + size > tiff.filehandle.size for offset, size in segments):
                raise ValueError("the file is truncated")
            samples = page.asarray()
        num_planes, _, height, width, _ = header.shaped
        planes = samples.reshape(num_planes, height, width, -1)
        return np.moveaxis(planes, 0, 2).reshape(height, width, -1)


def is_tiff(stream: IO[bytes]) -> bool:
    """Return whether the seekable `stream` starts with a TIFF signature."""
    stream.seek(0)
    signature = stream.read(4)
    stream.seek(0)
    return signature in _SIGNATURES


@contextmanager
def open_tiff_frames(source: str | IO[bytes]) -> Iterator[list[TiffFrame]]:
    """Open `source`, a path or a stream, and yield a non-empty list of its frames."""
    # Without `_multifile=False`, OME metadata could make tifffile open other files.
    with tifffile.TiffFile(source, _multifile=False) as tiff:
        primary_series = [series for series in tiff.series if not _is_auxiliary(series)]
        frames = [
            frame for series in primary_series or tiff.series[:1] for frame in _list_frames(series)
        ]
        if not frames:
            raise ValueError("it contains no image, or is truncated")
        if len(primary_series) > 1 and primary_series[0].kind == "generic":
            # Such series group the pages by shape. Restore the order of the file.
            frames.sort(key=lambda frame: frame.series[frame.page_indices[0]].index)
        yield frames


def count_pages(path: str) -> int:
    """Return the number of frames in the TIFF file at `path`, or 1 if it is unreadable."""
    try:
        with open_tiff_frames(path) as frames:
            return len(frames)
    except Exception:  # The error is reported when the image is decoded.
        return 1


def _is_auxiliary(series: Any) -> bool:
    header = series.keyframe
    return header.is_reduced or header.is_mask or series.name.lower() in _AUXILIARY_SERIES_NAMES


def _list_frames(series: Any) -> list[TiffFrame]:
    header = series.keyframe
    num_pages = len(series)
    if series.is_truncated:
        num_pages = min(series.nbytes, header.parent.filehandle.size) // header.nbytes
    page_indices: np.ndarray = np.arange(num_pages).reshape(-1, 1)
    if "C" in series.axes and header.samplesperpixel == 1:
        channel_axis = series.axes.index("C")
        num_channels = series.shape[channel_axis]
        channel_stride = math.prod(series.shape[channel_axis + 1 :]) // header.size
        # More channels than a colour image has remain separate grayscale frames.
        if channel_stride and num_channels <= 3:
            page_indices = page_indices.reshape(-1, num_channels, channel_stride)
            page_indices = page_indices.swapaxes(1, 2).reshape(-1, num_channels)
    frames = [TiffFrame(series, indices) for indices in page_indices.tolist()]
    if series.kind == "ome":  # Its metadata may list pages that are stored in other files.
        return [frame for frame in frames if series[frame.page_indices[0]] is not None]
    return frames


def _interpret_samples(samples: np.ndarray, header: Any) -> Pixels:
    """Convert (H, W, C) `samples` to grayscale or colour pixels, as the page `header` specifies."""
    photometric = header.photometric
    if photometric == PHOTOMETRIC.YCBCR and header.compression in _JPEG_COMPRESSIONS:
        photometric = PHOTOMETRIC.RGB  # The JPEG decoder has converted it.
    if photometric == PHOTOMETRIC.PALETTE:
        palette = header.colormap.T
        if palette.max() > 255:  # The standard has 16-bit entries, but some writers store 8 bits.
            palette = palette >> 8
        return Image.fromarray(palette.astype(np.uint8).take(samples[..., 0], axis=0))
    if photometric in _PILLOW_MODES and samples.dtype == np.uint8:
        mode, num_channels = _PILLOW_MODES[photometric]
        height, width = samples.shape[:2]
        image = Image.frombytes(mode, (width, height), samples[..., :num_channels].tobytes())
        return image.convert("RGB")
    if photometric in _GRAYSCALE_PHOTOMETRICS:
        samples = _select_bands(samples, header)
    elif photometric != PHOTOMETRIC.RGB:
        raise UnsupportedLayoutError(f"its colour space, {photometric!r}, needs a custom mapper")

    if samples.dtype.itemsize > 1 and "GDAL_NODATA" in header.tags:
        samples = _mask_nodata(samples, header.tags.valueof("GDAL_NODATA"))
    if samples.dtype == bool:
        samples = samples.astype(np.uint8)
    max_value = 1 if samples.dtype.kind == "f" else 2**header.bitspersample - 1
    if photometric == PHOTOMETRIC.MINISWHITE:
        samples = ~samples if samples.dtype.kind == "i" else samples.dtype.type(max_value) - samples
    if header.bitspersample < 8:
        samples = (samples * (255 / max_value)).round().astype(np.uint8)
    return normalize_pixels(samples)


def _mask_nodata(samples: np.ndarray, tag_value: str) -> np.ndarray:
    """Mask the `samples` that equal the number in the GDAL_NODATA `tag_value`."""
    # Not `TiffPage.nodata`, which is 0 for a number that the samples' type cannot hold exactly.
    try:
        nodata = float(tag_value.replace(",", "."))
    except ValueError:
        return samples
    with np.errstate(over="ignore"):
        return np.ma.masked_array(samples, samples == nodata)


def _select_bands(samples: np.ndarray, header: Any) -> np.ndarray:
    """Return one band as grayscale, or two or three bands as red, green and blue."""
    if header.extrasamples and header.extrasamples[-1] in _ALPHA_SAMPLES:
        samples = samples[..., :-1]
    num_bands = samples.shape[2]
    if num_bands > 3:
        raise _build_band_count_error(num_bands)
    if num_bands == 2:
        return np.pad(samples, ((0, 0), (0, 0), (0, 1)))
    return samples


def _build_band_count_error(num_bands: int) -> UnsupportedLayoutError:
    return UnsupportedLayoutError(
        f"it has {num_bands} bands. Export at most 3 of them, or use a custom mapper"
    )
