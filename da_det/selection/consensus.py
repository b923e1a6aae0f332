"""Pseudo ground truth for a verdict: the boxes on which a teacher and the initial model agree."""

import torch

from da_det.evaluation.disagreement import find_unmatched
from da_det.methods.teacher_fusion.calibration import MIN_BOX_COUNT, SAME_OBJECT_IOU
from da_det.methods.teacher_fusion.fusion import LABEL_THRESHOLD, compute_consensus
from da_det.methods.teacher_fusion.reliability import HIGH_CONFIDENCE_THRESHOLD
from da_det.selection.scores import TargetScores
from da_det.structures import BoxTable


def build_reference_labels(baseline: TargetScores) -> BoxTable | None:
    """Return the confident boxes of the consensus in the sample of `baseline`.

    The teacher alone would favour any model that copies its errors. So the initial model's highly
    confident boxes count too, and a candidate loses by following the teacher in missing them.

    Returns:
        None without a teacher, or if it has too few boxes in most classes to represent the model.
    """
    teacher = baseline.teacher_detections
    initial = baseline.scale_normalized_detections
    if teacher is None or initial is None:
        return None
    num_classes = len(baseline.expected_counts)
    initial = initial[torch.isin(initial.label, teacher.label)]
    labels = compute_consensus(teacher, initial, torch.ones(num_classes))
    labels = labels.filter_by_score(LABEL_THRESHOLD)
    pairs = zip(
        initial.filter_by_score(HIGH_CONFIDENCE_THRESHOLD).split_by_image(baseline.num_images),
        labels.split_by_image(baseline.num_images),
        strict=True,
    )
    missed = [boxes[find_unmatched(boxes, others, SAME_OBJECT_IOU)] for boxes, others in pairs]
    labels = BoxTable.cat([labels, *missed])
    is_covered = labels.label.bincount(minlength=num_classes) >= MIN_BOX_COUNT
    is_common = is_covered | (baseline.expected_counts >= MIN_BOX_COUNT)
    if not is_covered.any() or 2 * is_covered.sum() < is_common.sum():
        return None
    return labels[is_covered[labels.label]]


def covers_all_classes(labels: BoxTable, baseline: TargetScores) -> bool:
    """Return whether the reference `labels` of `baseline` have every class that is not rare."""
    common_classes = (baseline.expected_counts >= MIN_BOX_COUNT).nonzero().flatten()
    return bool(torch.isin(common_classes, labels.label).all())
