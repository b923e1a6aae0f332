"""Training with more than two domains."""

import dataclasses
from itertools import islice
from pathlib import Path

import pytest
import torch
from helpers import (
    make_forward_pass,
    randomize_weights,
    read_metrics,
    run_training,
    write_edited_copy,
)
from torch.testing import assert_close

from da_det import build_domain_train_loader
from da_det.methods.da_faster import DAFaster
from da_det.methods.maf import MAF

pytestmark = pytest.mark.usefixtures("storage")

DOMAINS = [0, -1, 1, 2]
IMAGE_LABELS = [0, 3, 1, 2]  # the discriminator's class for each of DOMAINS
ROI_IMAGES = [0, 1, 1, 2, 3, 3]
ROI_LABELS = [IMAGE_LABELS[index] for index in ROI_IMAGES]


@pytest.fixture
def forward_pass():
    forward_pass = make_forward_pass({"p": (5, 8)}, [(16, 24)] * 4, DOMAINS, ROI_IMAGES)
    forward_pass.layout = dataclasses.replace(forward_pass.layout, domains=4)
    return forward_pass


def compute_domain_probabilities(discriminator, inputs):
    for layer in discriminator.hidden:
        inputs = layer(inputs).relu()
    odds = torch.cat([torch.ones(len(inputs), 1), discriminator.logit(inputs).exp()], dim=1)
    return odds / odds.sum(1, keepdim=True)


def test_da_faster_uses_cross_entropy_and_softmax_distance(forward_pass):
    method = randomize_weights(DAFaster(layout=forward_pass.layout, paper=True))
    inputs = forward_pass.features["p"].permute(0, 2, 3, 1).reshape(-1, 5)
    image = compute_domain_probabilities(method.image["p"], inputs).view(4, 6, 4)
    instance = compute_domain_probabilities(method.instance, forward_pass.rois.features)
    expected = {
        "loss_da_image_p": -image[range(4), :, IMAGE_LABELS].log().mean(),
        "loss_da_instance": -instance[range(6), ROI_LABELS].log().mean(),
        "loss_da_consistency": (image.mean(1)[ROI_IMAGES] - instance).abs().sum(1).mean() / 2,
    }
    assert_close(method.losses(forward_pass), expected)


def test_maf_weights_reversed_gradient_by_true_domain_probability(forward_pass):
    method = MAF(layout=forward_pass.layout, blocks=[], aggregate=False, paper=True)
    randomize_weights(method)
    features = forward_pass.rois.features
    probabilities = compute_domain_probabilities(method.instance, features)[range(6), ROI_LABELS]
    (unreversed,) = torch.autograd.grad(-probabilities.log().mean(), features)
    (actual,) = torch.autograd.grad(method.losses(forward_pass)["loss_maf_instance"], features)
    assert_close(actual, -0.03 * probabilities[:, None] * unreversed)


@pytest.mark.parametrize(("pooled", "expected"), [(False, 1 / (1 + 10**0.5)), (True, 1 / 11)])
def test_source_datasets_are_sampled_by_square_root_of_size(
    pooled, expected, run_config, shapes, tmp_path
):
    def keep_first_image(content):
        content["images"] = content["images"][:1]
        image_id = content["images"][0]["id"]
        content["annotations"] = [
            box for box in content["annotations"] if box["image_id"] == image_id
        ]

    small_dataset = write_edited_copy(shapes.target, tmp_path / "small.json", keep_first_image)
    cfg = run_config("DATASETS.TRAIN", [shapes.source, small_dataset], "DA.POOL_DOMAINS", pooled)
    batches = islice(build_domain_train_loader(cfg), 130)
    labelled = [record for batch in batches for record in batch if "instances" in record]
    assert {record["domain"] for record in labelled} == ({0} if pooled else {0, -1})
    count = sum(Path(record["file_name"]).parent.name == "small" for record in labelled)
    assert count / len(labelled) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("pooled", "num_logits"), [(False, 3), (True, 1)])
def test_run_has_logit_and_divergence_per_domain(pooled, num_logits, run_config, shapes):
    cfg = run_config(
        *("DATASETS.TRAIN", [shapes.source, shapes.test], "DA.POOL_DOMAINS", pooled),
        *("DATASETS.TARGET", [shapes.target, shapes.source]),
        *("DA.METHODS", ["restyle", "mean_teacher", "maf"]),
    )
    assert len(run_training(cfg)["training"]["methods.MAF.instance.logit.bias"]) == num_logits
    metrics = read_metrics(cfg)[-1]
    per_target = [metrics[f"h_divergence/image/target{domain}"] for domain in (1, 2)]
    assert metrics["h_divergence/image"] == pytest.approx(sum(per_target) / 2)
