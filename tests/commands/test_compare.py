import json
import shlex
from pathlib import Path

import pytest
import torch
from command_helpers import read_json, write_subset
from helpers import write_edited_copy
from PIL import Image

import da_det
from da_det import SetupError
from da_det.cli import main

pytestmark = pytest.mark.slow

SMALL_SAMPLES = ["DA.SURVEY.IMAGES", 5, "DA.SELECTION.IMAGES", 12]


def test_without_labels_it_repeats_the_verdict_of_the_run(demo, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "backward", None)  # nothing trains
    summary = da_det.compare(
        trained["weights"],
        demo.run,
        config=trained["config"],
        source=trained["source"],
        target=trained["target"],
        overrides=["DA.BFLOAT16", False],
        output=tmp_path,
    )
    expected = read_json(demo.run / "summary.json")["evidence"]["after"]
    assert summary == read_json(tmp_path / "summary.json")
    assert (summary["verdict"], summary["model"]) == ("adopt", str(demo.run / "model.pth"))
    assert summary["evidence"]["after"] == pytest.approx(expected, abs=0.01)
    assert "second model" in summary["reason"]


def test_labels_give_the_figures_of_evaluate(demo, tmp_path):
    overrides = [*SMALL_SAMPLES, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.25]
    models = demo.run / "model.pth", demo.run / "original.pth"
    summary = da_det.compare(*models, labelled=demo.test, output=tmp_path, overrides=overrides)
    better, worse = (da_det.evaluate(x, dataset=demo.test, overrides=overrides) for x in models)
    assert (summary["verdict"], summary["suggest"]) == ("keep_original", "")
    assert summary["evidence"]["before"] == pytest.approx(better["bbox"]["AP50"], abs=0.01)
    assert summary["evidence"]["after"] == pytest.approx(worse["bbox"]["AP50"], abs=0.01)
    assert summary["thresholds"].keys() == {"disc", "square", "triangle"}
    for name, point in better["thresholds"].items():
        assert summary["thresholds"][name] == pytest.approx(point, abs=1e-4)


def test_a_test_set_that_contradicts_the_verdict_or_overlaps_the_target_is_named(demo, tmp_path):
    """Its labels are the boxes of the initial model, so only that model can match them."""
    predictions = da_det.predict(
        demo.run / "original.pth",
        images=demo.test,
        output=tmp_path / "predicted",
        threshold=0.15,
        draw=False,
    )["predictions"]
    overrides = [*SMALL_SAMPLES, "DATASETS.TEST", [predictions]]
    summary = da_det.compare(
        demo.run, labelled=demo.test, output=tmp_path / "out", overrides=overrides
    )
    assert summary["verdict"] == "adopt" and "contradicts this verdict" in summary["reason"]
    assert "100 of the images of" in summary["reason"]


def test_noisy_copies_of_one_frame_count_as_one_image(demo, trained, tmp_path):
    (tmp_path / "frames").mkdir()
    frame = Image.open(min(trained["source"].with_suffix("").iterdir()))
    for index in range(20):
        frame.save(tmp_path / f"frames/{index}.jpg", quality=80 + index)
    datasets = {"source": trained["source"], "target": tmp_path / "frames"}
    summary = da_det.compare(demo.run, **datasets, output=tmp_path / "out", overrides=SMALL_SAMPLES)
    assert summary["verdict"] == "inconclusive"
    assert (summary["evidence"]["images"], summary["evidence"]["distinct_images"]) == (12, 1)


def test_each_labelled_dataset_counts_for_its_own_target(demo, tmp_path):
    clear = write_subset(
        demo.test.replace("hazy_test", "clear_test"), tmp_path / "clear.json", 0, 15
    )
    hazy = write_subset(demo.test, tmp_path / "hazy.json", 0, 40)
    summary = da_det.compare(
        demo.run, labelled=[clear, hazy], output=tmp_path / "out", overrides=SMALL_SAMPLES
    )
    images = {target["name"]: target["evidence"]["images"] for target in summary["targets"]}
    assert images == {"clear": 15, "hazy": 40}


def test_models_that_cannot_be_compared_are_named(demo, tmp_path):
    reordered = torch.load(demo.run / "model.pth") | {"classes": ["square", "disc", "triangle"]}
    torch.save(reordered, tmp_path / "other.pth")
    options = {
        "labelled": demo.test,
        "output": tmp_path / "out",
        "config": demo.run / "config.yaml",
    }
    with pytest.raises(SetupError, match=r"same classes.*other\.pth has square, disc"):
        da_det.compare(demo.run, tmp_path / "other.pth", **options)
    with pytest.raises(SetupError, match="Name a second model"):
        da_det.compare(tmp_path, **options)
    with pytest.raises(SetupError, match="exists already"):
        da_det.compare(demo.run, **options | {"output": demo.run})


def test_suggested_labels_decide_the_verdict_only_once_they_are_corrected(demo, tmp_path):
    images = Path(demo.test).with_suffix("")
    suggested = da_det.suggest(demo.run, target=images, output=tmp_path / "to_label")
    prelabels = read_json(suggested["labels"])

    def run_printed_command(labels, name):
        tokens = shlex.split(suggested["compare"])[1:]
        tokens[tokens.index("--labelled") + 1] = str(labels)
        tokens[tokens.index("--output") + 1] = str(tmp_path / name)
        main([*tokens, *map(str, SMALL_SAMPLES)])
        return read_json(tmp_path / name / "summary.json")

    export = tmp_path / "to_label/export.json"  # as a labelling tool writes it, with no checksum
    export.write_text(json.dumps(prelabels | {"info": {}}))
    unedited = run_printed_command(export, "unedited")
    assert unedited["verdict"] == "inconclusive" and "Correct" in unedited["reason"]
    assert not unedited["ap50"] and not unedited["thresholds"]

    def replace_by_ground_truth(content):
        ground_truth = read_json(demo.test)
        new_ids = {image["file_name"]: image["id"] for image in content["images"]}
        names = {image["id"]: image["file_name"] for image in ground_truth["images"]}
        content["annotations"] = [
            box | {"image_id": new_ids[names[box["image_id"]]]}
            for box in ground_truth["annotations"]
            if names[box["image_id"]] in new_ids
        ]

    corrected = write_edited_copy(
        suggested["labels"], tmp_path / "corrected.json", replace_by_ground_truth
    )
    summary = run_printed_command(corrected, "measured")
    assert (summary["verdict"], summary["evidence"]["basis"]) == ("adopt", "labelled")
    assert summary["target"] == [str(images.with_name("hazy"))]
    more = da_det.suggest(tmp_path / "measured", target=images, output=tmp_path / "more")
    assert not set(more["images"]) & set(suggested["images"])
