"""Checks for harm that the verdict's score does not show.

Training can raise the label-free score without improving the model. These checks compare the
candidate with the baseline, which training cannot change. The baseline's boxes may be the wrong
ones, so a difference from them is a regression only if the labelled source does not excuse it.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torchvision.ops import box_area

from da_det.evaluation.disagreement import find_best_matches
from da_det.evaluation.matching import CONFIDENT_SCORE_THRESHOLD, Matches
from da_det.selection.scores import LabelledScores, TargetScores
from da_det.selection.validators.agreement import compute_confirmed_percentages
from da_det.selection.verdict_types import Regression, RegressionType, ScoreChange
from da_det.structures import BoxTable

_SAME_OBJECT_IOU = 0.25
_MIN_MATCHED_BOXES = 10  # to measure a change of size
_MAX_SIZE_DRIFT = math.log(1.12)  # of a box's side: a third of what IoU 0.5 allows
_MIN_OBJECTS = 3  # that a class needs in the sample before it can count as lost
_MIN_RETAINED_AP50 = 0.95  # as a fraction of the baseline's AP50 on the restyled source
_MIN_RELIABLE_AP50 = 20  # below it, most boxes are false, and the AP50 can halve by chance
_MIN_NEW_FALSE_POSITIVES = 10
_MAX_EMPTY_IMAGE_FRACTION = 0.2  # of the confident boxes, in images without a reference box


def find_regressions(
    before: TargetScores,
    after: TargetScores,
    source_ground_truth: BoxTable | None,
    change: ScoreChange | None,
    class_ids: Collection[int] | None = None,
) -> list[Regression]:
    """Run the label-free checks on one target.

    Args:
        before, after: the baseline's and the candidate's scores.
        source_ground_truth: the labels of the restyled source images, if there is a source.
        change: the change of the verdict's score on this target.
        class_ids: the classes to check, if labels measure the others. By default, all classes.
    """
    ap50_before = _compute_ap50(before.restyled_detections, source_ground_truth)
    ap50_after = _compute_ap50(after.restyled_detections, source_ground_truth)
    regressions = []
    size_ratio = _find_size_drift(before, after, class_ids)
    if size_ratio and not _is_drift_affordable(after, source_ground_truth, size_ratio, change):
        regressions.append(Regression(RegressionType.BOX_SIZE, ratio=size_ratio))
    total_before = sum(ap50_before.values())
    total_after = sum(ap50_after.values())
    if class_ids is None and total_after < _MIN_RETAINED_AP50 * total_before:
        ratio = total_after / total_before
        regressions.append(Regression(RegressionType.RESTYLED_SOURCE, ratio=ratio))
    # To a baseline that is far worse on the restyled source, every image seems empty.
    if class_ids is None and 0 < total_after < 2 * total_before:
        fraction = _measure_empty_image_fraction(before, after)
        # A baseline that misses objects in the restyled source misses as many in the target.
        if fraction > _MAX_EMPTY_IMAGE_FRACTION + max(1 - total_before / total_after, 0):
            regressions.append(Regression(RegressionType.EMPTY_IMAGES, ratio=fraction))
    for class_id in sorted(_find_lost_classes(before, after, ap50_before, ap50_after)):
        if class_ids is None or class_id in class_ids:
            regressions.append(Regression(RegressionType.LOST_CLASS, class_id))
    return regressions


def find_false_positive_regressions(
    before: LabelledScores, after: LabelledScores, class_ids: Collection[int]
) -> list[Regression]:
    """Return a regression for each of `class_ids` whose confident false positives have doubled.

    `before` and `after` are the baseline's and the candidate's scores on the same images.
    """
    if not class_ids:
        return []
    false_positives = []
    for matches in (before.match(), after.match()):
        is_confident = matches.score >= CONFIDENT_SCORE_THRESHOLD
        false_positives.append(matches.class_id[is_confident & ~matches.is_true_positive])
    regressions = []
    for class_id in class_ids:
        count_before = int((false_positives[0] == class_id).sum())
        count_after = int((false_positives[1] == class_id).sum())
        if count_after - count_before >= max(_MIN_NEW_FALSE_POSITIVES, count_before):
            ratio = count_after / max(count_before, 1)
            regressions.append(Regression(RegressionType.FALSE_POSITIVES, class_id, ratio))
    return regressions


def measure_size_drift(reference: BoxTable, detections: BoxTable, num_images: int) -> float:
    """Return the median log ratio of a matched detection's side to that of its reference box.

    Args:
        reference, detections: boxes in the same images.
        num_images: the number of those images.

    Returns:
        0 if too few boxes match.
    """
    area_ratios = [torch.empty(0)]
    pairs = zip(
        reference.split_by_image(num_images), detections.split_by_image(num_images), strict=True
    )
    for image_reference, image_detections in pairs:
        matches = find_best_matches(image_reference, image_detections, _SAME_OBJECT_IOU, by="score")
        areas = box_area(image_detections.boxes[matches[matches >= 0]])
        area_ratios.append(areas / box_area(image_reference.boxes[matches >= 0]))
    ratios = torch.cat(area_ratios)
    return ratios.median().log().item() / 2 if len(ratios) >= _MIN_MATCHED_BOXES else 0.0


def _compute_ap50(detections: BoxTable | None, ground_truth: BoxTable | None) -> dict[int, float]:
    if detections is None or ground_truth is None:
        return {}
    return Matches.from_tables(detections, ground_truth).compute_ap50()


def _measure_empty_image_fraction(before: TargetScores, after: TargetScores) -> float:
    """Return the fraction of the candidate's confident boxes that lie in apparently empty images.

    Neither the baseline nor a teacher has a confident box in those. False positives that recur in
    every view raise the agreement score, and this is where they show. Too few such boxes give 0.
    """
    tables = [before.detections, before.scale_normalized_detections, before.teacher_detections]
    references = BoxTable.cat(table for table in tables if table is not None)
    occupied_images = references.filter_by_score(CONFIDENT_SCORE_THRESHOLD).image
    confident = after.detections.filter_by_score(CONFIDENT_SCORE_THRESHOLD)
    count = int(torch.isin(confident.image, occupied_images, invert=True).sum())
    return count / len(confident) if count >= _MIN_NEW_FALSE_POSITIVES else 0.0


def _find_size_drift(
    before: TargetScores, after: TargetScores, class_ids: Collection[int] | None
) -> float | None:
    """Return the ratio of the candidate's box sides to the baseline's, or None if it is small.

    The reference is the baseline's output at the object size that it was trained on.
    """
    reference = before.scale_normalized_detections
    if reference is None:
        reference = before.detections
    reference = reference.filter_by_score(CONFIDENT_SCORE_THRESHOLD)
    if class_ids is not None:
        reference = reference[torch.isin(reference.label, torch.tensor(list(class_ids)))]
    drift = measure_size_drift(reference, after.detections, before.num_images)
    baseline_drift = measure_size_drift(reference, before.detections, before.num_images)
    return math.exp(drift) if abs(drift) > max(_MAX_SIZE_DRIFT, abs(baseline_drift)) else None


def _is_drift_affordable(
    after: TargetScores,
    source_ground_truth: BoxTable | None,
    size_ratio: float,
    change: ScoreChange | None,
) -> bool:
    """Return whether the gain in `change` remains clear even if the whole drift is an error.

    The cost of that error is measured with labels: it is the fraction of its AP50 that the
    candidate loses on the restyled source if its boxes there are scaled by `size_ratio`.
    """
    detections = after.restyled_detections
    ap50 = sum(_compute_ap50(detections, source_ground_truth).values())
    if detections is None or change is None or not ap50:
        return False
    centers = (detections.boxes + detections.boxes.roll(2, 1)) / 2
    drifted = replace(detections, boxes=centers + size_ratio * (detections.boxes - centers))
    lost_fraction = 1 - sum(_compute_ap50(drifted, source_ground_truth).values()) / ap50
    return change.interval[0] > max(lost_fraction, 0) * change.after


def _find_lost_classes(
    before: TargetScores,
    after: TargetScores,
    ap50_before: dict[int, float],
    ap50_after: dict[int, float],
) -> set[int]:
    """Return the classes that the candidate has lost, given both AP50s on the restyled source."""
    lost = _find_faded_classes(before.detections, after.detections)
    confirmed_before = _compute_confirmed(before)
    confirmed_after = _compute_confirmed(after)
    for class_id, ap50 in ap50_before.items():
        is_reliable = ap50 >= _MIN_RELIABLE_AP50
        if is_reliable and ap50_after[class_id] <= ap50 / 2:
            lost.add(class_id)  # the source also shows classes that are rare in the target
        # Lower scores are harmless if the ranking holds, or if they were mostly of false boxes.
        holds_on_target = confirmed_after[class_id] >= confirmed_before[class_id] > 0
        holds_on_source = ap50_after[class_id] >= _MIN_RETAINED_AP50 * ap50
        replaces_errors = not is_reliable and ap50_after[class_id] >= _MIN_RELIABLE_AP50
        if holds_on_source and (holds_on_target or (replaces_errors and confirmed_after[class_id])):
            lost.discard(class_id)
    if before.restyled_detections is not None and after.restyled_detections is not None:
        faded = _find_faded_classes(before.restyled_detections, after.restyled_detections)
        lost |= faded - ap50_before.keys()
    return lost


def _compute_confirmed(scores: TargetScores) -> list[float]:
    (percentages,) = compute_confirmed_percentages(
        scores.detections, scores.reference_detections, scores.expected_counts
    )
    return percentages.tolist()


def _find_faded_classes(before: BoxTable, after: BoxTable) -> set[int]:
    """Return the classes whose sum of squared scores has fallen to a third."""
    faded = set()
    for class_id in before.label.unique().tolist():
        mass_before = before.score[before.label == class_id].square().sum().item()
        mass_after = after.score[after.label == class_id].square().sum().item()
        if mass_before >= max(_MIN_OBJECTS, 3 * mass_after):
            faded.add(class_id)
    return faded
