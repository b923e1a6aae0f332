"""The ranking of `survey`, on generated outputs and without a model."""

from dataclasses import replace

import pytest
import torch

from da_det.domain_shift.assessment import choose_reference_target, describe_class, rank_targets
from da_det.domain_shift.degradation import compute_detection_statistics, compute_feature_distance
from da_det.domain_shift.domain_outputs import DomainOutputs
from da_det.domain_shift.types import Shift
from da_det.structures import BoxTable

NUM_CLASSES = 2


def make_outputs(seed, *, offset=0.0, score=0.9, stability=1.0, presence=(0.8, 0.8), num_images=80):
    """Each image has four positions per class, each with a box at the probability `presence`.

    `offset` shifts the features, and `stability` is the share of boxes in the second view.
    """
    generator = torch.Generator().manual_seed(seed)
    rows = [
        [image, class_id, score, position / 4, class_id / 2, (position + 1) / 4, (class_id + 1) / 2]
        for image in range(num_images)
        for class_id in range(NUM_CLASSES)
        for position in range(4)
    ]
    table = BoxTable.from_rows(rows)
    samples, stability_samples, noise = torch.rand(3, len(table), generator=generator)
    table = replace(table, score=table.score - 0.1 * noise)
    is_present = samples < torch.tensor(presence)[table.label]
    early_features, deep_features = torch.randn(2, num_images, 32, generator=generator) + offset
    second_view = table[is_present & (stability_samples < stability)]
    return DomainOutputs(table[is_present], second_view, early_features, deep_features)


def assess_target(target, reference=None):
    (assessment,) = rank_targets({"target": target}, reference or make_outputs(0), NUM_CLASSES)
    return assessment


def describe_target(target, class_id, shift=None):
    degradation = assess_target(target).degradation
    findings = describe_class(class_id, degradation, target, make_outputs(0), shift or Shift())
    return " ".join(findings)


def test_targets_are_ranked_by_severity_in_any_argument_order():
    targets = {
        "mild": make_outputs(1, offset=2, score=0.75, stability=0.8),
        "unshifted": make_outputs(2),
        "severe": make_outputs(3, offset=2, score=0.4, stability=0.4, presence=(0.3, 0.3)),
        "moderate": make_outputs(4, offset=2, score=0.6, stability=0.6),
    }
    for ordered in (targets, dict(reversed(targets.items()))):
        assessments = rank_targets(ordered, make_outputs(0), NUM_CLASSES)
        assert [x.name for x in assessments] == ["severe", "moderate", "mild", "unshifted"]
        assert [x.recommendation for x in assessments] == ["adapt", "adapt", "adapt", "leave"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({"presence": (0.05, 0.05)}, "leave", id="fewer_objects"),
        pytest.param({"presence": (0.0, 0.0)}, "leave", id="only_empty_images"),
        pytest.param({"score": 0.6, "stability": 0.7}, "leave", id="overfitted_reference"),
        pytest.param({"offset": 3}, "leave", id="harmless_shift"),
        pytest.param({"offset": 3, "presence": (0.0, 0.0)}, "adapt", id="everything_missed"),
        pytest.param({"offset": 0.7, "presence": (0.3, 0.3)}, "label", id="ambiguous_count"),
        pytest.param({"offset": 0.7, "presence": (0.0, 0.0)}, "label", id="ambiguous_absence"),
        pytest.param({"offset": 3, "score": 0.4, "num_images": 1}, "label", id="one_image"),
    ],
)
def test_recommendation(options, expected):
    assert assess_target(make_outputs(1, **options)).recommendation == expected


def test_sampling_noise_is_never_a_reason_to_adapt():
    for seed in range(1, 21):
        target = make_outputs(seed, num_images=12, stability=0.7)
        assert assess_target(target, make_outputs(0, stability=0.7)).recommendation == "leave"


def test_a_reference_without_detections_asks_for_labels():
    assessment = assess_target(make_outputs(1, offset=2), make_outputs(0, presence=(0.0, 0.0)))
    assert assessment.recommendation == "label"
    assert 0 <= assessment.degradation.total.value < 1


def test_without_a_source_the_best_target_is_the_reference():
    targets = {
        "hazy": make_outputs(1, offset=2, score=0.6, stability=0.6),
        "clear": make_outputs(2),
    }
    assert choose_reference_target(targets, NUM_CLASSES) == "clear"
    assessments = rank_targets(targets, targets["clear"], NUM_CLASSES)
    assert [(x.name, x.recommendation) for x in assessments] == [
        ("hazy", "adapt"),
        ("clear", "leave"),
    ]
    assert assess_target(targets["clear"], targets["clear"]).recommendation == "label"


def test_findings_name_the_fault_of_each_class():
    missed = make_outputs(1, offset=2, presence=(0.3, 0.8))
    assert "missed" in describe_target(missed, 0)
    assert describe_target(missed, 1) == ""
    assert describe_target(make_outputs(1, presence=(0.3, 0.8)), 0).startswith("Fewer objects")
    assert describe_target(make_outputs(1, presence=(0.0, 0.8)), 0).startswith("Absent")
    assert "unstable" in describe_target(make_outputs(1, offset=2, stability=0.5), 1)
    assert "false" in describe_target(make_outputs(1, offset=2, presence=(1.0, 0.8)), 0)
    assert "smaller, about 0.5" in describe_target(missed, 1, Shift(0.5, [None, 0.5]))


def test_statistics_equal_their_formulas():
    first = BoxTable.from_rows([[0, 0, 0.5, 0, 0, 0.5, 0.5], [1, 0, 0.8, 0, 0, 0.5, 0.5]])
    second = BoxTable.from_rows([[0, 0, 0.9, 0.5, 0.5, 1, 1], [1, 0, 0.6, 0, 0, 0.5, 0.4]])
    outputs = DomainOutputs(first, second, torch.zeros(2, 1), torch.zeros(2, 0))
    statistics = compute_detection_statistics(outputs, NUM_CLASSES)
    assert statistics.count[0] == pytest.approx([1.3 / 2, 0])
    assert statistics.precision[0] == pytest.approx([(0.8 * 0.8 + 0.5 * 1.3 / 2) / 1.3, 0])
    assert statistics.agreement[0] == pytest.approx([0.8**2 * 0.6 / (0.8**2 + 0.5**2), 0])


@pytest.mark.parametrize("offset", [0, 1.5])
def test_feature_distance_is_the_offset_in_standard_deviations(offset):
    first, second = torch.randn(2, 30, 2000, generator=torch.Generator().manual_seed(0))
    distance = compute_feature_distance(7 * first, 7 * (second + offset))
    assert distance == pytest.approx(offset, abs=0.1)
