"""Verdicts on simulated detections, with no model."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from da_det.selection.scores import LabelledScores, ModelScores, TargetScores
from da_det.selection.verdict import compute_verdict, reject_unedited_labels
from da_det.selection.verdict_text import describe_verdict, summarize_verdict
from da_det.selection.verdict_types import Reason, Regression, RegressionType
from da_det.structures import BoxTable

CLASS_NAMES = ["RBC", "WBC"]
OBJECT_BOXES = [[0.1, 0.1, 0.4, 0.4], [0.6, 0.6, 0.9, 0.9]]
EMPTY_REGION = [0.1, 0.6, 0.4, 0.9]


def build_ground_truth(num_images, class_ids=(0, 1)):
    """Each image has one object of each class."""
    rows = [[i, k, 1, *OBJECT_BOXES[k]] for i in range(num_images) for k in class_ids]
    return BoxTable.from_rows(rows)


def simulate_detections(recalls, num_images, generator):
    """Each class's object is found with its recall, and each image has a low-scoring error."""
    rows = [[index, 0, generator.uniform(0.1, 0.4), *EMPTY_REGION] for index in range(num_images)]
    for index in range(num_images):
        for class_id, recall in enumerate(recalls):
            if generator.random() < recall:
                rows.append([index, class_id, generator.uniform(0.6, 1), *OBJECT_BOXES[class_id]])
    return BoxTable.from_rows(rows)


def simulate_scores(seed, num_images=100, **recalls_by_target):
    generator = np.random.default_rng(seed)
    targets = []
    for name, recalls in recalls_by_target.items():
        detections, reference, restyled = (
            simulate_detections(recalls, num_images, generator) for _ in range(3)
        )
        counts = torch.tensor([num_images] * 2)
        targets.append(TargetScores(name, num_images, detections, reference, counts, restyled))
    return ModelScores(tuple(targets), build_ground_truth(num_images))


def build_labelled(num_found, num_images=20, class_ids=(0, 1), domain=1):
    """The model finds every object of the first `num_found` images, and nothing else."""
    ground_truth = build_ground_truth(num_images, class_ids)
    domains = torch.full((num_images,), domain)
    detections = ground_truth[ground_truth.image < num_found]
    return LabelledScores(detections, ground_truth, domains, torch.arange(num_images))


def judge_labels(before, after):
    """The verdict on two models that differ clearly on the unlabelled sample."""
    return compute_verdict(
        replace(simulate_scores(0, site=[0.3, 0.3]), labelled=before),
        replace(simulate_scores(1, site=[0.9, 0.9]), labelled=after),
    )


@pytest.mark.parametrize(
    ("recall", "num_images", "decision", "reason"),
    [
        (0.9, 100, "adopt", Reason.BETTER),
        (0.3, 100, "keep_original", Reason.WORSE),
        (0.6, 100, "inconclusive", Reason.NO_CLEAR_CHANGE),
        (1.0, 9, "inconclusive", Reason.TOO_FEW_IMAGES),
    ],
)
def test_label_free_decision(recall, num_images, decision, reason):
    baseline = simulate_scores(0, num_images, site=[0.6, 0.6])
    verdict = compute_verdict(baseline, simulate_scores(1, num_images, site=[recall, recall]))
    assert (verdict.decision, verdict.basis, verdict.reasons) == (decision, "label_free", (reason,))


def test_candidate_is_never_adopted_without_a_source_or_labels():
    def remove_source(scores):
        return ModelScores((replace(scores.targets[0], restyled_detections=None),))

    verdict = compute_verdict(
        remove_source(simulate_scores(0, site=[0.5, 0.5])),
        remove_source(simulate_scores(1, site=[1, 1])),
    )
    assert verdict.interval[0] > 20
    assert (verdict.decision, verdict.reasons) == ("inconclusive", (Reason.NO_SOURCE,))


def test_missing_or_incomparable_scores_give_no_measurement():
    scores = simulate_scores(0, site=[0.6, 0.6])
    collapsed = replace(scores, targets=(replace(scores.targets[0], is_collapsed=True),))
    other_source = replace(scores, source_ground_truth=scores.source_ground_truth[:50])
    verdicts = [
        compute_verdict(None, scores),
        compute_verdict(scores, other_source),
        compute_verdict(scores, None, was_scored=False),
        compute_verdict(scores, collapsed),
        compute_verdict(collapsed, None),
    ]
    assert [(verdict.decision, *verdict.reasons) for verdict in verdicts] == [
        ("inconclusive", Reason.NO_BASELINE),
        ("inconclusive", Reason.DIFFERENT_IMAGES),
        ("keep_original", Reason.NOT_SCORED),
        ("keep_original", Reason.COLLAPSED),
        ("keep_original", Reason.COLLAPSED, Reason.BASELINE_COLLAPSED),
    ]
    for verdict in verdicts:
        assert summarize_verdict(verdict, CLASS_NAMES)["evidence"] == {"basis": "none"}


def test_labels_override_the_agreement_score_and_the_interval_is_binomial():
    verdict = compute_verdict(
        replace(simulate_scores(0, site=[0.9, 0.9]), labelled=build_labelled(40, 100)),
        replace(simulate_scores(1, site=[0.3, 0.3]), labelled=build_labelled(70, 100)),
    )
    assert (verdict.decision, verdict.basis) == ("adopt", "labelled")
    difference = verdict.change.difference
    assert difference == pytest.approx(30, abs=1.5)  # AP has 101 recall levels
    margin = 1.645 * math.sqrt(100 * 0.3 * 0.7)
    assert verdict.interval == pytest.approx((difference - margin, difference + margin), abs=1)


def test_significant_change_of_less_than_one_point_is_inconclusive():
    perfect = build_labelled(1000, 1000)
    false_positives = BoxTable.from_rows([[index, 0, 2, *EMPTY_REGION] for index in range(10)])
    slightly_worse = replace(
        perfect, detections=BoxTable.cat([perfect.detections, false_positives])
    )
    verdict = judge_labels(perfect, slightly_worse)
    assert -1 < verdict.interval[0] < verdict.interval[1] < 0
    assert (verdict.decision, verdict.reasons) == ("inconclusive", (Reason.NEGLIGIBLE_CHANGE,))


def test_interval_allows_for_errors_that_twenty_images_do_not_show():
    low, high = judge_labels(build_labelled(20), build_labelled(20)).interval
    # Twenty images miss an error that occurs in 2% of the images more often than not.
    assert low < -2 < 2 < high


def test_interval_covers_the_whole_target_if_the_labelled_images_are_the_disputed_ones():
    before = build_labelled(80, 100)
    after = build_labelled(100, 100)
    disputed = torch.arange(75, 95)
    scores = []
    for labelled in (before, after):
        table = labelled.detections
        target = TargetScores("site", 100, table, table, torch.tensor([100, 100]))
        scores.append(ModelScores((target,), labelled=labelled.select_images(disputed)))
    verdict = compute_verdict(*scores)
    assert verdict.is_adopted
    assert verdict.change.difference == pytest.approx(75, abs=1)
    assert verdict.interval[0] < 20 < verdict.interval[1]


@pytest.mark.parametrize(("wbc_recall", "decision"), [(0.9, "adopt"), (0.0, "inconclusive")])
def test_class_without_labels_is_named_and_keeps_its_label_free_checks(wbc_recall, decision):
    baseline = simulate_scores(0, site=[0.6, 0.9])
    candidate = simulate_scores(1, site=[0.9, wbc_recall])
    verdict = compute_verdict(
        replace(baseline, labelled=build_labelled(5, class_ids=[0])),
        replace(candidate, labelled=build_labelled(20, class_ids=[0])),
    )
    assert (verdict.decision, verdict.basis) == (decision, "labelled")
    assert verdict.regressions == (
        () if wbc_recall else (Regression(RegressionType.LOST_CLASS, 1),)
    )
    summary = summarize_verdict(verdict, CLASS_NAMES)
    assert summary["evidence"]["unmeasured_classes"] == ["WBC"]
    assert "objects of WBC" in summary["reason"]


def test_false_positives_of_a_class_without_labels_prevent_adoption():
    after = build_labelled(20, class_ids=[0])
    detections = BoxTable.cat([after.detections, build_ground_truth(20, class_ids=[1])])
    verdict = judge_labels(build_labelled(5, class_ids=[0]), replace(after, detections=detections))
    assert verdict.decision == "inconclusive"
    assert "false boxes of WBC" in describe_verdict(verdict, CLASS_NAMES)


@pytest.mark.parametrize(("num_distinct", "decision"), [(60, "adopt"), (1, "inconclusive")])
def test_near_duplicates_count_as_one_image(num_distinct, decision):
    groups = torch.arange(60) % num_distinct
    verdict = judge_labels(
        replace(build_labelled(0, 60), appearance_groups=groups), build_labelled(60, 60)
    )
    assert (verdict.decision, verdict.change.num_distinct_images) == (decision, num_distinct)


def test_many_copies_of_one_image_do_not_outweigh_the_others():
    before = replace(build_labelled(20, 100), appearance_groups=torch.arange(100).clamp(max=20))
    after = replace(before, detections=before.ground_truth[before.ground_truth.image >= 20])
    verdict = judge_labels(before, after)
    assert verdict.decision == "keep_original"
    assert verdict.change.before == pytest.approx(100 * 20 / 21, abs=1)


def test_candidate_that_harms_one_target_is_not_adopted_overall():
    baseline = simulate_scores(0, fog=[0.3, 0.3], night=[0.9, 0.9])
    verdict = compute_verdict(baseline, simulate_scores(1, fog=[1, 1], night=[0.7, 0.7]))
    assert verdict.interval[0] > 0
    assert (verdict.decision, verdict.reasons) == ("inconclusive", (Reason.HARMS_DOMAIN,))
    summary = json.loads(json.dumps(summarize_verdict(verdict, CLASS_NAMES)))
    decisions = {target["name"]: target["verdict"] for target in summary["targets"]}
    assert decisions == {"fog": "adopt", "night": "keep_original"}
    assert "On night, " in summary["reason"]


def test_target_without_labels_keeps_its_label_free_verdict():
    baseline = simulate_scores(0, fog=[0.9, 0.9], night=[0.5, 0.5])
    candidate = simulate_scores(1, fog=[0.4, 0.4], night=[0.5, 0.5])
    verdict = compute_verdict(
        replace(baseline, labelled=build_labelled(5, domain=2)),
        replace(candidate, labelled=build_labelled(20, domain=2)),
    )
    assert [(target.basis, target.decision) for target in verdict.targets] == [
        ("label_free", "keep_original"),
        ("labelled", "adopt"),
    ]
    assert not verdict.is_adopted


@pytest.mark.parametrize(("num_found", "is_adopted"), [(20, True), (18, False)])
def test_labels_of_an_unchanged_target_do_not_hide_the_gain_on_another(num_found, is_adopted):
    baseline = simulate_scores(0, fog=[0.3, 0.3], depot=[1, 1])
    candidate = simulate_scores(1, fog=[1, 1], depot=[1, 1])
    verdict = compute_verdict(
        replace(baseline, labelled=build_labelled(20, domain=2)),
        replace(candidate, labelled=build_labelled(num_found, domain=2)),
    )
    assert verdict.is_adopted == is_adopted


def test_retained_target_only_needs_to_be_no_worse():
    baseline = simulate_scores(0, fog=[0.8, 0.8], night=[0.5, 0.5])
    candidate = simulate_scores(1, fog=[0.4, 0.4], night=[0.9, 0.9])
    assert not compute_verdict(baseline, candidate, retained_targets=["fog"]).is_adopted
    candidate = replace(candidate, targets=(baseline.targets[0], candidate.targets[1]))
    verdict = compute_verdict(baseline, candidate, retained_targets=["fog"])
    fog, night = verdict.targets
    assert verdict.is_adopted
    assert (fog.is_retained, fog.decision) == (True, "inconclusive")
    assert verdict.change == night.change


@pytest.mark.parametrize(("num_found", "decision"), [(90, "adopt"), (87, "inconclusive")])
def test_retained_source_may_lose_at_most_one_point(num_found, decision):
    baseline = simulate_scores(0, night=[0.5, 0.5])
    candidate = simulate_scores(1, night=[0.9, 0.9])
    verdict = compute_verdict(
        replace(baseline, source_holdout=build_labelled(90, 100)),
        replace(candidate, source_holdout=build_labelled(num_found, 100)),
    )
    assert verdict.decision == decision
    assert ("On source, AP50 went" in describe_verdict(verdict, [])) == (decision != "adopt")


def test_unedited_labels_make_every_labelled_verdict_inconclusive():
    verdict = reject_unedited_labels(judge_labels(build_labelled(5), build_labelled(20)))
    assert [verdict.decision, verdict.targets[0].decision] == ["inconclusive"] * 2
    assert "Correct them first" in describe_verdict(verdict, CLASS_NAMES)


def test_text_uses_the_given_noun_and_keeps_class_names_literal():
    verdict = judge_labels(build_labelled(5, class_ids=[0]), build_labelled(20, class_ids=[0]))
    text = describe_verdict(verdict, ["car", "{adapted model}"], noun="second model")
    assert text.startswith("The second model is better. On 20 labelled images, AP50 went from 25.7")
    assert "{adapted model}" in text
