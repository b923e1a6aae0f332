import pytest
import torch
from detectron2.structures import Boxes
from helpers import (
    ARCHITECTURES,
    build_tiny_model,
    call_with_seed,
    make_mapped_record,
    make_tiny_config,
    run_training,
)
from torch.testing import assert_close

from da_det.detectors import meta_architecture
from da_det.detectors.optimized.speedups import has_exact_roi_pooling
from da_det.engine.step import get_amp_dtype

DEFORMABLE = (
    "MODEL.RESNETS.DEPTH",
    50,
    "MODEL.RESNETS.DEFORM_ON_PER_STAGE",
    [False, True, False, False],
)
ARCHITECTURES = [name for name in ARCHITECTURES if name != "vgg"]  # too slow when emulated


def build_precision_pair(architecture, *overrides):
    """Return two models with the same weights, in float32 and in bfloat16."""
    float32_model, bfloat16_model = (
        build_tiny_model(make_tiny_config(architecture, "DA.BFLOAT16", value, *overrides))
        for value in (False, True)
    )
    bfloat16_model.load_state_dict(float32_model.state_dict())
    return float32_model, bfloat16_model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_layers_run_in_bfloat16_while_losses_and_detections_stay_float32(architecture, storage):
    float32_model, bfloat16_model = build_precision_pair(
        architecture, "DA.METHODS", ["da_faster", "maf"]
    )
    batch = [make_mapped_record(), make_mapped_record(domain=1)]
    feature_dtypes = set()
    bfloat16_model.backbone.register_forward_hook(
        lambda _, __, outputs: feature_dtypes.update(output.dtype for output in outputs.values())
    )
    expected = call_with_seed(float32_model, batch)
    actual = call_with_seed(bfloat16_model, batch)
    assert feature_dtypes == {torch.bfloat16}
    assert {loss.dtype for loss in actual.values()} == {torch.float32}
    for name in ("loss_rpn_cls", "loss_rpn_loc"):  # the RoIs differ where two proposals swap ranks
        assert_close(actual[name], expected[name], rtol=0.02, atol=0)
    sum(actual.values()).backward()
    assert all(
        parameter.grad.isfinite().all()
        for parameter in bfloat16_model.parameters()
        if parameter.requires_grad
    )

    with torch.no_grad():
        actual = bfloat16_model.eval()(batch[:1])[0]["instances"]
    assert len(actual) and actual.scores.dtype == actual.pred_boxes.tensor.dtype == torch.float32


def test_the_heads_outputs_are_not_rounded_to_bfloat16():
    _, model = build_precision_pair("fpn")
    with torch.no_grad(), model.eval().detector.autocast():
        forward_pass = model.detector.run([make_mapped_record(domain=1)])
        rois = forward_pass.rois
        outputs = [forward_pass.proposals[0].objectness_logits, rois.logits, rois.deltas]
    assert all((output != output.bfloat16()).float().mean() > 0.9 for output in outputs)


@pytest.mark.parametrize("pooler_type", ["ROIAlignV2", "ROIPool"])
def test_pooling_does_not_move_boxes_far_from_the_origin(pooler_type):
    float32_model, bfloat16_model = build_precision_pair(
        "c4", "MODEL.ROI_BOX_HEAD.POOLER_TYPE", pooler_type
    )
    feature = torch.randn(1, 4, 4, 128).bfloat16()
    boxes = [Boxes(torch.tensor([[1931.0, 3.0, 1987.0, 51.0]]))]  # bfloat16 steps by 8 here
    with bfloat16_model.detector.autocast():
        actual = bfloat16_model.roi_heads.pooler([feature], boxes)
    assert_close(
        actual.float(), float32_model.roi_heads.pooler([feature.float()], boxes), atol=0.02, rtol=0
    )


@pytest.mark.parametrize(
    ("has_bfloat16", "overrides", "expected"),
    [
        (True, (), True),
        (False, (), False),
        (True, ("DA.SPEEDUPS", False), False),
        (True, ("MODEL.ROI_HEADS.NAME", "ViewingHeads"), False),
        (True, DEFORMABLE, False),
    ],
)
def test_bfloat16_is_the_default_only_for_known_modules_on_a_cpu_that_supports_it(
    has_bfloat16, overrides, expected, monkeypatch
):
    monkeypatch.setattr(meta_architecture, "has_fast_bfloat16", lambda: has_bfloat16)
    model = build_tiny_model(make_tiny_config("fpn", "DA.BFLOAT16", None, *overrides))
    assert model.detector.uses_bfloat16 == expected


def test_a_config_made_for_amp_trains_on_a_cpu_and_saves_float32(run_config):
    weights = run_training(run_config("SOLVER.AMP.ENABLED", True, "DA.BFLOAT16", True))["model"]
    assert {value.dtype for value in weights.values()} == {torch.float32}


@pytest.mark.parametrize(("speedups", "expected"), [(True, torch.bfloat16), (False, torch.float16)])
def test_amp_is_bfloat16_only_where_it_cannot_move_the_rois(speedups, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    model = build_tiny_model(make_tiny_config("fpn", "DA.SPEEDUPS", speedups))
    assert get_amp_dtype(torch.device("cuda"), has_exact_roi_pooling(model)) == expected
