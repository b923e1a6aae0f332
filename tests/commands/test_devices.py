"""`adapt` and `sweep` on several processes, and within a limit on memory."""

import gc
import json
import os
import signal
from pathlib import Path

import pytest
import torch
from command_helpers import (
    assert_same_weights,
    call_before_each_step,
    fix_timings,
    get_adapted_path,
    read_json,
)
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.utils import comm
from helpers import make_tiny_config, run_python, write_config

import da_det
from da_det import SetupError
from da_det.config import override_config
from da_det.engine.devices import count_devices
from da_det.errors import OutOfMemoryError, TrainingInterrupted


@pytest.fixture
def arguments(shapes, tmp_path):
    """Those of a very short run. Its config scores no model, as that of a run directory may."""
    cfg = make_tiny_config("fpn", "DA.SELECTION.PERIOD", 0, "DA.SURVEY.IMAGES", 1, "DA.TILE", 0)
    return {
        "config": str(write_config(cfg, tmp_path)),
        "weights": shapes.weights,
        "source": shapes.source,
        "target": shapes.target_directory,
        "output": str(tmp_path / "run"),
        "steps": 2,
    }


@pytest.mark.slow
def test_two_processes_resume_to_the_same_weights(trained, tmp_path, forked, monkeypatch, capfd):
    arguments = trained | {"output": tmp_path / "run", "steps": 2}
    arguments["overrides"] = [*trained["overrides"], "DA.SELECTION.IMAGES", 8]
    fix_timings(monkeypatch)
    expected = da_det.adapt(**arguments | {"output": tmp_path / "uninterrupted"}, devices=2)
    assert (expected["verdict"], expected["evidence"]["images"]) == ("inconclusive", 8)
    assert expected["plan"]["Adapt"].startswith("2 steps of 8 images at AdamW rate 0.000212")
    assert expected["plan"]["Devices"] == "2 x cpu, each with 4 images a step"
    assert "--devices 2" in expected["command"]
    assert capfd.readouterr().err.count("Adapting: step 2 of 2") == 1
    assert (tmp_path / "uninterrupted/log.txt").read_text().count("Starting training") == 1

    def interrupt(trainer):
        if comm.get_world_size() == 1:
            raise InterruptedError(
                f"{trainer.cfg.SOLVER.IMS_PER_BATCH} / {trainer.cfg.DA.ACCUMULATE}"
            )
        if comm.get_rank() and (trainer.start_iter, trainer.iter) == (0, 1):
            os.kill(os.getpid(), signal.SIGKILL)

    call_before_each_step(monkeypatch, interrupt)
    with pytest.raises(SetupError, match="SIGKILL"):
        da_det.adapt(**arguments, devices=2)
    with pytest.raises(SetupError, match="1, 2, 4"):
        da_det.adapt(**arguments, devices=3)
    with pytest.raises(InterruptedError, match="8 / 2"):  # the same batch, in two parts
        da_det.adapt(**arguments, devices=1)
    assert "planned for 2 device(s) and resumes with 1" in capfd.readouterr().err
    actual = da_det.adapt(**arguments, devices=2)
    assert actual["evidence"] == expected["evidence"]
    assert_same_weights(get_adapted_path(actual), get_adapted_path(expected))


@pytest.mark.slow
def test_parallel_trials_resume_to_the_weights_of_sequential_ones(
    trained, tmp_path, forked, monkeypatch
):
    fix_timings(monkeypatch)
    arguments = trained | {"output": tmp_path / "run", "steps": 2}
    arguments["search"] = {"SOLVER.BASE_LR": [0.001, 0.002]}
    expected = da_det.sweep(**arguments | {"output": tmp_path / "sequential"})

    def terminate_second_trial(trainer):
        Path(trainer.cfg.OUTPUT_DIR, "pid").write_text(str(os.getpid()))
        if trainer.iter == 0 and trainer.cfg.SOLVER.BASE_LR == 0.002:
            os.kill(os.getpid(), signal.SIGTERM)

    call_before_each_step(monkeypatch, terminate_second_trial)
    with pytest.raises(TrainingInterrupted):
        da_det.sweep(**arguments, devices=2)
    assert len({path.read_text() for path in tmp_path.glob("run/trials/*/pid")}) == 2
    assert [path.parent.name for path in tmp_path.glob("run/trials/*/trial.json")] == ["1"]
    actual = da_det.sweep(**arguments, devices=2)
    assert actual["trials"] == expected["trials"]
    assert_same_weights(get_adapted_path(actual), get_adapted_path(expected))


UNGUARDED_SCRIPT = """
import json, sys
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import load_coco_json
import da_det
from da_det.engine import step_timing

print("the script runs")
arguments = json.loads(sys.argv[1])
path = arguments["source"]
read = lambda: print("the dataset is read") or load_coco_json(path, path[:-5], "custom")
DatasetCatalog.register("custom", read)
da_det.VALIDATORS.register("custom")(lambda outputs: 7.0)
step_timing.measure_timings = lambda *_: step_timing.Timings(0.1, 1.0, 0.0)
print(da_det.adapt(**arguments | {"source": "custom"})["history"][-1]["selection_score"])
"""


@pytest.mark.slow
def test_new_processes_get_what_a_script_without_a_main_guard_has_registered(arguments, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    (tmp_path / "plugin.py").write_text("print('the module is imported')")
    arguments |= {"steps": 1, "devices": 2, "imports": [str(tmp_path / "plugin.py")]}
    arguments["overrides"] = ["DA.SELECTION.VALIDATOR", "custom"]
    process = run_python(tmp_path / "script.py", json.dumps(arguments), fresh=True)
    assert process.stdout == "the script runs\nthe module is imported\nthe dataset is read\n7.0\n"
    assert process.stderr.count("the module is imported") == 4  # for the timing and the stage
    assert "the script runs" not in process.stderr and "the dataset is read" not in process.stderr


def test_the_default_is_as_many_gpus_as_can_share_the_batch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert [count_devices(device, None) for device in ("cuda", "cuda:1", "cpu")] == [3, 1, 1]
    assert count_devices("cuda", None, 4) == 2
    for device, requested in (("cuda", 4), ("cuda:1", 2), ("cpu", 0)):
        with pytest.raises(SetupError, match="--devices"):
            count_devices(device, requested)


def limit_batch_size(monkeypatch, max_images):
    class LimitMemory(da_det.Method):
        def change_batch(self, batch):
            if len(batch) > max_images:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return batch

    monkeypatch.setitem(da_det.METHODS, "limit_memory", LimitMemory)
    return ["DA.METHODS", ["limit_memory"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"), [([], (4, 2, 0.002)), (["DA.ACCUMULATE", 1], (2, None, 0.001))]
)
def test_the_batch_is_fitted_to_the_memory(arguments, monkeypatch, overrides, expected):
    da_det.adapt(**arguments, overrides=[*overrides, *limit_batch_size(monkeypatch, 2)])
    settings = read_json(Path(arguments["output"], "plan.json"))["adaptation_stage"]["settings"]
    keys = ("SOLVER.IMS_PER_BATCH", "DA.ACCUMULATE", "SOLVER.BASE_LR")
    assert tuple(map(settings.get, keys)) == expected


def test_too_little_memory_for_any_batch_is_an_error(arguments, monkeypatch):
    with pytest.raises(OutOfMemoryError, match=r"smallest batch.*Lower INPUT.MIN_SIZE_TRAIN"):
        da_det.adapt(**arguments, overrides=limit_batch_size(monkeypatch, 1))


def test_sync_batch_norm_on_several_cpu_processes_is_an_error(run_config, monkeypatch):
    cfg = run_config("MODEL.RESNETS.NORM", "SyncBN")
    monkeypatch.setattr(comm, "get_world_size", lambda: 2)
    with pytest.raises(SetupError, match="SyncBN"):
        da_det.DomainAdaptiveTrainer(override_config(cfg, {"SOLVER.IMS_PER_BATCH": 4}))


def count_live_models():
    return sum(issubclass(type(x), RPN) for x in gc.get_objects())  # each model has one


@pytest.mark.slow
def test_a_sweep_frees_each_model_without_garbage_collection(arguments, monkeypatch):
    counts = {}
    call_before_each_step(
        monkeypatch,
        lambda trainer: counts.update({trainer.cfg.SOLVER.BASE_LR: count_live_models()}),
    )
    gc.collect()
    num_unrelated = count_live_models()
    gc.disable()
    try:
        da_det.sweep(**arguments | {"steps": 1}, search={"SOLVER.BASE_LR": [1e-3, 2e-3]})
        assert count_live_models() == num_unrelated
    finally:
        gc.enable()
    # The student, its teacher, and the initial model, which is scored after the first step.
    assert counts[1e-3] == counts[2e-3] == num_unrelated + 3
