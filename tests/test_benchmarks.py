"""The benchmarks of a step's cost on a GPU, as far as a CPU can run them."""

import json

import calls
import pytest
import torch
from helpers import (
    SELF_CONTAINED,
    build_tiny_model,
    make_mapped_record,
    make_tiny_config,
    run_python,
)

from da_det.domain_shift.types import Survey


@pytest.mark.slow
def test_a_default_step_rarely_synchronizes_and_makes_fewer_calls_than_stock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stock = calls.count_step_calls("stock", batch_size=4)
    default = calls.count_step_calls("default", batch_size=4)
    assert default.synchronizations.total() <= 30, default.synchronizations
    assert default.device_calls.total() <= 0.6 * stock.device_calls.total()


def test_the_counter_distinguishes_synchronizations_from_other_calls():
    x = torch.ones(4)  # like a weight, it counts as being on the GPU
    with calls.count_calls() as counter:
        on_host = torch.rand(3)
        on_host.sum().item(), on_host.tolist(), on_host[on_host > 0.5]
        on_host.to(x.device, non_blocking=True).exp(), x.view(2, 2)
        assert counter.synchronizations.total() == 0
        assert counter.device_calls.total() == 2  # the copy and `exp`
        x.sum().item(), x.tolist(), x.cpu(), x[x > 0], x[[0, 1]], x.nonzero(), bool(x[0])
        on_host.to(x.device), x.new_tensor([1]), torch.tensor([1], device=x.device)
        assert not counter.mixed_device_calls
        x[:3] + on_host
    assert counter.synchronizations.total() == 10
    assert counter.mixed_device_calls.total() == 1


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_toy_size(tmp_path):
    options = ["--toy", "--images", 2, "--rounds", 1, "--modules", "rpn", "--output", tmp_path]
    run_python("benchmarks/gpu.py", *options, "--parts", "steps", "modules")
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert {row["method"] for row in results["steps"]} == {"stock", "da_faster", "default"}
    assert all(row["ratio"] > 0 for row in results["steps"])
    assert [row["module"] for row in results["modules"]] == ["rpn", "none"]


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        *((name, ()) for name in ("fpn", "mask", "cascade", "c4")),
        ("fpn", ("DA.MEAN_TEACHER.SOFT", True, "DA.MEAN_TEACHER.ZOOM", 1.0)),
        ("fpn", ("DA.MEAN_TEACHER.MASK_PATCHES", True, "MODEL.RPN.BOUNDARY_THRESH", 0)),
    ],
)
def test_no_call_mixes_host_and_gpu_tensors(architecture, overrides, storage):
    cfg = make_tiny_config(architecture, "DA.METHODS", SELF_CONTAINED, *overrides)
    model = build_tiny_model(cfg)
    model.prepare(Survey(source_labels_per_image=2, small_object_size=10, missing_classes=[2]))
    source_records = [make_mapped_record(), make_mapped_record(boxes=())]
    target_records = [make_mapped_record(domain=1), make_mapped_record(56, 72, domain=1)]
    batch = calls.mark_as_host(source_records + target_records)
    if architecture != "mask":  # copy_paste skips images with masks
        for record in source_records:
            record["instances"].remove("gt_masks")
    with calls.count_calls() as counter:
        sum(model(batch).values()).backward()
        model.after_step()
        with torch.no_grad():
            model.eval()(batch)
    assert not counter.mixed_device_calls
