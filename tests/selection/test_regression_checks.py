"""The label-free regression checks, on synthetic boxes of two classes."""

from dataclasses import replace

import pytest
import torch

from da_det.selection.regression_checks import find_regressions
from da_det.selection.scores import TargetScores
from da_det.selection.verdict_types import RegressionType, ScoreChange
from da_det.structures import BoxTable

NUM_IMAGES = 20
SMALL_GAIN = ScoreChange(50, 55, (2, 8), NUM_IMAGES, NUM_IMAGES)
LARGE_GAIN = ScoreChange(30, 55, (20, 30), NUM_IMAGES, NUM_IMAGES)
LOST_CLASS = (RegressionType.LOST_CLASS, 1)


def build_boxes(side=0.1, scores=(0.9, 0.9), num_images=NUM_IMAGES):
    rows = []
    for index in range(num_images):
        for class_id, score in enumerate(scores):
            center = 0.3 + 0.4 * class_id
            rows.append(
                [index, class_id, score, *[center - side / 2] * 2, *[center + side / 2] * 2]
            )
    return BoxTable.from_rows(rows)


def build_noisy_boxes():
    """Boxes whose sides are from 78% to 128% of the true side, so that all of them match."""
    tables = []
    for index, exponent in enumerate(torch.linspace(-1, 1, NUM_IMAGES).tolist()):
        table = build_boxes(0.1 * 1.28**exponent)
        tables.append(table[table.image == index])
    return BoxTable.cat(tables)


def keep_class_in(table, num_images):
    """Drop the boxes of class 1 from all but the first `num_images` images."""
    return table[(table.label == 0) | (table.image < num_images)]


def build_scores(detections, restyled=None):
    counts = torch.tensor([NUM_IMAGES] * 2)
    return TargetScores("site", NUM_IMAGES, detections, detections, counts, restyled)


def run_checks(before, after, ground_truth=None, change=SMALL_GAIN):
    regressions = find_regressions(before, after, ground_truth, change)
    return [(regression.type, regression.class_id) for regression in regressions]


@pytest.mark.parametrize(
    ("side_before", "side_after", "ratios"),
    [
        (0.1, 0.105, []),
        (0.115, 0.13, [1.3]),
        (0.1, 0.08, [0.8]),
        (0.13, 0.1, []),  # the baseline drew them too large
        (0.13, 0.12, []),
    ],
)
def test_sizes_are_compared_with_the_scale_normalized_baseline(side_before, side_after, ratios):
    before = build_scores(build_boxes(side_before))
    before = replace(before, scale_normalized_detections=build_boxes(0.1))
    regressions = find_regressions(before, build_scores(build_boxes(side_after)), None, LARGE_GAIN)
    assert [regression.ratio for regression in regressions] == pytest.approx(ratios)


@pytest.mark.parametrize(
    ("side", "change", "is_regression"),
    [(0.115, LARGE_GAIN, False), (0.115, SMALL_GAIN, True), (0.14, LARGE_GAIN, True)],
)
def test_size_drift_is_a_regression_if_its_cost_could_cancel_the_gain(side, change, is_regression):
    before = build_scores(build_boxes(), build_noisy_boxes())
    after = build_scores(build_boxes(side), build_noisy_boxes())
    expected = [(RegressionType.BOX_SIZE, None)] if is_regression else []
    assert run_checks(before, after, build_boxes(), change) == expected


def test_class_that_vanishes_from_the_target_alone_is_lost():
    before = build_scores(build_boxes(), build_boxes())
    after = build_scores(keep_class_in(build_boxes(), 4), build_boxes())
    assert run_checks(before, after, build_boxes(), LARGE_GAIN) == [LOST_CLASS]


def test_lower_scores_with_the_same_ranking_are_no_loss_if_the_source_confirms_it():
    faded = build_boxes(scores=(0.9, 0.3))
    before = build_scores(build_boxes(), build_boxes())
    assert run_checks(before, build_scores(faded, faded), build_boxes()) == []
    assert run_checks(build_scores(build_boxes()), build_scores(faded)) == [LOST_CLASS]


@pytest.mark.parametrize(("num_remaining", "expected"), [(4, []), (0, [LOST_CLASS])])
def test_unreliable_boxes_may_vanish_unless_none_remain(num_remaining, expected):
    before = build_scores(build_boxes(), keep_class_in(build_boxes(), 1))
    after = build_scores(keep_class_in(build_boxes(), num_remaining), build_boxes())
    assert run_checks(before, after, build_boxes()) == expected


@pytest.mark.parametrize("has_labels", [True, False])
def test_class_that_the_target_sample_lacks_is_checked_on_the_source(has_labels):
    source_boxes = build_boxes(num_images=1 if has_labels else 5)
    ground_truth = source_boxes if has_labels else keep_class_in(source_boxes, 0)
    before = build_scores(build_boxes(scores=[0.9]), source_boxes)
    after = replace(before, restyled_detections=keep_class_in(source_boxes, 0))
    expected = [(RegressionType.RESTYLED_SOURCE, None), LOST_CLASS] if has_labels else [LOST_CLASS]
    assert run_checks(before, after, ground_truth) == expected
    assert run_checks(before, before, ground_truth) == []


@pytest.mark.parametrize(
    ("num_occupied", "num_found_in_source", "has_teacher", "is_regression"),
    [
        (10, NUM_IMAGES, False, True),
        (17, NUM_IMAGES, False, False),
        (10, 12, False, False),  # the baseline misses as many objects in the restyled source
        (0, 5, False, False),  # it is too weak to tell an empty image
        (10, NUM_IMAGES, True, False),
    ],
)
def test_many_boxes_in_empty_images_need_other_evidence(
    num_occupied, num_found_in_source, has_teacher, is_regression
):
    boxes = build_boxes()
    before = build_scores(
        build_boxes(num_images=num_occupied), build_boxes(num_images=num_found_in_source)
    )
    before = replace(before, teacher_detections=boxes if has_teacher else None)
    expected = [(RegressionType.EMPTY_IMAGES, None)] if is_regression else []
    assert run_checks(before, build_scores(boxes, boxes), boxes) == expected
