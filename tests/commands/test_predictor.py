import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_tiny_config
from PIL import ExifTags, Image
from torch.testing import assert_close

from da_det import Predictor, SetupError, export, predict

CLASS_NAMES = ["disc", "square", "triangle"]


@pytest.fixture
def image_paths(tmp_path):
    generator = np.random.default_rng(0)
    paths = [tmp_path / f"{index}.png" for index in range(4)]
    for path, width in zip(paths, (100, 100, 170, 100), strict=True):
        Image.fromarray(generator.integers(256, size=(80, width, 3), dtype=np.uint8)).save(path)
    return paths


def assert_same_detections(actual, expected):
    assert actual.image_size == expected.image_size
    assert len(actual) >= 3
    assert_close(actual.scores[:3], expected.scores[:3], atol=1e-4, rtol=0)
    assert_close(actual.pred_boxes.tensor[0], expected.pred_boxes.tensor[0], atol=1e-2, rtol=0)


def test_config_and_files_give_an_iterator_like_detectron2(
    shapes, image_paths, predict_with_detectron2
):
    results = Predictor(make_tiny_config("fpn", "MODEL.WEIGHTS", shapes.weights))(image_paths)
    for path in image_paths:
        assert_same_detections(next(results), predict_with_detectron2(path))
    assert next(results, None) is None


def test_each_input_type_matches_detectron2(model, image_paths, predict_with_detectron2):
    path = image_paths[0]
    expected = predict_with_detectron2(path)
    rgb_array = np.asarray(Image.open(path))
    bgr_array = rgb_array[..., ::-1]
    bgra_array = np.dstack([bgr_array, rgb_array[..., 0]])
    images = [path, str(path), Image.open(path), bgr_array, bgra_array]
    predictor = Predictor(model)
    assert predictor.classes == CLASS_NAMES
    for image in images:
        assert_same_detections(predictor(image), expected)
    assert_same_detections(Predictor(model, channel_order="RGB")(rgb_array), expected)

    for batch in (images, np.stack([bgr_array] * 2)):
        results = predictor(batch)
        assert len(results) == len(batch)
        assert_same_detections(results[-1], expected)
    assert_same_detections(next(predictor(iter(images))), expected)
    assert predictor([]) == []


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_8_bit_values_in_a_wider_dtype_give_the_same_detections(model, dtype):
    array = np.random.default_rng(0).integers(60, 160, size=(80, 100, 3), dtype=np.uint8)
    predictor = Predictor(model)
    assert_same_detections(predictor(array.astype(dtype)), predictor(array))


def test_high_bit_depth_array_matches_its_file(model, tmp_path):
    array = np.random.default_rng(0).integers(7000, 9000, size=(80, 100), dtype=np.uint16)
    Image.fromarray(array).save(tmp_path / "thermal.png")
    predictor = Predictor(model)
    assert_same_detections(predictor(array), predictor(tmp_path / "thermal.png"))


def test_exif_orientation_of_a_pil_image_is_applied(model, image_paths, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / "rotated.jpg"
    Image.open(image_paths[0]).save(path, exif=exif)
    predictor = Predictor(model)
    assert_same_detections(predictor(Image.open(path)), predictor(path))


def test_invalid_input_is_named(model, tmp_path):
    (tmp_path / "broken.jpg").write_text("not an image")
    predictor = Predictor(model)
    with pytest.raises(SetupError, match=r"broken\.jpg"):
        predictor(tmp_path / "broken.jpg")
    with pytest.raises(SetupError, match=r"got \(3, 80, 100\)"):
        predictor(np.zeros((3, 80, 100), np.uint8))
    with pytest.raises(SetupError, match="got Tensor"):
        predictor(torch.zeros(3, 80, 100))


def test_class_thresholds_apply_after_export(
    copy_model, image_paths, predict_with_detectron2, tmp_path
):
    path = image_paths[0]
    unfiltered = predict_with_detectron2(path)
    class_id = int(unfiltered.pred_classes[0])
    class_scores = unfiltered.scores[unfiltered.pred_classes == class_id]
    thresholds = {CLASS_NAMES[class_id]: class_scores[1:3].mean().item()}
    expected_count = len(unfiltered) - len(class_scores) + 2
    exported = tmp_path / "exported"
    summary = export(copy_model(score_thresholds=thresholds), output=exported)
    assert summary["score_thresholds"] == thresholds

    instances = Predictor(exported)(Image.open(path))
    summary = predict(exported, images=path, output=tmp_path / "out")
    annotations = json.loads(Path(summary["predictions"]).read_text())["annotations"]
    assert len(instances) == expected_count < len(unfiltered)
    assert [box["bbox"][:2] for box in annotations] == instances.pred_boxes.tensor[:, :2].tolist()
    assert len(Predictor(exported, threshold=0.05)(path)) == len(unfiltered)
