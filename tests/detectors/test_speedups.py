import copy
from itertools import chain

import pytest
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ROIAlignRotated
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import StandardRPNHead
from detectron2.structures import Boxes
from helpers import (
    ARCHITECTURES,
    build_model_pair,
    build_tiny_model,
    call_with_seed,
    make_mapped_record,
    make_tiny_config,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import box_convert

from da_det.detectors.optimized.convolution import FastConv2d
from da_det.detectors.optimized.rois import FastROIPooler
from da_det.detectors.optimized.rpn_head import SparseRPNHead
from da_det.detectors.optimized.speedups import has_only_known_modules


def copy_with_class(module, replacement_class):
    module = copy.deepcopy(module)
    module.__class__ = replacement_class
    return module


def assert_same_outputs_and_gradients(stock, optimized, run_module, leaves, gradient_fraction=1.0):
    """Compare two modules, when a random `gradient_fraction` of their outputs gets a gradient."""
    expected = run_module(stock)
    actual = run_module(optimized)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    grad_outputs = [
        torch.randn_like(y) * (torch.rand_like(y) < gradient_fraction) for y in expected
    ]
    gradients = [
        torch.autograd.grad(
            y, [*leaves, *module.parameters()], grad_outputs, materialize_grads=True
        )
        for module, y in ((optimized, actual), (stock, expected))
    ]
    for actual, expected in zip(*gradients, strict=True):
        assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max().clamp(min=1)


COORDINATES = st.floats(-40, 150, width=32)
SIZES = st.floats(0, 300, width=32)
XYWH_BOXES = st.tuples(COORDINATES, COORDINATES, SIZES, SIZES)


@given(
    st.lists(st.lists(XYWH_BOXES, max_size=5), min_size=2, max_size=2),
    st.sampled_from([0, 1, 2, 3]),
    st.sampled_from(["ROIAlign", "ROIAlignV2"]),
    st.sampled_from([[4], [4, 8, 16]]),
)
def test_pooler_matches_torchvision_for_any_box(boxes, sampling_ratio, pooler_type, strides):
    # The offset keeps samples off the map'stride border, where rounding decides if they count.
    tensors = [torch.tensor(rows).view(-1, 4) + 0.0137 for rows in boxes]
    boxes = [Boxes(box_convert(tensor, "xywh", "xyxy")) for tensor in tensors]
    feature_maps = [
        torch.randn(2, 3, 96 // stride, 128 // stride, requires_grad=True) for stride in strides
    ]
    stock = ROIPooler(
        (3, 3),
        [1 / stride for stride in strides],
        sampling_ratio,
        pooler_type,
        canonical_box_size=128,
    )
    assert_same_outputs_and_gradients(
        stock,
        copy_with_class(stock, FastROIPooler),
        lambda pool: [pool(feature_maps, boxes)],
        feature_maps,
    )


@pytest.mark.parametrize("gradient_fraction", [0.0, 0.02, 1.0])
def test_rpn_head_matches_stock_however_many_anchors_have_a_gradient(gradient_fraction):
    stock = StandardRPNHead(in_channels=8, num_anchors=3)
    for parameter in stock.parameters():
        parameter.data.normal_(0, 0.3)
    feature_maps = [torch.randn(2, 8, *size, requires_grad=True) for size in ((9, 7), (1, 2))]
    optimized = copy_with_class(stock, SparseRPNHead)
    assert_same_outputs_and_gradients(
        stock,
        optimized,
        lambda head: list(chain(*head(feature_maps))),
        feature_maps,
        gradient_fraction,
    )


@pytest.mark.parametrize("size", [4, 30])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_convolution_with_frozen_norm_matches_stock(size, bias, kernel, stride):
    norm = FrozenBatchNorm2d(64)
    for value in norm.buffers():
        value.uniform_(0.5, 2)
    stock = Conv2d(64, 64, kernel, stride, kernel // 2, bias=bias, norm=norm, activation=torch.tanh)
    x = torch.randn(2, 64, size, size, requires_grad=True)
    assert_same_outputs_and_gradients(
        stock, copy_with_class(stock, FastConv2d), lambda conv: [conv(x)], [x]
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_whole_model_has_stock_keys_losses_gradients_and_detections(architecture, storage):
    stock, optimized = build_model_pair(make_tiny_config(architecture, "DA.METHODS", []))
    assert {FastConv2d, FastROIPooler, SparseRPNHead} <= set(map(type, optimized.modules()))
    assert list(optimized.state_dict()) == list(stock.state_dict())

    batch = [make_mapped_record(), make_mapped_record(56, 72)]
    expected = call_with_seed(stock, batch)
    actual = call_with_seed(optimized, batch)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    for losses in (expected, actual):
        sum(losses.values()).backward()
    for (name, expected), actual in zip(
        stock.named_parameters(), optimized.parameters(), strict=True
    ):
        if expected.requires_grad:
            # A ReLU whose input is within rounding of 0 may be active in only one model.
            assert (actual.grad - expected.grad).norm() <= 1e-2 * expected.grad.norm() + 1e-7, name

    with torch.no_grad():
        expected, actual = (
            model.eval()(batch[:1])[0]["instances"][:5] for model in (stock, optimized)
        )
    assert len(actual) == 5
    assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)
    assert_close(actual.pred_boxes.tensor, expected.pred_boxes.tensor, atol=1e-2, rtol=0)


def test_a_users_module_gets_tensors_that_it_can_view(storage):
    model = build_tiny_model(
        make_tiny_config("fpn", "MODEL.ROI_HEADS.NAME", "ViewingHeads", "DA.METHODS", ["maf"])
    )
    model([make_mapped_record(), make_mapped_record(domain=1)])
    assert model.roi_heads.seen.shape == (2, 16 * 16 * 24)


def test_the_papers_roi_pool_keeps_the_optimized_convolutions():
    model = build_tiny_model(make_tiny_config("fpn", "MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIPool"))
    assert type(model.backbone.bottom_up.stem.conv1) is FastConv2d


@pytest.mark.parametrize("unknown_module", [torch.nn.LayerNorm(4), ROIAlignRotated(7, 1, 0)])
def test_a_module_is_known_by_its_type_and_not_by_its_package(unknown_module):
    model = build_tiny_model(make_tiny_config("fpn"), stock=True)
    assert has_only_known_modules(model)
    model.roi_heads.unknown_module = unknown_module
    assert not has_only_known_modules(model)
