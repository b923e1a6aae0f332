import os
import runpy
import signal
import sys
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from detectron2.engine import default_argument_parser
from detectron2.utils import comm
from helpers import ROOT
from torch.torch_version import TorchVersion

from da_det.engine import launch
from da_det.engine.signals import handle_stop_signals
from da_det.errors import SetupError, TrainingDivergedError, TrainingInterrupted

pytestmark = pytest.mark.usefixtures("forked")


def describe_process_group():
    return dist.get_backend(), comm.all_gather(comm.get_local_rank()), comm.get_rank()


def diverge_on_rank_1():
    if comm.get_rank() == 1:
        raise TrainingDivergedError("The loss is nan.")
    comm.synchronize()


def interrupt_parent_and_save(directory):
    received_signals = []
    with handle_stop_signals(received_signals.append):
        comm.synchronize()
        if comm.get_rank() == 1:
            os.kill(os.getppid(), signal.SIGINT)
        while not received_signals:
            time.sleep(0.01)
    (directory / f"saved{comm.get_rank()}").touch()
    sys.exit(128 + received_signals[0])


def raise_error(error):
    raise error


def test_cpu_processes_use_gloo_and_return_result_of_rank_0(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert launch.spawn_process_group(describe_process_group, 2, "cpu") == ("gloo", [0, 1], 0)
    with pytest.raises(SetupError, match="2 processes need a GPU each, but there are 1"):
        launch.spawn_process_group(describe_process_group, 2, "cuda")


def test_error_in_any_process_is_raised_in_caller():
    with pytest.raises(TrainingDivergedError, match="The loss is nan"):
        launch.spawn_process_group(diverge_on_rank_1, 2, "cpu")


def test_error_takes_priority_over_interruption_of_other_process():
    errors = TrainingInterrupted(143), SetupError("The disk is full.")
    with pytest.raises(SetupError, match="The disk is full"):
        launch.spawn_independent_processes([partial(raise_error, error) for error in errors], "cpu")


def test_unpicklable_function_raises():
    with pytest.raises(SetupError, match=r"cannot be sent to the other processes.*lock"):
        launch.spawn_process_group(partial(print, threading.Lock()), 2, "cpu")


def test_sigint_lets_every_process_save(tmp_path):
    with pytest.raises(TrainingInterrupted) as error_info:
        launch.spawn_process_group(partial(interrupt_parent_and_save, tmp_path), 2, "cpu")
    assert error_info.value.code == 128 + signal.SIGINT
    assert len(list(tmp_path.glob("saved*"))) == 2


@pytest.mark.parametrize(
    ("config_text", "overrides", "expected"),
    [
        ("MODEL: {MASK_ON: true}", [], "cuda"),
        ("MODEL: {DEVICE: cpu}", [], "cpu"),
        ("MODEL: {DEVICE: cpu}", ["MODEL.DEVICE", "cuda"], "cuda"),
        ("MODEL: {DEVICE: cuda}", ["SEED", "1", "MODEL.DEVICE", "cpu"], "cpu"),
        ("train = dict(", ["train.device=cpu"], "cpu"),
    ],
)
def test_config_selects_device_type_if_gpus_exist(
    config_text, overrides, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    path = tmp_path / "config.yaml"
    path.write_text(config_text)
    args = default_argument_parser().parse_args(["--config-file", str(path), *overrides])
    assert launch.choose_device_type(args) == expected


def test_several_machines_need_dist_url():
    args = default_argument_parser().parse_args(["--num-machines", "2", "--dist-url", "auto"])
    with pytest.raises(SystemExit, match="error: --dist-url auto is for one machine"):
        launch.launch(print, args)


def test_import_requires_pytorch_2_6(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.5.1+cu121"))
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.6 or newer, but this is 2\.5\.1"):
        runpy.run_path(str(ROOT / "da_det/__init__.py"))
    for version in ("2.6.0a0+git1", "2.10.0"):
        monkeypatch.setattr(torch, "__version__", TorchVersion(version))
        runpy.run_path(str(ROOT / "da_det/__init__.py"))
