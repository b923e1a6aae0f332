"""Runs that are killed, interrupted, out of disk space or memory, or started twice."""

import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from detectron2.engine import SimpleTrainer, hooks
from detectron2.solver import build_optimizer
from helpers import ALL_METHODS, read_metrics, run_training
from torch.testing import assert_close

from da_det import DomainAdaptiveTrainer, SetupError
from da_det.engine import run
from da_det.engine.writers import HistoryLimitHook
from da_det.errors import TrainingDivergedError, TrainingInterrupted

QUICK = ("SOLVER.IMS_PER_BATCH", 2, "DA.SELECTION.PERIOD", 0, "DA.DIVERGENCE.PERIOD", 0)


class SimulatedKill(BaseException):
    pass


def build_trainer(cfg, **callbacks):
    trainer = DomainAdaptiveTrainer(cfg)
    trainer.register_hooks([hooks.CallbackHook(**callbacks)])
    trainer.resume_or_load()
    return trainer


def read_weights(directory, name="model_final.pth"):
    """Return the evaluation weights and the training state."""
    checkpoint = torch.load(Path(directory, name), weights_only=True)
    return checkpoint["model"], checkpoint.get("training", {})


def assert_identical_weights(directory, expected_directory, name="model_final.pth"):
    expected = read_weights(expected_directory, name)
    assert_close(read_weights(directory, name), expected, atol=0, rtol=0)


def read_scores(cfg):
    return [(row["iteration"], row.get("snd"), row.get("bbox/AP")) for row in read_metrics(cfg)]


@pytest.mark.slow
def test_run_killed_before_each_write_is_bit_identical(run_config, shapes, tmp_path, monkeypatch):
    overrides = ("DA.METHODS", ALL_METHODS, "SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 2)
    overrides += (*QUICK, "DA.SELECTION.PERIOD", 1, "DA.SELECTION.VALIDATOR", "snd")
    overrides += ("SOLVER.STEPS", [3], "DATASETS.TEST", [shapes.test])
    cfg = run_config(*overrides, "SEED", -1)
    directory = tmp_path / "run"
    kill_points = ["teacher_boxes.pth", "model_start.pth", "model_best.pth", "model_adapted.pth"]
    kill_points += ["last_checkpoint", "model_0000003.pth", "model_final.pth", "summary.json"]
    replace = Path.replace

    def replace_or_kill(temporary_path, path):
        if kill_points and path.name == kill_points[0]:
            raise SimulatedKill(kill_points.pop(0))
        return replace(temporary_path, path)

    monkeypatch.setattr(Path, "replace", replace_or_kill)
    while kill_points:
        with pytest.raises(SimulatedKill):
            run.train(cfg, resume=True)
        with (directory / "metrics.json").open("a") as file:
            file.write('{"iteration": 0, "lo')
    run.train(cfg, resume=True)
    results = run.train(cfg, resume=True).test  # as after a kill during the final evaluation

    seed = torch.load(directory / "model_final.pth")["trainer"]["settings"]["SEED"]
    reference = tmp_path / "reference"
    reference_cfg = run_config(*overrides, "SEED", seed, "OUTPUT_DIR", str(reference))
    assert str(run.train(reference_cfg).test) == str(results)
    assert_identical_weights(directory, reference)
    assert_identical_weights(directory, reference, "model_best.pth")
    assert read_scores(cfg) == read_scores(reference_cfg)
    assert not list(directory.glob(".*"))
    assert (directory / "summary.json").read_text() == (reference / "summary.json").read_text()


def test_initial_weights_are_not_overwritten(run_config, shapes, tmp_path):
    path = shutil.copy(shapes.weights, tmp_path / "model_best.pth")
    with pytest.raises(SetupError, match=r"would replace its own MODEL\.WEIGHTS"):
        run_training(run_config("MODEL.WEIGHTS", str(path), "OUTPUT_DIR", str(tmp_path)))
    assert path.read_bytes() == Path(shapes.weights).read_bytes()


def test_full_disk_or_truncated_file_falls_back_to_previous_checkpoint(run_config, tmp_path):
    overrides = (*QUICK, "SOLVER.CHECKPOINT_PERIOD", 1)
    run_training(run_config(*overrides, "OUTPUT_DIR", str(tmp_path / "reference")))
    cfg = run_config(*overrides)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(trainer):
        if trainer.iter == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))

    try:
        with pytest.raises(SetupError, match=r"model_0000002.pth. If the disk is full"):
            build_trainer(cfg, before_step=limit_file_size).train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert build_trainer(cfg).start_iter == 2
    os.truncate(tmp_path / "run" / "model_0000001.pth", 50_000)
    assert build_trainer(cfg).start_iter == 1
    run_training(cfg, resume=True)
    assert_identical_weights(tmp_path / "run", tmp_path / "reference")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a signal terminates the workers")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_trainer_and_worker_saves_current_step(run_config, signal_number):
    cfg = run_config(*QUICK, "DATALOADER.NUM_WORKERS", 1)
    other_children = set(multiprocessing.active_children())
    previous_handler = signal.getsignal(signal_number)

    def send_signal(trainer):
        if trainer.iter == 1:
            (worker,) = set(multiprocessing.active_children()) - other_children
            command = f"kill -{signal_number:d} {worker.pid} {os.getpid()}"
            subprocess.run(command, shell=True, check=True)
            worker.join(0.3)
            assert worker.is_alive()

    with pytest.raises(TrainingInterrupted) as error_info:
        build_trainer(cfg, before_step=send_signal).train()
    assert error_info.value.code == 128 + signal_number
    assert signal.getsignal(signal_number) is previous_handler
    assert set(multiprocessing.active_children()) <= other_children
    assert Path(cfg.OUTPUT_DIR, "last_checkpoint").read_text() == "model_0000001.pth"


def test_two_runs_cannot_share_output_directory(run_config):
    cfg = run_config(*QUICK, "SOLVER.MAX_ITER", 1)
    errors = []

    def start_second_run(_trainer):
        with ThreadPoolExecutor() as pool:
            errors.append(pool.submit(run.train, cfg, True).exception())

    build_trainer(cfg, before_step=start_second_run).train()
    assert isinstance(errors[0], SetupError)
    assert "Another run is using" in str(errors[0])


def test_rejected_resume_modifies_no_file(run_config, shapes, tmp_path):
    run_training(run_config(*QUICK, "SOLVER.MAX_ITER", 2))
    paths = [tmp_path / "run" / name for name in ("config.yaml", "metrics.json", "model_final.pth")]
    expected = [path.read_bytes() for path in paths]
    for override, message in (
        (("SOLVER.BASE_LR", 0.5), r"SOLVER.BASE_LR was 0.0025 and is 0.5"),
        (("DA.SELECTION.LABELLED", shapes.test), r"DA.SELECTION.LABELLED was empty and is /"),
        (("SOLVER.MAX_ITER", 1), "has taken 2 steps"),
    ):
        with pytest.raises(SetupError, match=message):
            run.train(run_config(*QUICK, *override), resume=True)
    assert [path.read_bytes() for path in paths] == expected


def test_checkpoint_of_detectron2_optimizer_resumes(run_config, tmp_path):
    class StockOptimizerTrainer(DomainAdaptiveTrainer):
        build_optimizer = staticmethod(build_optimizer)

        def state_dict(self):
            state = super().state_dict()
            del state["settings"]
            return state | {"_trainer": SimpleTrainer.state_dict(self._trainer)}

    trainer = StockOptimizerTrainer(run_config(*QUICK, "SOLVER.CHECKPOINT_PERIOD", 2))
    trainer.resume_or_load()
    trainer.train()
    expected = read_weights(tmp_path / "run")
    (tmp_path / "run" / "last_checkpoint").write_text("model_0000001.pth")
    run_training(run_config(*QUICK, "SOLVER.AMP.ENABLED", True), resume=True)  # no effect on a CPU
    assert_close(read_weights(tmp_path / "run"), expected, atol=1e-6, rtol=0)


def test_diverged_run_saves_finite_weights_and_skips_evaluation(run_config, shapes):
    cfg = run_config(
        *(*QUICK, "SOLVER.BASE_LR", 1e12, "SOLVER.MAX_ITER", 2, "SOLVER.CHECKPOINT_PERIOD", 1),
        *("DATASETS.TEST", [shapes.test]),
    )
    message = r"iteration 1: .*loss_.*BASE_LR.*model_before_divergence"
    with pytest.raises(TrainingDivergedError, match=message):
        run_training(cfg)
    assert Path(cfg.OUTPUT_DIR, "last_checkpoint").read_text() == "model_0000000.pth"
    actual, _ = read_weights(cfg.OUTPUT_DIR, "model_before_divergence.pth")
    expected, _ = read_weights(cfg.OUTPUT_DIR, "model_0000000.pth")
    assert_close(actual, expected, atol=0, rtol=0)
    assert not any("bbox/AP" in row for row in read_metrics(cfg))


@pytest.mark.parametrize(
    ("is_training", "config_key"), [(True, "DA.ACCUMULATE"), (False, "INPUT.MIN_SIZE_TEST")]
)
def test_out_of_memory_error_names_config_key(run_config, is_training, config_key):
    def allocate_too_much(backbone, _inputs):
        if backbone.training == is_training:
            torch.empty(2**60, dtype=torch.uint8)

    trainer = build_trainer(run_config("DA.METHODS", ["restyle"], "DA.SURVEY.IMAGES", 0))
    trainer.model.backbone.register_forward_pre_hook(allocate_too_much)
    with pytest.raises(SetupError, match=f"Out of memory.*{config_key}"):
        trainer.train()


def test_scalar_history_is_bounded(storage):
    for value in range(1500):
        storage.put_scalar("loss", value)
    hook = HistoryLimitHook()
    hook.trainer = SimpleNamespace(storage=storage)
    hook.after_step()
    assert [value for value, _ in storage.history("loss").values()] == list(range(500, 1500))
