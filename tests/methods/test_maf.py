import math

import pytest
import torch
from helpers import (
    build_tiny_model,
    compute_bce,
    compute_r1_penalty,
    compute_target_probability,
    make_batch,
    make_forward_pass,
    make_tiny_config,
    randomize_weights,
)
from torch.testing import assert_close

from da_det import SetupError
from da_det.methods.maf import MAF

pytestmark = pytest.mark.usefixtures("storage")

SIZES = [(24, 28), (17, 12), (20, 24)]
DOMAINS = [1, 0, 0]
ROI_IMAGES = [0, 0, 0, 1, 2]
FEATURE_MAPS = {"first": (3, 2), "second": (4, 4), "third": (5, 8)}


@pytest.fixture
def forward_pass():
    return make_forward_pass(FEATURE_MAPS, SIZES, DOMAINS, ROI_IMAGES)


def compute_reference_block_loss(discriminator, feature_map, stride):
    """Return the mean BCE over each image's complete cells of stride 8, and the penalty."""
    cell_size = 8 // stride
    if cell_size > 1:
        feature_map = discriminator.reduction(feature_map).clamp(min=0)
    cells = []
    domain_labels = []
    for index, (height, width) in enumerate(SIZES):
        for top in range(0, math.ceil(height / stride) - cell_size + 1, cell_size):
            for left in range(0, math.ceil(width / stride) - cell_size + 1, cell_size):
                cell = feature_map[index, :, top : top + cell_size, left : left + cell_size]
                cells.append(cell.flatten())
                domain_labels.append(DOMAINS[index])
    inputs = torch.stack(cells)
    probabilities = compute_target_probability(discriminator, inputs)
    loss = compute_bce(probabilities, torch.tensor(domain_labels)).mean()
    return loss, compute_r1_penalty(discriminator, inputs)


@pytest.mark.parametrize(("paper", "gradient_scale"), [(False, 30), (True, 1)])
def test_block_losses_and_gradients_match_formula(paper, gradient_scale, forward_pass):
    method = randomize_weights(MAF(layout=forward_pass.layout, lambd=0.2, paper=paper))
    losses = method.losses(forward_pass)
    for name, (_, stride) in FEATURE_MAPS.items():
        feature_map = forward_pass.features[name]
        discriminator = method.image[name]
        expected, penalty = compute_reference_block_loss(discriminator, feature_map, stride)
        assert_close(losses[f"loss_maf_{name}"], expected)
        leaves = [feature_map, *discriminator.parameters()]
        unreversed = torch.autograd.grad(expected + penalty, leaves)
        actual = torch.autograd.grad(losses[f"loss_maf_{name}"], leaves)
        assert_close(actual[0], -0.2 * unreversed[0])
        scaled = [gradient_scale * gradient for gradient in unreversed[1:]]
        assert_close(actual[1:], scaled, atol=1e-5 * gradient_scale, rtol=1e-4)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("aggregate", [False, True])
def test_instance_loss_and_gradients_match_formula(aggregate, weighted, forward_pass):
    method = MAF(layout=forward_pass.layout, aggregate=aggregate, weighted=weighted)
    randomize_weights(method)
    rois = forward_pass.rois
    leaves = [rois.features]
    inputs = rois.features
    if aggregate:
        leaves += [rois.logits, rois.deltas]
        inputs = torch.cat([rois.features, rois.logits.softmax(1), rois.deltas], 1)
    probabilities = compute_target_probability(method.instance, inputs)
    labels = torch.tensor(DOMAINS)[ROI_IMAGES]
    expected = compute_bce(probabilities, labels).mean()
    actual = method.losses(forward_pass)["loss_maf_instance"]
    assert_close(actual, expected)

    weights = 1
    if weighted:
        weights = torch.where(labels == 1, probabilities, 1 - probabilities).detach()[:, None]
    expected_gradients = [
        -0.3 * 0.1 * weights * gradient for gradient in torch.autograd.grad(expected, leaves)
    ]
    assert_close(torch.autograd.grad(actual, leaves), expected_gradients, atol=1e-8, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "overrides", "expected"),
    [
        ("vgg", (), {"vgg3", "vgg4", "vgg5", "instance"}),
        ("fpn", (), {"res3", "res4", "res5", "instance"}),
        ("c4", (), {"res3", "res4", "instance"}),
        ("fpn", ("DA.MAF.BLOCKS", []), {"instance"}),
        ("fpn", ("DA.MAF.BLOCKS", ["res5"], "DA.MAF.INSTANCE", False), {"res5"}),
    ],
)
def test_config_selects_discriminators(architecture, overrides, expected):
    model = build_tiny_model(make_tiny_config(architecture, "DA.METHODS", ["maf"], *overrides))
    losses = model(make_batch())
    assert {name.removeprefix("loss_maf_") for name in losses if "maf" in name} == expected


@pytest.mark.parametrize("override", [("DA.MAF.BLOCKS", ["res2"]), ("MODEL.BACKBONE.FREEZE_AT", 5)])
def test_frozen_block_raises(override):
    with pytest.raises(SetupError, match=r"res\d is frozen"):
        build_tiny_model(make_tiny_config("fpn", "DA.METHODS", ["maf"], *override))
