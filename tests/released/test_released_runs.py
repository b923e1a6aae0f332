"""The checkpoints and run directories of releases 0.3.0 and 0.4.0 load completely and resume."""

import json
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from pycocotools.coco import COCO
from torch.testing import assert_close

import da_det
from da_det.engine.run import load_config

TRAIN_NET_SCRIPT = Path(__file__).parents[2] / "tools/train_net.py"
CLASS_NAMES = ["disc", "square", "triangle"]
# "adversarial" is a run of train_net.py with discriminators and a translator.
FINISHED_RUNS = ["train_net", "adapt", "sweep", "adversarial"]

for_each_version = pytest.mark.parametrize("version", ["0.3.0", "0.4.0"])


def read_json(path):
    return json.loads(Path(path).read_text())


def get_command_arguments(version, command):
    """Return the arguments with which the release ran `command`."""
    if version != "0.3.0":
        return read_json("commands.json")[command]
    if command == "train_net":
        datasets = [
            "DATASETS.TRAIN",
            "['data/source.json']",
            "DATASETS.TARGET",
            "['data/new_site']",
        ]
        return {"overrides": ["MODEL.WEIGHTS", "your.pth", *datasets]}
    arguments = {"config": "your.yaml", "weights": "your.pth", "steps": 4}
    arguments |= {"source": "data/source.json", "target": "data/new_site"}
    if command == "sweep":
        arguments["search"] = {"lambda": [0.25, 1]}
    return arguments


def repeat_command(version, command, run_directory):
    """Run the command that created `run_directory` again, and return its summary."""
    arguments = get_command_arguments(version, command)
    if command != "train_net":
        return getattr(da_det, command)(output=run_directory, **arguments)
    argv = ["", "--resume", "--config-file", "your.yaml", *arguments["overrides"]]
    with patch.object(sys, "argv", [*argv, "OUTPUT_DIR", str(run_directory)]):
        runpy.run_path(str(TRAIN_NET_SCRIPT), run_name="__main__")
    return read_json(run_directory / "summary.json")


def stack_detections(predictions):
    """Return (N, 7) rows of image id, category id, score and box."""
    annotations = predictions["annotations"]
    return torch.tensor(
        [[x["image_id"], x["category_id"], x["score"], *x["bbox"]] for x in annotations]
    )


def assert_archived_predictions(model, run_name, output_directory):
    da_det.predict(model, images="data/labelled", output=output_directory, draw=False)
    actual = read_json(f"{output_directory}/predictions.json")
    expected = read_json(f"predicted/{run_name}/predictions.json")
    assert actual["categories"] == expected["categories"]
    assert len(expected["annotations"]) > 10
    assert_close(stack_detections(actual), stack_detections(expected), atol=2e-3, rtol=0)


def collect_tensor_bytes(value):
    """Return the content of every tensor in nested dicts, lists and tuples."""
    if isinstance(value, torch.Tensor):
        return {value.numpy().tobytes()}
    if isinstance(value, dict):
        return collect_tensor_bytes(list(value.values()))
    if isinstance(value, list | tuple):
        return set().union(*map(collect_tensor_bytes, value))
    return set()


def get_last_checkpoint(stage_directory):
    return stage_directory / (stage_directory / "last_checkpoint").read_text()


def read_weight_vector(path):
    weights = torch.load(path)["model"]
    return torch.cat([weights[key].flatten() for key in sorted(weights)])


@for_each_version
@pytest.mark.parametrize("run_name", FINISHED_RUNS)
def test_finished_run_and_its_export_reproduce_predictions(restore_run, run_name):
    run_directory = restore_run(f"finished/{run_name}")
    assert_archived_predictions(run_directory, run_name, "from_run")
    da_det.export(run_directory, output="exported")
    assert_archived_predictions("exported", run_name, "from_export")


@for_each_version
@pytest.mark.parametrize("run_name", ["train_net", "adversarial"])
def test_compare_and_evaluate_agree_on_finished_run(restore_run, run_name):
    run_directory = restore_run(f"finished/{run_name}")
    labelled = "data/labelled.json"
    summary = da_det.compare(
        "your.pth", run_directory, config="your.yaml", labelled=labelled, output="compared"
    )
    ap50 = da_det.evaluate(run_directory, dataset=labelled)["bbox"]["AP50"]
    assert ap50 > 0
    assert summary["evidence"]["after"] == pytest.approx(ap50, abs=1)
    assert Path(summary["report"]).exists()


@for_each_version
@pytest.mark.parametrize("command", ["adapt", "sweep"])
def test_compare_loads_both_models_of_finished_run(restore_run, command):
    summary = da_det.compare(restore_run(f"finished/{command}"), output="compared")
    assert summary["classes"] == CLASS_NAMES
    assert summary["evidence"]["before"] != summary["evidence"]["after"]


@for_each_version
def test_suggest_selects_target_images_of_finished_run(restore_run):
    da_det.suggest(restore_run("finished/adapt"), count=2, output="to_label")
    suggestions = COCO("to_label/labels.json")
    file_names = {Path(image["file_name"]).name for image in suggestions.imgs.values()}
    assert len(file_names) == 2
    assert file_names <= {path.name for path in Path("data/new_site").iterdir()}
    assert [category["name"] for category in suggestions.cats.values()] == CLASS_NAMES


@for_each_version
@pytest.mark.parametrize("command", ["adapt", "sweep"])
def test_repeated_command_returns_stored_result(version, restore_run, command):
    run_directory = restore_run(f"finished/{command}")
    expected_summary = read_json(run_directory / "summary.json")
    expected_checkpoints = {path: path.read_bytes() for path in run_directory.rglob("*.pth")}
    summary = repeat_command(version, command, run_directory)
    assert {key: summary[key] for key in expected_summary} == expected_summary
    assert all(path.read_bytes() == content for path, content in expected_checkpoints.items())


@for_each_version
@pytest.mark.parametrize(
    ("run_name", "step_count"), [("stopped/train_net", 3), ("finished/adversarial", 4)]
)
def test_resume_restores_all_weights_and_optimizer_state(restore_run, run_name, step_count):
    """Tensors are matched by value, so that their keys may change."""
    run_directory = restore_run(run_name)
    checkpoint = torch.load(get_last_checkpoint(run_directory))
    trainer = da_det.DomainAdaptiveTrainer(load_config(run_directory / "config.yaml"))
    trainer.resume_or_load(resume=True)
    assert trainer.start_iter == step_count
    trainer.checkpointer.save("resumed")
    restored_tensors = collect_tensor_bytes(torch.load(run_directory / "resumed.pth"))
    for key in ("model", "training", "trainer"):
        expected_tensors = collect_tensor_bytes(checkpoint[key])
        assert expected_tensors, key
        assert len(expected_tensors - restored_tensors) == 0, key


@pytest.mark.parametrize(
    ("version", "run_name", "command", "stage"),
    [
        ("0.3.0", "train_net", "train_net", "."),
        ("0.3.0", "adapt", "adapt", "adaptation"),
        ("0.4.0", "train_net", "train_net", "."),
        ("0.4.0", "adapt", "adapt", "adaptation"),
        ("0.4.0", "fold", "adapt", "folds/2"),
    ],
)
def test_stopped_run_resumes_at_its_last_step(version, restore_run, run_name, command, stage):
    run_directory = restore_run(f"stopped/{run_name}")
    stage_directory = run_directory / stage
    stopped_weights = read_weight_vector(get_last_checkpoint(stage_directory))
    stopped_metrics = (stage_directory / "metrics.json").read_text()
    finished_stages = {path: path.read_bytes() for path in run_directory.rglob("model_final.pth")}

    # A finished `adapt` deletes the checkpoints that are compared below.
    with patch("da_det.commands.pipeline.results.remove_stage_checkpoints"):
        summary = repeat_command(version, command, run_directory)

    assert summary["finished"]
    assert all(path.read_bytes() == content for path, content in finished_stages.items())
    metrics = (stage_directory / "metrics.json").read_text()
    assert metrics.startswith(stopped_metrics)
    if version == "0.4.0":  # These runs have an external teacher.
        assert "loss_outside_cls" in metrics.removeprefix(stopped_metrics)
    # Methods may change between releases, so the last step need only have the same direction.
    expected_directory = restore_run(f"finished/{command}") / stage
    expected_update = read_weight_vector(expected_directory / "model_final.pth") - stopped_weights
    actual_update = read_weight_vector(stage_directory / "model_final.pth") - stopped_weights
    assert (actual_update - expected_update).norm() < 0.75 * expected_update.norm()
    da_det.predict(run_directory, images="data/labelled", output="detections", draw=False)
    assert len(COCO("detections/predictions.json").anns) > 10


@for_each_version
def test_stopped_sweep_resumes_its_second_trial(version, restore_run):
    run_directory = restore_run("stopped/sweep")
    first_metrics = (run_directory / "trials/1/metrics.json").read_text()
    second_metrics = (run_directory / "trials/2/metrics.json").read_text()
    stopped_history = read_json(run_directory / "trials/2/summary.json")["history"]

    summary = repeat_command(version, "sweep", run_directory)

    assert [trial["status"] for trial in summary["trials"]] == ["finished", "finished"]
    assert (run_directory / "trials/1/metrics.json").read_text() == first_metrics
    assert (run_directory / "trials/2/metrics.json").read_text().startswith(second_metrics)
    history = read_json(run_directory / "trials/2/summary.json")["history"]
    assert [row["step"] for row in history] == [row["step"] for row in stopped_history] + [4]
    da_det.predict(run_directory, images="data/labelled", output="detections", draw=False)
    assert len(COCO("detections/predictions.json").anns) > 10
