import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper, detection_utils
from helpers import call_with_seed, make_tiny_config
from PIL import Image

from da_det import DomainMapper, SetupError
from da_det.data.datasets import read_dataset
from da_det.data.images import find_unreadable_images, read_image, read_record, verify_images

GREY = np.arange(0, 240, 5, dtype=np.uint8).reshape(6, 8)
RGB = np.dstack([GREY, GREY[::-1], 255 - GREY])
GREY_AS_RGB = np.dstack([GREY] * 3)


def make_palette_image():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(RGB.tobytes())
    return image


def write_oriented_image(path, orientation, pixels=RGB):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(path, exif=exif, lossless=True)
    return str(path)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.PNG", Image.fromarray(GREY), GREY_AS_RGB),
        ("grey_alpha.png", Image.fromarray(GREY).convert("LA"), GREY_AS_RGB),
        ("grey_alpha.tif", Image.fromarray(GREY).convert("LA"), GREY_AS_RGB),
        ("16_bit.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY_AS_RGB),
        ("16_bit.tif", Image.fromarray(GREY.astype(np.uint16) * 257), GREY_AS_RGB),
        ("16_bit.pgm", Image.fromarray(GREY.astype(np.uint16) * 257), GREY_AS_RGB),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255), GREY_AS_RGB),
        ("alpha.png", Image.fromarray(np.dstack([RGB, GREY])), RGB),
        ("alpha.tif", Image.fromarray(np.dstack([RGB, GREY])), RGB),
        ("палитра.png", make_palette_image(), RGB),
        ("palette.tif", make_palette_image(), RGB),
        ("colour.ppm", Image.fromarray(RGB), RGB),
        ("colour.jp2", Image.fromarray(RGB), RGB),
        ("cmyk.tif", Image.frombytes("CMYK", (8, 6), np.dstack([255 - RGB, 0 * GREY]).data), RGB),
    ],
)
def test_pixel_format_is_mapped_to_8_bit_colour(tmp_path, name, image, expected):
    path = str(tmp_path / name)
    image.save(path)
    assert np.array_equal(read_image(path, "BGR"), expected[..., ::-1])
    mapper = DomainMapper(make_tiny_config("fpn"), False, augmentations=[])
    assert np.array_equal(mapper({"file_name": path})["image"].permute(1, 2, 0), expected)
    assert verify_images([{"file_name": path}]) == []


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.png", imagecodecs.png_encode),
        ("a.jp2", imagecodecs.jpeg2k_encode),
        ("a.ppm", lambda values: b"P6 8 6 65535\n" + values.astype(">u2").tobytes()),
    ],
)
def test_16_bit_colour_keeps_its_low_bits(tmp_path, name, encode):
    (tmp_path / name).write_bytes(encode(3000 + RGB.astype(np.uint16)))
    assert np.array_equal(read_image(tmp_path / name, "RGB", (3000, 3255)), RGB)


@pytest.mark.parametrize(
    ("suffix", "pixels"),
    [
        *((suffix, RGB) for suffix in ("jpg", "png", "webp", "tif")),
        *((suffix, GREY.astype(np.uint16) * 257) for suffix in ("png", "tif")),
    ],
)
def test_orientation_is_applied_and_reported(tmp_path, suffix, pixels):
    stored = read_image(write_oriented_image(tmp_path / f"1.{suffix}", 1, pixels), "RGB")
    transposed = stored.swapaxes(0, 1)
    upright = [stored[:, ::-1], stored[::-1, ::-1], stored[::-1]]
    upright += [transposed, transposed[:, ::-1], transposed[::-1, ::-1], transposed[::-1]]
    for orientation, expected in enumerate(upright, 2):
        path = write_oriented_image(tmp_path / f"{orientation}.{suffix}", orientation, pixels)
        assert np.array_equal(read_image(path, "RGB"), expected)
        record = {"file_name": path}
        (issue,) = verify_images([record])
        assert f"orientation {orientation}" in issue.cause
        assert not issue.fatal
        assert (record["height"], record["width"]) == expected.shape[:2]


def test_stated_size_that_ignores_orientation_is_an_error_except_in_a_target(tmp_path):
    record = {"file_name": write_oriented_image(tmp_path / "a.jpg", 6), "width": 8, "height": 6}
    assert DomainMapper(make_tiny_config("fpn"))(record | {"domain": 1})["height"] == 8
    (issue,) = verify_images([record])
    assert issue.fatal
    assert "swap the stated width and height" in issue.cause


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp", "tif"])
def test_truncated_image_is_an_error_and_trailing_data_is_not(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype="u1")).save(path)
    content = path.read_bytes()
    record = {"file_name": str(path)}
    path.write_bytes(content + b"trailing metadata")
    assert verify_images([record]) == []
    path.write_bytes(content[: len(content) // 2])
    assert [issue.fatal for issue in verify_images([record])] == [True]
    with pytest.raises(SetupError, match=path.name):
        read_image(path, "RGB")
    assert DomainMapper(make_tiny_config("fpn"))(record | {"domain": 1}) is None


def test_pixel_limit_is_checked_from_the_header(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(GREY).save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 14000, 13000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    assert "limit of 178,956,970 pixels" in verify_images([{"file_name": str(path)}])[0].cause
    with pytest.raises(SetupError, match=r"a.png.*limit of 178,956,970 pixels"):
        read_image(path, "RGB")


@pytest.mark.parametrize("size", [(1000, 1), (10, 20000)])
def test_thin_image_is_reported_and_skipped(tmp_path, size):
    path = str(tmp_path / "thin.png")
    Image.new("RGB", size).save(path)
    (issue,) = find_unreadable_images([{"file_name": path}])
    assert issue.file == path
    assert f"{size[0]} x {size[1]} pixels, which is too thin" in issue.cause
    assert DomainMapper(make_tiny_config("fpn"))({"file_name": path, "domain": 1}) is None


@pytest.mark.parametrize("image_format", ["RGB", "BGR", "L"])
def test_array_is_read_as_its_file_is(tmp_path, image_format):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    actual = read_record({"file_name": "array", "decoded_image": RGB}, image_format)
    assert np.array_equal(actual, detection_utils.read_image(tmp_path / "a.png", image_format))


def test_floats_outside_the_default_range_need_a_window(tmp_path):
    Image.fromarray(GREY.astype(np.float32) - 9).save(tmp_path / "a.tif")
    with pytest.raises(SetupError, match=r"a.tif: its values are not all from 0 to 1"):
        read_image(tmp_path / "a.tif", "RGB")


@pytest.mark.parametrize("is_train", [True, False])
def test_8_bit_image_is_mapped_as_by_detectron2(shapes, is_train):
    cfg = make_tiny_config("fpn", "INPUT.CROP.ENABLED", True)
    record = read_dataset(shapes.source, True).records[0]
    path = record["file_name"]
    assert np.array_equal(read_image(path, "L"), detection_utils.read_image(path, "L"))
    actual = call_with_seed(DomainMapper(cfg, is_train), record)
    expected = call_with_seed(DatasetMapper(cfg, is_train), record)
    assert actual.keys() == {*expected, "domain"}
    assert torch.equal(actual["image"], expected["image"])
    if is_train:
        assert torch.equal(
            actual["instances"].gt_boxes.tensor, expected["instances"].gt_boxes.tensor
        )
