import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from helpers import (
    build_tiny_model,
    make_tiny_config,
    write_config,
    write_edited_copy,
    write_video,
)
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from da_det import SetupError, evaluate, predict
from da_det.cli import main
from da_det.reporting.prediction_log import PredictionLog


def write_noise_image(path, width, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(80, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)


@pytest.fixture
def image_paths(tmp_path):
    """Three images with one base name in `in/`, where a truncated file sorts after the first."""
    paths = [tmp_path / "in" / name for name in ("a/x.png", "b/x.bmp", "b/x.png")]
    for seed, (path, width) in enumerate(zip(paths, (100, 100, 170), strict=True)):
        write_noise_image(path, width, seed)
    (tmp_path / "in/b/broken.jpg").write_bytes(paths[0].read_bytes()[:200])
    return paths


def write_untrained_model(directory, *overrides):
    cfg = make_tiny_config("fpn", *overrides)
    weights_path = directory / "untrained.pth"
    torch.save({"model": build_tiny_model(cfg, stock=True).state_dict()}, weights_path)
    return {"config": write_config(cfg, directory), "weights": weights_path}


def test_output_matches_detectron2(model, predict_with_detectron2, image_paths, tmp_path):
    result = predict(model, images=[image_paths[0], tmp_path / "in"], output=tmp_path / "out")
    assert list(result["skipped"]) == [str(tmp_path / "in/b/broken.jpg")]
    coco = COCO(result["predictions"])
    assert [Path(image["file_name"]) for image in coco.imgs.values()] == image_paths
    assert len(coco.anns) == sum(result["detections"].values())
    for image_id, path in enumerate(image_paths, 1):
        expected = predict_with_detectron2(path)
        actual = coco.imgToAnns[image_id][0]
        x, y, width, height = actual["bbox"]
        expected_corners = expected.pred_boxes.tensor[0].tolist()
        assert [x, y, x + width, y + height] == pytest.approx(expected_corners, abs=0.01)
        assert actual["score"] == pytest.approx(expected.scores[0].item(), abs=1e-4)
        expected_name = ["disc", "square", "triangle"][expected.pred_classes[0]]
        assert coco.cats[actual["category_id"]]["name"] == expected_name
    assert len(list(Path(result["pictures"]).iterdir())) == 3


def test_threshold_applies_to_file_and_pictures(
    model, predict_with_detectron2, image_paths, tmp_path
):
    scores = predict_with_detectron2(image_paths[0]).scores
    pictures = set()
    for expected_count, threshold in enumerate([1, scores[:2].mean().item()]):
        output = tmp_path / str(expected_count)
        result = predict(model, images=image_paths[0], output=output, threshold=threshold)
        assert len(COCO(result["predictions"]).anns) == expected_count
        pictures.add((output / "pictures/1_x.jpg").read_bytes())
    assert len(pictures) == 2


def test_keypoint_model_needs_no_training_set(image_paths, tmp_path):
    overrides = "MODEL.KEYPOINT_ON", True, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS", [8]
    options = write_untrained_model(tmp_path, *overrides)
    result = predict(**options, images=image_paths[0], output=tmp_path)
    assert len(COCO(result["predictions"]).anns[1]["keypoints"]) == 3 * 17


def test_four_channel_model_is_rejected(image_paths, tmp_path):
    overrides = "MODEL.PIXEL_MEAN", [0.0] * 4, "MODEL.PIXEL_STD", [1.0] * 4
    options = write_untrained_model(tmp_path, *overrides)
    with pytest.raises(SetupError, match=r"4 .*MODEL\.PIXEL_MEAN"):
        predict(**options, images=image_paths, output=tmp_path / "out")


@pytest.mark.parametrize("name", ["pictures", "predictions.json", "predictions.unfinished"])
def test_existing_file_is_preserved(model, image_paths, tmp_path, name):
    (tmp_path / name).write_text("user")
    with pytest.raises(SetupError, match=r"exists already|unfinished job"):
        predict(model, images=image_paths, output=tmp_path)
    assert (tmp_path / name).read_text() == "user"


def test_failure_leaves_no_output(model, image_paths, tmp_path):
    with pytest.raises(SetupError, match=r"Cannot write to.*x\.png"):
        predict(model, images=image_paths, output=image_paths[0])
    with pytest.raises(SetupError, match=r"None of.*broken\.jpg"):
        predict(model, images=tmp_path / "in/b/broken.jpg", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_output_inside_the_images_of_a_coco_file_is_rejected(model, shapes):
    with pytest.raises(SetupError, match="is inside"):
        predict(model, images=shapes.test, output=Path(shapes.test).with_suffix("") / "out")


def test_second_job_on_one_output_fails(model, image_paths, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {"images": image_paths[0], "output": "~/out"}
    append_entry = PredictionLog.append

    def append_after_second_job(log, entry):
        with ThreadPoolExecutor() as pool, pytest.raises(SetupError, match="Another run"):
            pool.submit(predict, model, **options).result()
        append_entry(log, entry)

    monkeypatch.setattr(PredictionLog, "append", append_after_second_job)
    assert predict(model, **options)["predictions"] == str(tmp_path / "out/predictions.json")


@pytest.mark.slow
def test_coco_ids_are_kept_so_that_pycocotools_matches_evaluate(demo, tmp_path):
    def renumber_ids(content):
        for row in content["images"] + content["categories"] + content["annotations"]:
            for key in row.keys() & {"id", "image_id", "category_id"}:
                row[key] = 9000 - 7 * row[key]

    labels = write_edited_copy(demo.test, tmp_path / "renumbered.json", renumber_ids)
    result = predict(demo.run, images=labels, output=tmp_path / "out", draw=False)
    ground_truth = COCO(labels)
    detections = ground_truth.loadRes(list(COCO(result["predictions"]).anns.values()))
    reference = COCOeval(ground_truth, detections, "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    ap50 = evaluate(demo.run, dataset=labels)["bbox"]["AP50"]
    assert ap50 > 10
    assert ap50 == pytest.approx(100 * reference.stats[1], abs=0.01)


@pytest.mark.parametrize(("edits_image", "expected_entry_count"), [(False, 1), (True, 2)])
def test_resumed_job_matches_an_uninterrupted_one(
    model, image_paths, tmp_path, monkeypatch, edits_image, expected_entry_count
):
    options = {"images": tmp_path / "in", "output": tmp_path / "out"}
    append_entry = PredictionLog.append
    entries = []

    def append_or_interrupt(log, entry):
        entries.append(entry)
        if len(entries) == 4:
            with log.path.open("a") as file:
                file.write('{"truncated')
            raise KeyboardInterrupt
        append_entry(log, entry)

    monkeypatch.setattr(PredictionLog, "append", append_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        predict(model, **options)
    with pytest.raises(SetupError, match="unfinished job"):
        predict(model, **options, threshold=0.5)
    if edits_image:
        write_noise_image(image_paths[1], 100, seed=9)  # The BMP keeps its size.
    resumed = predict(model, **options)
    assert len(entries) == 4 + expected_entry_count

    expected = predict(model, images=tmp_path / "in", output=tmp_path / "expected")
    assert resumed["skipped"] == expected["skipped"]
    resumed_coco = COCO(resumed["predictions"])
    expected_coco = COCO(expected["predictions"])
    assert resumed_coco.imgs == expected_coco.imgs
    torch.testing.assert_close(
        [[box["image_id"], *box["bbox"]] for box in resumed_coco.anns.values()],
        [[box["image_id"], *box["bbox"]] for box in expected_coco.anns.values()],
        atol=1e-3,
        rtol=0,
    )
    names = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert names == ["pictures", "predictions.json"]


def test_undecodable_frames_are_counted(model, tmp_path, capsys):
    path = tmp_path / "damaged.avi"
    frames = np.random.default_rng(0).integers(256, size=(5, 48, 64, 3), dtype=np.uint8)
    write_video(path, frames, "mjpeg", "yuvj420p")
    with av.open(str(path)) as container:
        packet = bytes(list(container.demux(video=0))[2])
    path.write_bytes(path.read_bytes().replace(packet, bytes(len(packet))))

    main(["predict", "--model", str(model), str(path), "--output", str(tmp_path / "out")])
    assert f"In {path}: 1 of 5 frames cannot be decoded" in capsys.readouterr().out
    images = json.loads((tmp_path / "out/predictions.json").read_text())["images"]
    assert [image["frame"] for image in images] == [0, 1, 3, 4]
