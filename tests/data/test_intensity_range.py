import numpy as np
import pytest
from PIL import Image

from da_det import SetupError
from da_det.data.images import open_record, read_image
from da_det.data.images.intensity_range import attach_intensity_range

GREY = np.kron(np.arange(256).reshape(16, 16), np.ones((4, 4), int))
COUNTS = (7000 + 4 * GREY).astype(np.uint16)
COUNTS_RANGE = (7000, 8020)
DEGREES = (GREY / 5 - 20).astype(np.float32)


def convert_images(images, explicit_range=None, model_range=()):
    records = [{"file_name": "array", "decoded_image": values} for values in images]
    records = attach_intensity_range(records, explicit_range, model_range)
    return np.array([np.asarray(open_record(record), int)[..., 0] for record in records])


@pytest.mark.parametrize(
    "values", [GREY.astype(np.uint16), (64 * GREY).astype(np.uint16), COUNTS, DEGREES]
)
def test_file_with_dead_pixels_gives_the_8_bit_image(tmp_path, values):
    values = values.copy()
    values[9, 9] = 60000
    values[30, 30] = np.nan if values.dtype.kind == "f" else 0
    path = str(tmp_path / "a.tif")
    Image.fromarray(values).save(path)
    (record,) = attach_intensity_range([{"file_name": path}], None)
    actual = read_image(path, "RGB", record["window"])[..., 0]
    assert (np.abs(actual - GREY) > 1).sum() == 2


@pytest.mark.parametrize("model_range", [(), COUNTS_RANGE])
@pytest.mark.parametrize("offsets", [[255] * 3, [-255] * 3, [-255, 0, 255], [650]])
def test_drift_does_not_change_the_pixels(model_range, offsets):
    images = [(COUNTS.astype(int) + offset).astype(np.uint16) for offset in offsets]
    assert np.abs(convert_images(images, model_range=model_range) - GREY).max() <= 1


def test_drift_beyond_a_full_scale_range_is_not_clipped():
    values = (16 * GREY + 1024).astype(np.uint16)
    assert np.abs(convert_images([values], model_range=(0, 4095)) - GREY).max() <= 1


@pytest.mark.parametrize("model_range", [(), COUNTS_RANGE])
@pytest.mark.parametrize("spot_value", [100, 8600, 60000])
def test_hot_or_cold_spot_does_not_change_the_other_pixels(model_range, spot_value):
    values = COUNTS.copy()
    values[20:28, 20:28] = spot_value
    (actual,) = convert_images([values], model_range=model_range)
    assert np.abs(actual - GREY)[values != spot_value].max() <= 1


def test_low_contrast_image_keeps_the_contrast_of_its_set():
    actual = convert_images([COUNTS] * 5 + [7000 + (COUNTS - 7000) // 4])
    assert np.ptp(actual[-1]) == pytest.approx(255 / 4, abs=1)


@pytest.mark.parametrize(("model_range", "max_noise"), [((), 5), (COUNTS_RANGE, 1)])
def test_noise_of_an_empty_image_is_not_amplified(model_range, max_noise):
    values = np.random.default_rng(0).normal(7300, 3, (64, 64)).astype(np.uint16)
    assert convert_images([values], model_range=model_range).std() < max_noise


def test_small_objects_on_an_empty_background_are_not_outliers():
    values = np.random.default_rng(0).normal(7000, 2, (128, 128)).astype(np.uint16)
    values[10:16, 10:16] = 7500
    values[50:56, 50:56] = 8000
    (actual,) = convert_images([values])
    assert actual[[100, 12, 52], [100, 12, 52]] == pytest.approx([0, 128, 255], abs=4)


def test_model_range_is_replaced_for_another_sensor():
    assert np.abs(convert_images([DEGREES], model_range=COUNTS_RANGE) - GREY).max() <= 1


def test_explicit_range_is_exact():
    (actual,) = convert_images([COUNTS + 400], explicit_range=COUNTS_RANGE)
    assert np.array_equal(actual, (GREY + 100).clip(0, 255))


@pytest.mark.parametrize("value", [(9, 1), (1,), ("a", "b"), (0, np.inf), 5])
def test_invalid_explicit_range_is_an_error(value):
    with pytest.raises(SetupError, match=r"DA\.WINDOW"):
        convert_images([COUNTS], explicit_range=value)
