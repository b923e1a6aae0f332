import numpy as np
import pytest
import tifffile
from PIL import Image

from da_det import SetupError
from da_det.data.images import count_pages, open_record, read_image, verify_images
from da_det.data.images.intensity_range import attach_intensity_range
from da_det.data.images.video import iter_frames, verify_video

GREY = (np.add.outer(np.arange(48), 3 * np.arange(70)) + 1).astype(np.uint8)
RGB = np.dstack([GREY, GREY[::-1], 255 - GREY])
RGB_16 = RGB.astype(np.uint16) * 257
PLANES_16 = RGB_16.transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (RGB_16, {"photometric": "rgb", "tile": (32, 32), "compression": "zlib"}),
        (RGB_16, {"photometric": "rgb", "compression": "lzw", "predictor": True, "byteorder": ">"}),
        (RGB_16, {"photometric": "rgb", "compression": "zstd", "bigtiff": True}),
        (RGB_16, {"photometric": "minisblack", "planarconfig": "contig"}),
        (PLANES_16, {"photometric": "minisblack", "planarconfig": "separate"}),
        (PLANES_16, {"photometric": "rgb", "planarconfig": "separate", "tile": (16, 16)}),
        (PLANES_16, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (PLANES_16, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
        (RGB / 255, {"photometric": "rgb"}),
        ((RGB / 255).astype(np.float16), {"photometric": "rgb"}),
    ],
)
def test_colour_layout_is_decoded_as_one_rgb_image(tmp_path, values, options):
    path = str(tmp_path / "a.tif")
    tifffile.imwrite(path, values, **options)
    assert count_pages(path) == 1
    assert np.array_equal(read_image(path, "RGB"), RGB)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (65535 - RGB_16[..., 0], {"photometric": "miniswhite"}, GREY),
        (255 - GREY, {"photometric": "miniswhite"}, GREY),
        (GREY > 99, {"photometric": "miniswhite"}, 255 * (GREY <= 99)),
        (GREY // 16, {"bitspersample": 4}, GREY // 16 * 17),
    ],
)
def test_grayscale_layout_is_decoded(tmp_path, values, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert np.array_equal(read_image(tmp_path / "a.tif", "RGB")[..., 0], expected)


@pytest.mark.parametrize(
    ("mode", "compression"), [("RGB", "jpeg"), ("YCbCr", "jpeg"), ("LAB", None), ("1", "group4")]
)
def test_8_bit_file_is_decoded_as_by_pillow(tmp_path, mode, compression):
    path = tmp_path / "a.tif"
    Image.fromarray(RGB).convert(mode).save(path, compression=compression)
    with Image.open(path) as image:
        expected = np.asarray(image.convert("RGB"), int)
    assert np.abs(read_image(path, "RGB") - expected).max() <= 2


@pytest.mark.parametrize(
    ("dtype", "nodata", "scale"), [("f4", 3.4e38, 1 / 255), ("i2", -999, 1), ("u2", 300, 1)]
)
def test_declared_nodata_is_black_and_does_not_widen_the_range(tmp_path, dtype, nodata, scale):
    path = str(tmp_path / "a.tif")
    values = (GREY * float(scale)).astype(dtype)
    values[:10] = nodata
    tifffile.imwrite(path, values, extratags=[(42113, "s", 0, str(nodata))])
    (record,) = attach_intensity_range([{"file_name": path}], None)
    actual = np.asarray(open_record(record))[..., 0]
    assert not actual[:10].any()
    assert np.array_equal(actual[10:], GREY[10:])


@pytest.mark.parametrize("subfile_type", [0, 1])
def test_pyramid_levels_are_not_frames(tmp_path, subfile_type):
    path = str(tmp_path / "a.tif")
    values = np.tile(RGB, (4, 4, 1))
    with tifffile.TiffWriter(path) as writer:
        writer.write(values, tile=(32, 32), metadata=None)
        writer.write(values[::2, ::2], tile=(32, 32), metadata=None, subfiletype=subfile_type)
    assert count_pages(path) == 1
    assert np.array_equal(read_image(path, "RGB"), values)


@pytest.mark.parametrize("has_one_header", [False, True])
def test_imagej_hyperstack_gives_one_colour_frame_per_time_point(tmp_path, has_one_header):
    path = str(tmp_path / "a.tif")
    stack = np.stack([PLANES_16, PLANES_16 // 2])
    tifffile.imwrite(path, stack, imagej=True, metadata={"axes": "TCYX"}, truncate=has_one_header)
    assert np.array_equal([pixels for _, pixels in iter_frames(path)], [RGB_16, RGB_16 // 2])


def test_pages_of_different_shapes_keep_their_order(tmp_path):
    path = str(tmp_path / "a.tif")
    pages = [GREY, GREY.T, 255 - GREY]
    for page in pages:
        tifffile.imwrite(path, page, append=True, metadata=None)
    for (_, actual), expected in zip(iter_frames(path), pages, strict=True):
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("options", [{"metadata": None}, {}, {"imagej": True}])
def test_damaged_page_is_counted_and_the_others_are_read(tmp_path, options):
    path = tmp_path / "a.tif"
    stack = np.stack([GREY] * 5)
    tifffile.imwrite(path, stack, compression="zlib", **options)
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages[1].dataoffsets[0]
    content = path.read_bytes()
    path.write_bytes(content[:offset] + bytes(20) + content[offset + 20 :])
    assert [index for index, _ in iter_frames(str(path))] == [0, 2, 3, 4]
    (issue,) = verify_video(str(path))
    assert issue.cause == "1 of 5 frames cannot be decoded."


def test_multispectral_image_is_left_to_a_custom_mapper(tmp_path):
    path = str(tmp_path / "a.tif")
    tifffile.imwrite(path, np.dstack([GREY] * 6), photometric="minisblack", planarconfig="contig")
    (issue,) = verify_images([{"file_name": path}])
    assert "6 bands" in issue.cause
    assert not issue.fatal


def test_pixel_limit_applies_to_tiff(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, GREY, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages[0].tags[name].overwrite(60000)
    with pytest.raises(SetupError, match=r"a.tif.*limit of 178,956,970 pixels"):
        read_image(path, "RGB")
