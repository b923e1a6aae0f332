"""A few labelled target images train the model, and still give an unbiased verdict."""

import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from command_helpers import fix_timings, get_adapted_path, read_json, read_weights, write_subset
from helpers import write_edited_copy
from PIL import Image
from torch.testing import assert_close

import da_det
from da_det import SetupError
from da_det.commands.pipeline import folds, results

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fix_timings(monkeypatch):
    fix_timings(monkeypatch)


@pytest.fixture
def recorded_images(monkeypatch):
    """The names of the target images that each stage gave the model, with and without labels."""
    images = defaultdict(set)

    class RecordImages(da_det.Method):
        reads_target = False

        def change_batch(self, batch):
            stage = Path(self.detector.cfg.OUTPUT_DIR).name
            for record in batch:
                if record["domain"] > 0:
                    key = stage if "instances" in record else f"unlabelled in {stage}"
                    images[key].add(Path(record["file_name"]).name)
            return batch

    monkeypatch.setitem(da_det.METHODS, "record_images", RecordImages)
    return images


def list_image_names(labels):
    return {image["file_name"] for image in read_json(labels)["images"]}


def test_each_image_is_scored_only_by_the_fold_that_left_it_out(
    trained, demo, tmp_path, monkeypatch, recorded_images
):
    target = shutil.copytree(Path(demo.test).with_suffix(""), tmp_path / "site")  # with copies
    labelled = [
        write_subset(demo.test, tmp_path / "first.json", 0, 7),
        write_subset(demo.test, tmp_path / "second.json", 7, 12),
    ]
    names = list_image_names(labelled[0]) | list_image_names(labelled[1])
    scored_names = []
    detect = folds.detect_labelled_images

    def record_scored_images(model, records):
        scored_names.append({Path(record["file_name"]).name for record in records})
        return detect(model, records)

    monkeypatch.setattr(folds, "detect_labelled_images", record_scored_images)
    monkeypatch.setattr(results, "remove_stage_checkpoints", lambda _: None)
    run = tmp_path / "run"
    overrides = [*trained["overrides"], "DA.METHODS", ["record_images", "mean_teacher"]]
    arguments = trained | {"target": target, "labelled": labelled, "overrides": overrides}
    summary = da_det.adapt(**arguments, output=run, steps=24)

    assert recorded_images.keys() == {"unlabelled in adaptation", *"123"}
    assert not recorded_images["unlabelled in adaptation"] & names
    assert sum(map(len, scored_names)) == 12
    assert [names - x for x in scored_names] == [recorded_images[fold] for fold in "123"]
    all_labels = write_subset(demo.test, tmp_path / "all.json", 0, 12)
    initial = da_det.evaluate(
        config=trained["config"], weights=trained["weights"], dataset=all_labels
    )
    assert summary["evidence"]["basis"] == "labelled"
    assert summary["evidence"]["before"] == pytest.approx(initial["bbox"]["AP50"], abs=0.01)
    fold_weights = [read_weights(run / f"folds/{fold}/model_final.pth") for fold in "123"]
    actual = read_weights(get_adapted_path(summary))
    assert_close(actual, {key: sum(x[key] for x in fold_weights) / 3 for key in actual})
    stored_thresholds = torch.load(run / "model.pth")["score_thresholds"]
    assert stored_thresholds == {k: x["threshold"] for k, x in summary["thresholds"].items()}

    # The result has trained on these labels, so they can never score it, even as other files.
    with pytest.raises(SetupError, match="has trained on all of"):
        da_det.compare(run, labelled=labelled, output=tmp_path / "compared")
    more = write_subset(demo.test, tmp_path / "more.json", 0, 15)
    (tmp_path / "more").unlink()
    for path in shutil.copytree(target, tmp_path / "more").iterdir():
        Image.open(path).save(path, "JPEG", quality=90)
    compared = da_det.compare(
        run, labelled=more, output=tmp_path / "compared", overrides=trained["overrides"]
    )
    assert compared["evidence"]["images"] == 3 and "trained on 12" in compared["reason"]

    (tmp_path / "second").unlink()
    write_subset(demo.test, tmp_path / "second.json", 7, 11)
    with pytest.raises(SetupError, match=r"second.json \(labelled\) had 12 images"):
        da_det.adapt(**arguments, output=run, steps=24)


def test_source_images_never_count_as_unseen(demo, trained, tmp_path):
    labelled = write_subset(trained["source"], tmp_path / "labelled.json", 0, 20)
    with pytest.raises(SetupError, match="has trained on all of"):
        da_det.compare(demo.run, labelled=labelled, output=tmp_path / "compared")


def test_the_boxes_of_the_model_itself_are_rejected_as_labels(demo, trained, tmp_path):
    images = write_subset(demo.test, tmp_path / "images.json", 0, 12)
    model = {"config": trained["config"], "weights": trained["weights"]}
    predictions = da_det.predict(
        **model,
        classes=["disc", "square", "triangle"],
        images=images,
        output=tmp_path / "boxes",
        threshold=0.3,
        draw=False,
    )["predictions"]
    with pytest.raises(SetupError, match="Correct"):
        da_det.adapt(**trained, labelled=predictions, output=tmp_path / "run", steps=1)
    assert not (tmp_path / "run/plan.json").exists()


def test_labelled_images_without_boxes_are_rejected(trained, demo, tmp_path):
    empty = write_edited_copy(
        demo.test, tmp_path / "empty.json", lambda x: x["annotations"].clear()
    )
    with pytest.raises(SetupError, match=r"empty\.json has no boxes"):
        da_det.adapt(**trained, labelled=empty, output=tmp_path / "run", steps=1)


def test_the_source_is_rejected_as_the_labelled_target_images(trained, tmp_path):
    with pytest.raises(SetupError, match="must be new to the model"):
        da_det.adapt(**trained, labelled=trained["source"], output=tmp_path, steps=1)


def test_a_continued_run_takes_over_the_data_and_trains_only_on_what_is_new(
    trained, demo, tmp_path, recorded_images
):
    first_labels = write_subset(demo.test, tmp_path / "first.json", 0, 3)
    second_labels = write_subset(demo.test, tmp_path / "second.json", 3, 15)
    overrides = [*trained["overrides"], "DA.METHODS", ["record_images", "mean_teacher"]]
    first_round = trained | {"labelled": first_labels, "overrides": overrides}
    da_det.adapt(**first_round, output=tmp_path / "first_run", steps=45)
    recorded_images.clear()

    second = da_det.adapt(
        tmp_path / "first_run",
        labelled=second_labels,
        output=tmp_path / "second_run",
        overrides=overrides,
    )
    assert (second["steps"], second["label_steps"]) == (0, 8)
    assert not (tmp_path / "second_run/adaptation").exists()
    assert second["datasets"]["source"] == [str(trained["source"])]
    assert list(second["datasets"]["labelled"]) == [first_labels, second_labels]
    trained_on = set().union(*(recorded_images[fold] for fold in "123"))
    assert trained_on & list_image_names(first_labels) and trained_on & list_image_names(
        second_labels
    )
    assert second["evidence"]["images"] == 12  # the first three can no longer score
    assert not second.get("source")  # the labels alone decide

    # The first run's candidate has trained on its labels, so they repeat from the initial model.
    repeated = da_det.adapt(
        tmp_path / "first_run",
        labelled=first_labels,
        output=tmp_path / "repeated_run",
        overrides=overrides,
    )
    assert (repeated["evidence"]["basis"], repeated["evidence"]["images"]) == ("labelled", 3)

    # Labels that the delivered model has learned keep training when a target is added.
    shutil.copy(get_adapted_path(second), tmp_path / "learned.pth")
    shutil.move(tmp_path / "learned.pth", tmp_path / "second_run/model.pth")
    new_site = Path(demo.test.replace("hazy_test", "clear_test")).with_suffix("")
    third = da_det.adapt(
        tmp_path / "second_run",
        target=f"new={new_site}",
        output=tmp_path / "third_run",
        steps=2,
        overrides=overrides,
    )
    assert recorded_images["adaptation"] & trained_on
    thresholds = torch.load(get_adapted_path(third))["score_thresholds"]
    assert thresholds == torch.load(tmp_path / "second_run/model.pth")["score_thresholds"] != {}
    assert [(x["name"], x["retained"]) for x in third["targets"]] == [
        ("hazy", True),
        ("new", False),
    ]
    assert third["source"]["evidence"]["basis"] == "labelled"

    # A target without labels keeps its unlabelled images in the folds, so that it is not forgotten.
    recorded_images.clear()
    da_det.adapt(
        tmp_path / "third_run",
        labelled=f"hazy={write_subset(demo.test, tmp_path / 'third.json', 15, 18)}",
        output=tmp_path / "fourth_run",
        steps=6,
        overrides=overrides,
    )
    assert recorded_images["unlabelled in 1"]
    assert torch.load(tmp_path / "fourth_run/model.pth")["score_thresholds"].keys() >= {*thresholds}
