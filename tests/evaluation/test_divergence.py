import math

import pytest
import torch
from helpers import build_tiny_model, make_mapped_record, make_tiny_config

from da_det.evaluation.divergence import estimate_h_divergence, extract_probe_features


def sample_gaussian_features(num_images, shift):
    return [torch.randn(50, 4) + torch.tensor([shift, 0, 0, 0]) for _ in range(num_images)]


@pytest.mark.parametrize("shift", [0.0, 1.0, 2.0, 10.0])
@pytest.mark.parametrize("num_target_images", [20, 200])
def test_divergence_matches_the_bayes_error_of_two_gaussians(shift, num_target_images):
    error = 0.5 * math.erfc(shift / 2 / math.sqrt(2))
    actual = estimate_h_divergence(
        sample_gaussian_features(200, 0.0), sample_gaussian_features(num_target_images, shift)
    )
    assert actual == pytest.approx(2 * (1 - 2 * error), abs=0.12)


def test_probe_cannot_memorise_images():
    """Each image has a signature that a probe split by row would recognise."""
    images = [torch.randn(300) + 0.01 * torch.randn(16, 300) for _ in range(200)]
    assert estimate_h_divergence(images[:100], images[100:]) < 0.5


def test_constant_features_give_zero():
    assert estimate_h_divergence([torch.ones(3, 4)] * 4, [torch.ones(3, 4)] * 4) == 0


@pytest.mark.parametrize("magnitude", [1e15, 1e30])
def test_huge_features_of_a_diverged_detector_raise_no_error(magnitude):
    source, target = (
        [magnitude + magnitude * 1e-7 * x for x in sample_gaussian_features(8, shift)]
        for shift in (0, 3)
    )
    assert not estimate_h_divergence(source, target) > 2


def test_probe_features_exclude_the_padding():
    forward_pass = (
        build_tiny_model(make_tiny_config("fpn"))
        .eval()
        .detector.run([make_mapped_record(40, 70, domain=1)])
    )
    for name in forward_pass.layout.levels:
        forward_pass.features[name].data.masked_fill_(~forward_pass.valid(name)[:, None], math.inf)
    features = extract_probe_features(forward_pass)
    assert features["image"].shape == (16, 5 * 16)
    assert features["image"].isfinite().all()
    assert features["instance"].shape == (16, 32)
