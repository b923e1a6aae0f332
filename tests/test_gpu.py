"""Tests that need a CUDA device."""

import math

import pytest
import torch
from helpers import SELF_CONTAINED, read_metrics, run_training

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("speedups", [False, True])
@pytest.mark.parametrize("amp", [False, True])
def test_all_methods_train_select_and_resume(run_config, shapes, amp, speedups):
    overrides = ["MODEL.DEVICE", "cuda", "SOLVER.AMP.ENABLED", amp, "DA.SPEEDUPS", speedups]
    overrides += ["DA.METHODS", SELF_CONTAINED, "DATASETS.TEST", [shapes.test]]
    run_training(run_config(*overrides, "SOLVER.MAX_ITER", 5))
    cfg = run_config(*overrides, "SOLVER.MAX_ITER", 10)
    assert run_training(cfg, resume=True)["iteration"] == 9
    metrics = {name: value for row in read_metrics(cfg) for name, value in row.items()}
    assert all(math.isfinite(metrics[name]) for name in ("total_loss", "snd", "bbox/AP50"))
