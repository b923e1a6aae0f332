"""Videos, high-bit-depth images and large images, through the commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import write_video
from PIL import Image
from pycocotools.coco import COCO

import da_det

IMAGE_SIZE = 64
MOSAIC_SIDE = 3  # In images.


@pytest.fixture
def clear_labels(demo):
    return Path(demo.test).with_name("clear_test.json")


def list_images(labels_path):
    return sorted(labels_path.with_suffix("").iterdir())


def read_images(labels_path, count):
    return [np.asarray(Image.open(path)) for path in list_images(labels_path)[:count]]


def read_grey_levels(path):
    return np.asarray(Image.open(path).convert("L"), np.uint16)


def write_mosaics(labels_path, directory, count):
    """Write a dataset whose images are grids of another's, and return its COCO file."""
    content = json.loads(labels_path.read_text())
    images = read_images(labels_path, count * MOSAIC_SIDE**2)
    grid_shape = (count, MOSAIC_SIDE, MOSAIC_SIDE)
    grids = np.reshape(images, (*grid_shape, IMAGE_SIZE, IMAGE_SIZE, 3)).swapaxes(2, 3)
    directory.mkdir()
    for index, grid in enumerate(grids):
        pixels = grid.reshape(MOSAIC_SIDE * IMAGE_SIZE, MOSAIC_SIDE * IMAGE_SIZE, 3)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    indices = {image["id"]: index for index, image in enumerate(content["images"][: len(images)])}
    content["images"] = [{"id": index, "file_name": f"{index}.png"} for index in range(count)]
    content["annotations"] = [box for box in content["annotations"] if box["image_id"] in indices]
    for box in content["annotations"]:
        mosaic_index, row, column = np.unravel_index(indices[box["image_id"]], grid_shape)
        box["image_id"] = int(mosaic_index)
        box["bbox"] = np.add(box["bbox"], [IMAGE_SIZE * column, IMAGE_SIZE * row, 0, 0]).tolist()
    directory.with_suffix(".json").write_text(json.dumps(content))
    return directory.with_suffix(".json")


def get_scores(annotations):
    return [annotation["score"] for annotation in annotations]


@pytest.mark.slow
def test_mosaics_are_tiled_by_default_and_upscaled_images_are_not(demo, clear_labels, tmp_path):
    model = demo.run / "original.pth"
    mosaic_labels = write_mosaics(clear_labels, tmp_path / "mosaics", 11)
    expected_ap50 = da_det.evaluate(model, dataset=clear_labels)["bbox"]["AP50"]
    tiled = da_det.evaluate(model, dataset=mosaic_labels)
    untiled = da_det.evaluate(model, dataset=mosaic_labels, tile=0)
    assert tiled["tile"] == IMAGE_SIZE
    assert tiled["bbox"]["AP50"] > expected_ap50 - 10
    assert untiled["bbox"]["AP50"] < expected_ap50 / 4
    upscaled = tmp_path / "upscaled"
    upscaled.mkdir()
    for path in list_images(clear_labels)[:12]:
        Image.open(path).resize((192, 192)).save(upscaled / path.name)
    assert da_det.predict(model, images=upscaled, output=tmp_path / "out")["tile"] == 0


@pytest.mark.slow
def test_adapted_model_stores_its_tile_size_and_intensity_range(trained, clear_labels, tmp_path):
    site = tmp_path / "site"
    run = tmp_path / "run"
    labels_path = write_mosaics(clear_labels, site, 4)
    for path in site.iterdir():
        Image.fromarray(7000 + 4 * read_grey_levels(path)).save(path)
    (site / "broken.png").write_text("no image")
    (site / "photo.heic").write_text("")
    plan = da_det.adapt(**trained | {"target": site, "output": run}, tile=64, steps=2)["plan"]
    assert "4 images in 64 tiles" in plan["Target"]
    assert "1 that cannot be read" in plan["Target"]
    assert "HEIC images (1)" in plan["Target"]

    for path in site.glob("?.png"):  # The stored range outlasts a drift.
        Image.fromarray(np.asarray(Image.open(path)) + 250).save(path)
    result = da_det.predict(run, images=labels_path, output=tmp_path / "predictions")
    low, high = result["window"]
    assert (low, high) == pytest.approx((7000, 8020), abs=150)
    assert f"{high:g}" in plan["Pixels"]
    assert result["tile"] == 64

    suggestions = da_det.suggest(run, count=2, output=tmp_path / "suggestions")
    assert {image["width"] for image in COCO(suggestions["labels"]).imgs.values()} == {192}
    exported = np.asarray(Image.open(next(tmp_path.glob("suggestions/labels/*"))))
    assert exported.dtype == np.uint8
    assert np.ptp(exported) > 128


@pytest.mark.slow
def test_predict_fits_an_intensity_range_for_each_input(demo, clear_labels, tmp_path):
    grey = read_grey_levels(list_images(clear_labels)[0])
    inputs = [tmp_path / "a", tmp_path / "b"]
    for directory, values in zip(inputs, (7000 + 4 * grey, 30000 + 8 * grey), strict=True):
        directory.mkdir()
        Image.fromarray(values).save(directory / "image.png")
    result = da_det.predict(demo.run, images=inputs, output=tmp_path / "out")
    annotations = COCO(result["predictions"]).imgToAnns
    assert annotations[1]
    assert get_scores(annotations[1]) == pytest.approx(get_scores(annotations[2]), abs=1e-2)
    with pytest.raises(da_det.SetupError, match=r"DA\.TILE.*got -5"):
        da_det.predict(demo.run, images=inputs, output=tmp_path / "other", tile=-5)


@pytest.mark.slow
def test_video_is_a_target_and_gives_the_boxes_of_its_frames(demo, trained, clear_labels, tmp_path):
    video = write_video(tmp_path / "site.mkv", read_images(clear_labels, 6), "ffv1", "bgr0")
    summary = da_det.adapt(**trained | {"target": video, "output": tmp_path / "run", "steps": 1})
    assert "6 images, with frames of 1 video" in summary["plan"]["Target"]
    stills = tmp_path / "stills"
    stills.mkdir()
    for path in list_images(clear_labels)[:6:2]:
        shutil.copy(path, stills)
    video_result = da_det.predict(demo.run, images=video, output=tmp_path / "a", every=2)
    stills_result = da_det.predict(demo.run, images=stills, output=tmp_path / "b")
    actual = COCO(video_result["predictions"])
    expected = COCO(stills_result["predictions"])
    assert [image["frame"] for image in actual.imgs.values()] == [0, 2, 4]
    assert actual.anns
    assert get_scores(actual.anns.values()) == pytest.approx(get_scores(expected.anns.values()))
