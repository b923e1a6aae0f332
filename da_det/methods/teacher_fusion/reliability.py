"""How much a precomputed teacher counts, class by class. No target annotation is read."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from da_det.evaluation.disagreement import find_best_matches
from da_det.evaluation.matching import Matches
from da_det.methods.teacher_fusion.calibration import MIN_BOX_COUNT, SAME_OBJECT_IOU
from da_det.structures import BoxTable

HIGH_CONFIDENCE_THRESHOLD = 0.8
_MIN_TEACHER_SCORE = 0.1  # of a box that confirms or contradicts
# Reliability rises from 0 to 1 between these agreements. Unrelated detectors agree at about 0.
_MIN_AGREEMENT = 0.2
_FULL_AGREEMENT = 0.5


@dataclass(frozen=True)
class DetectionPair:
    """The teacher's calibrated detections and the initial model's, in the same images."""

    teacher: BoxTable
    student: BoxTable


def estimate_reliability(
    target: DetectionPair, source: DetectionPair, source_ground_truth: BoxTable, num_classes: int
) -> Tensor:
    """Return (K,) weights from 0, for a teacher that is ignored, to 1.

    A weak detector misses many objects, but its highest-scoring boxes are mostly correct. A usable
    teacher detects those too, whether it is better or worse overall. Its agreement is

        (confirmed - contradicted + m * prior) / (boxes + m)

    where a box is contradicted if the teacher prefers another class for it, which counts against
    both classes. Each box counts by its score. The prior is the ratio of the two models' AP50 on
    the source, and counts as m = `MIN_BOX_COUNT` boxes. It decides where the initial model finds
    too little, or is unsure of what it finds.

    Args:
        target: detections in a sample of target images.
        source: detections in labelled source images, which may be none.
        source_ground_truth: the annotations of those.
        num_classes: K.
    """
    teacher_ap50 = Matches.from_tables(source.teacher, source_ground_truth).compute_ap50()
    student_ap50 = Matches.from_tables(source.student, source_ground_truth).compute_ap50()
    prior = torch.zeros(num_classes)
    for class_id, ap50 in teacher_ap50.items():
        prior[class_id] = ap50 / max(student_ap50[class_id], ap50, 1.0)

    references = _select_reference_boxes(target.student, num_classes)
    teacher_classes = _get_matched_classes(references, target.teacher)
    is_confirmed = teacher_classes == references.label
    is_contradicted = ~is_confirmed & (teacher_classes >= 0)

    def sum_scores(class_ids: Tensor, rows: Tensor | slice) -> Tensor:
        return torch.zeros(num_classes).index_add(0, class_ids[rows], references.score[rows])

    conflicting_scores = sum_scores(teacher_classes, is_contradicted)
    vote_sums = sum_scores(references.label, is_confirmed)
    vote_sums -= sum_scores(references.label, is_contradicted) + conflicting_scores
    box_counts = sum_scores(references.label, slice(None)) + conflicting_scores
    agreement = (vote_sums + MIN_BOX_COUNT * prior) / (box_counts + MIN_BOX_COUNT)
    return ((agreement - _MIN_AGREEMENT) / (_FULL_AGREEMENT - _MIN_AGREEMENT)).clamp(0, 1)


def _select_reference_boxes(detections: BoxTable, num_classes: int) -> BoxTable:
    """Return each class's high-confidence boxes, or its `MIN_BOX_COUNT` best, ordered by image."""
    tables = []
    for class_id in range(num_classes):
        ranked = detections[detections.label == class_id].sort_by_score()
        num_confident = len(ranked.filter_by_score(HIGH_CONFIDENCE_THRESHOLD))
        tables.append(ranked[: max(num_confident, MIN_BOX_COUNT)])
    references = BoxTable.cat(tables)
    return references[references.image.argsort(stable=True)]


def _get_matched_classes(references: BoxTable, detections: BoxTable) -> Tensor:
    """Return the class of the best detection on each reference box, or -1 if there is none."""
    detections = detections.filter_by_score(_MIN_TEACHER_SCORE)
    class_ids = [torch.empty(0, dtype=torch.long)]
    for image_index in references.image.unique():
        boxes = references[references.image == image_index]
        candidates = detections[detections.image == image_index]
        matches = find_best_matches(
            _remove_classes(boxes), _remove_classes(candidates), SAME_OBJECT_IOU, by="score"
        )
        class_ids.append(F.pad(candidates.label, (0, 1), value=-1)[matches])
    return torch.cat(class_ids)


def _remove_classes(table: BoxTable) -> BoxTable:
    return replace(table, label=torch.zeros_like(table.label))
