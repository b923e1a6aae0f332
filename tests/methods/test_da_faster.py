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
from da_det.methods.da_faster import DAFaster

pytestmark = pytest.mark.usefixtures("storage")

# Unequal sizes, unsorted domains, and unequal numbers of RoIs, with none for one image.
SIZES = [(16, 24), (9, 12), (13, 24), (16, 7)]
DOMAINS = [1, 0, 1, 0]
ROI_IMAGES = [0, 0, 0, 1, 3, 3]
FEATURE_MAPS = {"fine": (5, 4), "coarse": (6, 8)}
IMAGE_LOSSES = {f"loss_da_image_p{level}" for level in range(2, 7)}


@pytest.fixture
def forward_pass():
    return make_forward_pass(FEATURE_MAPS, SIZES, DOMAINS, ROI_IMAGES)


def compute_reference_losses(method, forward_pass):
    """Return L_img by level, L_ins, L_cst and the penalty, element by element, with no reversal."""
    roi_features = forward_pass.rois.features
    roi_probabilities = compute_target_probability(method.instance, roi_features)
    instance_loss = compute_bce(roi_probabilities, torch.tensor(DOMAINS)[ROI_IMAGES]).mean()
    penalty = compute_r1_penalty(method.instance, roi_features)
    image_losses = {}
    consistency_loss = 0
    for name, (_, stride) in FEATURE_MAPS.items():
        locations = [
            (index, row, column)
            for index, (height, width) in enumerate(SIZES)
            for row in range(math.ceil(height / stride))
            for column in range(math.ceil(width / stride))
        ]
        feature_map = forward_pass.features[name]
        inputs = torch.stack(
            [feature_map[index, :, row, column] for index, row, column in locations]
        )
        probabilities = compute_target_probability(method.image[name], inputs)
        penalty += compute_r1_penalty(method.image[name], inputs)
        image_index = torch.tensor(locations)[:, 0]
        image_losses[name] = compute_bce(probabilities, torch.tensor(DOMAINS)[image_index]).mean()
        distances = [
            (probabilities[image_index == index].mean() - roi_probability).abs()
            for index, roi_probability in zip(ROI_IMAGES, roi_probabilities, strict=True)
        ]
        consistency_loss += sum(distances) / len(distances) / len(FEATURE_MAPS)
    return image_losses, instance_loss, consistency_loss, penalty


def compute_gradients(loss, leaves):
    return torch.autograd.grad(loss, leaves, retain_graph=True)


@pytest.mark.parametrize(("paper", "gradient_scale"), [(False, 30), (True, 1)])
def test_losses_and_gradients_match_formula(paper, gradient_scale, forward_pass):
    method = randomize_weights(DAFaster(layout=forward_pass.layout, lambd=0.3, paper=paper))
    losses = method.losses(forward_pass)
    image_losses, instance, consistency, penalty = compute_reference_losses(method, forward_pass)
    expected = {f"loss_da_image_{name}": loss for name, loss in image_losses.items()}
    expected |= {"loss_da_instance": instance, "loss_da_consistency": consistency}
    assert_close(losses, expected)

    total_loss = sum(losses.values())
    adversarial = sum(image_losses.values()) + instance
    features = [*forward_pass.features.values(), forward_pass.rois.features]
    assert_close(
        compute_gradients(total_loss, features),
        compute_gradients(0.3 * (consistency - adversarial), features),
    )
    weights = list(method.parameters())
    assert_close(
        compute_gradients(total_loss, weights),
        compute_gradients(gradient_scale * (adversarial + 0.3 * consistency + penalty), weights),
        atol=1e-5 * gradient_scale,
        rtol=1e-4,
    )


def test_padding_affects_no_loss_and_gets_no_gradient(forward_pass):
    method = randomize_weights(DAFaster(layout=forward_pass.layout))
    feature_map = forward_pass.features["fine"]
    expected = method.losses(forward_pass)
    feature_map.data[1, :, 3:] = 1e6
    feature_map.data[1, :, :, 3:] = 1e6
    actual = method.losses(forward_pass)
    sum(actual.values()).backward()
    assert_close(actual, expected, atol=0, rtol=0)
    gradient = feature_map.grad[1]
    assert gradient.count_nonzero() == gradient[:, :3, :3].count_nonzero() > 0


def test_logged_accuracy_is_fraction_of_correct_predictions(forward_pass, storage):
    method = randomize_weights(DAFaster(layout=forward_pass.layout))
    method.losses(forward_pass)
    predictions = compute_target_probability(method.instance, forward_pass.rois.features) > 0.5
    expected = (predictions == forward_pass.rois.is_target).float().mean().item()
    assert storage.latest()["accuracy/da_instance"][0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("LAMBDA", 0.1, IMAGE_LOSSES | {"loss_da_instance", "loss_da_consistency"}),
        ("CONSISTENCY", False, IMAGE_LOSSES | {"loss_da_instance"}),
        ("INSTANCE", False, IMAGE_LOSSES),
        ("IMAGE", False, {"loss_da_instance"}),
        ("FEATURES", ["res4"], {"loss_da_image_res4", "loss_da_instance", "loss_da_consistency"}),
    ],
)
def test_each_loss_can_be_disabled(key, value, expected):
    cfg = make_tiny_config("fpn", "DA.METHODS", ["da_faster"], f"DA.DA_FASTER.{key}", value)
    losses = build_tiny_model(cfg)(make_batch())
    assert {name for name in losses if name.startswith("loss_da")} == expected


@pytest.mark.parametrize(
    ("architecture", "overrides", "message"),
    [
        ("fpn", ("DA.DA_FASTER.FEATURES", ["res2"]), "res2 is frozen.*FREEZE_AT"),
        ("c4", ("MODEL.BACKBONE.FREEZE_AT", 4), "res4 is frozen"),
        ("fpn", ("DA.DA_FASTER.FEATURES", ["conv5"]), "no feature 'conv5'.*p2"),
    ],
)
def test_frozen_or_unknown_feature_raises(architecture, overrides, message):
    with pytest.raises(SetupError, match=message):
        build_tiny_model(make_tiny_config(architecture, "DA.METHODS", ["da_faster"], *overrides))
