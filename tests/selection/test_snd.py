import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import LargestTensorMode

from da_det import VALIDATORS, soft_neighborhood_density
from da_det.selection.outputs import RoIProbabilities, TargetOutputs


def compute_reference_snd(probabilities, temperature):
    unit_rows = probabilities / np.linalg.norm(probabilities, axis=1, keepdims=True)
    entropies = []
    for index in range(len(unit_rows)):
        weights = np.exp(np.delete(unit_rows, index, axis=0) @ unit_rows[index] / temperature)
        neighbour_probabilities = weights / weights.sum()
        entropies.append(-(neighbour_probabilities * np.log(neighbour_probabilities)).sum())
    return np.mean(entropies)


@pytest.mark.parametrize(
    ("num_rows", "temperature"), [(2, 0.05), (50, 0.05), (1500, 0.05), (50, 0.5)]
)
def test_snd_follows_its_formula(num_rows, temperature):
    probabilities = (3 * torch.randn(num_rows, 5)).softmax(1)
    expected = compute_reference_snd(probabilities.double().numpy(), temperature)
    assert soft_neighborhood_density(probabilities, temperature) == pytest.approx(
        expected, abs=1e-4
    )


def test_one_hot_outputs_give_the_logarithm_of_the_cluster_size():
    assert soft_neighborhood_density(torch.ones(2000, 9) / 9) == pytest.approx(math.log(1999))
    eight_clusters = F.one_hot(torch.arange(2000) % 8, 9)
    assert soft_neighborhood_density(eight_clusters) == pytest.approx(math.log(249), abs=1e-4)
    assert soft_neighborhood_density(eight_clusters[:1]) == 0


def test_memory_is_subquadratic_in_the_rois():
    with LargestTensorMode() as mode:
        soft_neighborhood_density(torch.rand(8000, 4))
    assert 0 < mode.max_elements < 8000**2 / 50


def build_outputs(logits):
    outputs = TargetOutputs.__new__(TargetOutputs)
    vars(outputs).update(
        vars(
            RoIProbabilities.merge(
                [RoIProbabilities.from_probabilities(logits.softmax(1))], num_rois=500
            )
        )
    )
    return outputs


def make_logits(num_classes=3, num_objects=600, confidence=5.0):
    """Logits of 3,000 RoIs, the first `num_objects` of which show the classes in turn."""
    labels = torch.full((3000,), num_classes)
    labels[:num_objects] = torch.arange(num_objects) % num_classes
    return confidence * F.one_hot(labels, num_classes + 1) + 0.5 * torch.randn(
        3000, num_classes + 1
    )


def test_merge_keeps_the_top_foreground_rois_and_counts_every_roi():
    probabilities = make_logits().softmax(1)[torch.randperm(3000)]
    merged = RoIProbabilities.merge(
        map(RoIProbabilities.from_probabilities, probabilities.split(70)), num_rois=100
    )
    assert torch.equal(merged.probabilities[:, -1], probabilities[:, -1].sort().values[:100])
    assert torch.equal(merged.peaks[:, 1], probabilities[:, 1].sort(descending=True).values[:34])
    assert merged.votes.tolist() == [200, 200, 200, 2400]


DEGENERATE_LOGITS = {
    "all background": lambda: make_logits(num_objects=0),
    "nearly all background": lambda: make_logits(num_objects=9),
    "one class everywhere": lambda: torch.tensor([9.0, 0, 0, 0]).expand(3000, 4),
    "one class for every object": lambda: F.pad(make_logits(num_classes=1), (2, 0), value=-9.0),
    "uniform": lambda: torch.zeros(3000, 4),
}


@pytest.mark.parametrize("name", DEGENERATE_LOGITS)
def test_guarded_snd_rejects_degenerate_outputs_that_snd_prefers(name):
    healthy = build_outputs(make_logits())
    degenerate = build_outputs(DEGENERATE_LOGITS[name]())
    assert VALIDATORS["snd"](degenerate) > VALIDATORS["snd"](healthy)
    assert VALIDATORS["guarded_snd"](degenerate) < 0.1 * VALIDATORS["guarded_snd"](healthy)


def test_guarded_snd_accepts_a_one_class_detector_until_it_collapses():
    score = VALIDATORS["guarded_snd"]
    assert score(build_outputs(make_logits(num_classes=1))) > 5
    assert score(build_outputs(make_logits(num_classes=1, num_objects=3000))) == 0
    assert score(build_outputs(make_logits(num_classes=1, num_objects=0))) == 0


def test_recovering_a_rare_class_lowers_snd_and_raises_the_guarded_score():
    def build_rare_class_outputs(count):
        labels = torch.tensor([0] * count + [1] * 1000 + [2] * (2000 - count))
        return build_outputs(9.0 * F.one_hot(labels))

    few = build_rare_class_outputs(1)
    many = build_rare_class_outputs(60)
    assert VALIDATORS["snd"](many) < VALIDATORS["snd"](few)
    assert VALIDATORS["guarded_snd"](many) > VALIDATORS["guarded_snd"](few) > 0


def test_nan_outputs_get_no_positive_score():
    logits = make_logits()
    logits[-1] = math.nan
    assert not VALIDATORS["guarded_snd"](build_outputs(logits)) > 0
