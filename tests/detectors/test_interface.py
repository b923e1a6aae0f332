import gc
import weakref

import pytest
import torch
from helpers import build_tiny_model, make_mapped_record, make_tiny_config

from da_det import Detector, SetupError
from da_det.detectors import resolve_speedups


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, True) for name in ("loss_box_reg", "loss_box_reg_stage0", "bbox_regression")),
        *((name, True) for name in ("loss_rpn_loc", "loss_giou", "loss/bbox.0", "IoU")),
        *((name, False) for name in ("loss_local_alignment", "loss_locality", "loss_boxer")),
        *((name, False) for name in ("loss_cls", "loss_objectness", "loss_piousness")),
    ],
)
def test_a_box_loss_is_recognised_by_a_whole_word(name, expected):
    assert Detector(torch.nn.Identity()).is_box_loss(name) == expected


@pytest.mark.parametrize(
    ("device", "setting", "expected"),
    [("cpu", None, True), ("cuda", None, False), ("cuda:1", True, True), ("cpu", False, False)],
)
def test_modules_are_replaced_by_default_only_on_a_cpu(device, setting, expected):
    # The model is built for `device`, and not moved to it.
    model = build_tiny_model(
        make_tiny_config("fpn", "MODEL.DEVICE", device, "DA.SPEEDUPS", setting)
    )
    packages = {type(module).__module__ for module in model.modules()}
    assert any(".optimized." in package for package in packages) == expected


@pytest.mark.parametrize("has_gpu", [False, True])
def test_without_a_config_the_default_assumes_the_gpu_if_there_is_one(has_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert resolve_speedups(None) == (not has_gpu)


def test_an_invalid_speedups_setting_raises_an_error():
    with pytest.raises(SetupError, match=r"DA\.SPEEDUPS must be True, False or None; got 'yes'"):
        resolve_speedups("yes")


def test_a_forward_pass_and_a_frozen_copy_are_freed_without_garbage_collection(storage):
    detector = build_tiny_model(make_tiny_config("fpn")).detector
    gc.disable()
    try:
        forward_pass = detector.run([make_mapped_record(), make_mapped_record(domain=1)], 4)
        assert len(forward_pass.rois.boxes) == 8
        references = [weakref.ref(forward_pass), weakref.ref(detector.make_frozen_copy().model)]
        del forward_pass
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
