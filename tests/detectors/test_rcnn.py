import math

import pytest
import torch
from helpers import (
    ARCHITECTURES,
    build_model_pair,
    build_tiny_model,
    call_with_seed,
    make_mapped_record,
    make_tiny_config,
)
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("storage")
STOCK_OVERRIDES = ("DA.METHODS", [], "DA.SPEEDUPS", False)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_detection_losses_equal_those_of_detectron2_on_the_source_images(architecture):
    reference_model, model = build_model_pair(make_tiny_config(architecture, *STOCK_OVERRIDES))
    source = [make_mapped_record(), make_mapped_record()]
    batch = [make_mapped_record(domain=1), source[0], make_mapped_record(domain=2), source[1]]
    forward_pass = call_with_seed(model.detector.run, batch)
    assert_close(forward_pass.losses, call_with_seed(reference_model, source))
    assert forward_pass.domains.tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_forward_pass_has_the_shapes_of_its_layout(architecture):
    detector = build_tiny_model(make_tiny_config(architecture)).detector
    forward_pass = detector.run([make_mapped_record(), make_mapped_record(domain=1)], 5)
    layout = forward_pass.layout
    for name, spec in layout.features.items():
        if spec.trainable:
            size = (math.ceil(64 / spec.stride), math.ceil(96 / spec.stride))
            assert forward_pass.features[name].shape == (2, spec.channels, *size)
            assert forward_pass.features[name].requires_grad
    rois = forward_pass.rois
    assert rois.image.tolist() == [0] * 5 + [1] * 5
    assert rois.is_target.tolist() == [False] * 5 + [True] * 5
    assert rois.features.shape == (10, layout.roi_channels)
    assert rois.logits.shape[1] + rois.deltas.shape[1] == layout.roi_outputs


def test_the_backbone_runs_once_and_hooks_and_modes_are_restored():
    model = build_tiny_model(make_tiny_config("cascade", "DA.METHODS", ["maf"]))
    batch_sizes = []
    with model.backbone.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0]))):
        model([make_mapped_record(), make_mapped_record(domain=1)])
    assert batch_sizes == [2]
    assert all(module.training and not module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("architecture", ["fpn", "c4", "cascade"])
def test_rois_depend_on_neither_the_domain_nor_the_labels(architecture):
    detector = build_tiny_model(make_tiny_config(architecture)).detector
    source = make_mapped_record()
    target = {"image": source["image"], "domain": 1}
    relabelled = make_mapped_record(boxes=[(50, 30, 90, 60)]) | {"image": source["image"]}
    rois = detector.run([source, target], 8).rois
    relabelled_rois = detector.run([relabelled, target], 8).rois
    assert torch.equal(rois.boxes, relabelled_rois.boxes)
    assert torch.equal(rois.features, relabelled_rois.features)
    assert_close(rois.boxes[8:], rois.boxes[:8], atol=1e-3, rtol=0)
    assert_close(rois.features[8:], rois.features[:8], atol=1e-3, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("architecture", ["fpn", "c4", "cascade"])
def test_roi_probabilities_equal_the_scores_of_detectron2(architecture):
    keep_all = ("MODEL.ROI_HEADS.NMS_THRESH_TEST", 1.0, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0)
    reference_model, model = build_model_pair(
        make_tiny_config(architecture, *STOCK_OVERRIDES, *keep_all)
    )
    batch = [make_mapped_record(domain=1)]
    expected = reference_model.eval().inference(batch, do_postprocess=False)[0].scores
    actual = model.eval().detector.run(batch).rois.logits.softmax(1)[:, :-1]
    assert_close(actual.flatten().sort(descending=True).values, expected)


def test_valid_masks_cover_each_image_and_no_padding():
    detector = build_tiny_model(make_tiny_config("fpn")).detector
    forward_pass = detector.run([make_mapped_record(64, 96), make_mapped_record(33, 40, domain=1)])
    is_valid = forward_pass.valid("p3")
    assert is_valid[0].all()
    assert is_valid[1, :5, :5].all()
    assert is_valid[1].sum() == 25


def test_a_batch_without_boxes_or_proposals_gives_finite_losses():
    model = build_tiny_model(make_tiny_config("fpn", "DA.METHODS", ["da_faster", "maf"]))
    model.proposal_generator.min_box_size = 1000
    losses = model([make_mapped_record(boxes=()), make_mapped_record(domain=1)])
    total_loss = sum(losses.values())
    total_loss.backward()
    assert total_loss.isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in model.methods.parameters())
