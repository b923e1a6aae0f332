"""Label-free verdicts of runs with a teacher, on constructed detections."""

from dataclasses import replace

import pytest
import torch

from da_det.methods import JobResult
from da_det.selection.consensus import build_reference_labels
from da_det.selection.score_storage import decode_scores, encode_scores
from da_det.selection.scores import ModelScores, TargetScores
from da_det.selection.validation_set import TargetSample, ValidationSet
from da_det.selection.verdict import compute_verdict
from da_det.selection.verdict_text import summarize_verdict
from da_det.selection.verdict_types import Decision, RegressionType
from da_det.structures import BoxTable

NUM_IMAGES = 60
EASY = [0.1, 0.1, 0.3, 0.3]  # an object that every model finds
HARD = [0.6, 0.6, 0.8, 0.8]  # an object that the initial model misses
DISTRACTOR = [0.1, 0.6, 0.3, 0.8]


def make_table(*boxes, class_id=0, score=0.9):
    rows = [[index, class_id, score, *box] for index in range(NUM_IMAGES) for box in boxes]
    return BoxTable.from_rows(rows)


def make_scores(detections, teacher=None, second_view=None, counts=(2 * NUM_IMAGES,)):
    """Return the scores of a model that is perfect on the restyled source."""
    target = TargetScores(
        "site",
        NUM_IMAGES,
        detections,
        reference_detections=second_view or detections,
        expected_counts=torch.tensor(counts),
        restyled_detections=make_table(EASY),
        scale_normalized_detections=detections,
        teacher_detections=teacher,
    )
    return ModelScores((target,), make_table(EASY, score=1))


@pytest.fixture
def baseline():
    return make_scores(make_table(EASY), teacher=make_table(EASY, HARD))


def test_finding_the_teachers_objects_is_adopted(baseline):
    stored_baseline = decode_scores(encode_scores(baseline))
    verdict = compute_verdict(stored_baseline, make_scores(make_table(EASY, HARD)))
    assert verdict.decision is Decision.ADOPT
    assert (verdict.change.before, verdict.change.after) == pytest.approx((50, 100), abs=1)
    summary = summarize_verdict(verdict, ["apple"])
    assert summary["evidence"]["score"] == "consensus"
    assert "consensus of the teacher" in summary["reason"]


def test_agreement_decides_if_the_consensus_score_rose_without_significance():
    hard_objects = make_table(HARD)
    teacher = BoxTable.cat([make_table(EASY), hard_objects[hard_objects.image < 2]])
    baseline = make_scores(make_table(EASY), teacher, second_view=make_table(DISTRACTOR))
    verdict = compute_verdict(baseline, make_scores(teacher))
    assert (verdict.decision, verdict.uses_consensus) == (Decision.ADOPT, False)
    assert compute_verdict(baseline, make_scores(make_table(EASY))).decision is not Decision.ADOPT


def test_a_gain_in_a_class_that_the_teacher_lacks_is_adopted():
    counts = (NUM_IMAGES, NUM_IMAGES)
    detections = BoxTable.cat([make_table(EASY), make_table(HARD, class_id=1)])
    baseline = make_scores(detections, make_table(EASY), make_table(DISTRACTOR), counts)
    assert compute_verdict(baseline, make_scores(detections, counts=counts)).is_adopted


def test_the_teacher_exposes_consistent_false_positives(baseline):
    detections = BoxTable.cat([make_table(EASY), make_table(DISTRACTOR, score=0.95)])
    candidate = make_scores(detections)
    assert compute_verdict(make_scores(make_table(EASY)), candidate).decision is Decision.ADOPT
    assert compute_verdict(baseline, candidate).decision is Decision.KEEP_ORIGINAL


def test_following_the_teacher_is_not_adopted_if_the_independent_score_falls(baseline):
    candidate = make_scores(make_table(EASY, HARD), second_view=make_table(DISTRACTOR))
    verdict = compute_verdict(baseline, candidate)
    assert verdict.decision is Decision.INCONCLUSIVE
    assert [regression.type for regression in verdict.regressions] == [RegressionType.AGREEMENT]


def test_following_the_teacher_in_missing_objects_is_not_adopted():
    initial = BoxTable.cat([make_table(EASY, score=0.85), make_table(HARD)])
    baseline = make_scores(initial, teacher=make_table(EASY))
    assert compute_verdict(baseline, make_scores(make_table(EASY))).shows_harm


def test_a_weak_box_of_the_teacher_needs_the_initial_model_to_become_a_label():
    teacher = make_table(EASY, HARD, score=0.4)
    (target,) = make_scores(make_table(EASY, DISTRACTOR, score=0.7), teacher).targets
    labels = build_reference_labels(target)
    assert torch.allclose(labels.boxes, make_table(EASY).boxes)


def test_a_teacher_of_few_classes_does_not_judge():
    (target,) = make_scores(make_table(EASY), make_table(EASY), counts=(60, 60, 60)).targets
    assert build_reference_labels(target) is None
    assert len(build_reference_labels(replace(target, expected_counts=torch.tensor([60, 60, 0]))))


def test_a_sample_gets_the_teachers_boxes_only_if_all_its_images_were_labelled():
    table = BoxTable.from_rows([[index, 0, index / 10, *EASY] for index in (2, 5, 7)])
    validation_set = ValidationSet((TargetSample("site", [{}, {}], indices=[7, 2]),), mapper=None)
    result = JobResult(teacher_detections=[table], target_indices=[[2, 5, 7]])
    detections = validation_set.add_teacher_detections(result).targets[0].teacher_detections
    assert detections.image.tolist() == [1, 0]
    assert detections.score.tolist() == pytest.approx([0.2, 0.7])
    partial_result = replace(result, target_indices=[[2, 5]])
    assert validation_set.add_teacher_detections(partial_result) == validation_set
