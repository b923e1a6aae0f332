"""Fusing a precomputed teacher's detections with those of the student, old or current."""

from dataclasses import dataclass, replace

import torch
from detectron2.structures import Boxes, Instances
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_iou, nms

from da_det.methods.teacher_fusion.calibration import SAME_OBJECT_IOU
from da_det.structures import BoxTable

# The weight of a fully reliable teacher. The other model gets less, because its errors are the
# student's own, and would otherwise reinforce themselves.
_MAX_TEACHER_WEIGHT = 2 / 3
# The score that a label needs, both fused and from the teacher alone. It exceeds 1/3, so a box that
# only the initial model adds to a consensus is never a label.
LABEL_THRESHOLD = 0.35
# Any other box above this score of the teacher is ignored. If the mean teacher could also have a
# region labelled or ignored, a false positive would never be a negative again, and they multiply.
_IGNORE_THRESHOLD = 0.25
# The score that the mean teacher needs in a class for which the other teacher has no weight.
_EMA_ONLY_THRESHOLD = 0.5
_DUPLICATE_IOU = 0.6


@dataclass(frozen=True)
class _FusedBoxes:
    table: BoxTable
    teacher_scores: Tensor  # (D,), 0 for a box that the teacher lacks


def compute_consensus(teacher: BoxTable, student: BoxTable, reliability: Tensor) -> BoxTable:
    """Return the weighted mean of two models' detections in the same images, ordered by image.

    Boxes of one class are matched one to one. The fused score is the weighted mean of both
    probabilities, with 0 for a missing box, and a pair's box is their mean by weighted score.

    Args:
        teacher: the precomputed teacher's calibrated detections.
        student: those of a model whose errors differ from the teacher's.
        reliability: (K,), from `estimate_reliability`.
    """
    num_images = int(torch.cat([teacher.image, student.image, torch.tensor([0])]).max()) + 1
    pairs = zip(teacher.split_by_image(num_images), student.split_by_image(num_images), strict=True)
    return BoxTable.cat(_average_boxes(first, second, reliability).table for first, second in pairs)


def fuse_detections(
    teacher: Instances, ema: Instances, reliability: Tensor
) -> tuple[Instances, Boxes]:
    """Return the pseudo-labels of an image, and its regions that are neither objects nor negatives.

    The boxes are averaged as in `compute_consensus`. The mean teacher confirms and refines a
    reliable teacher's boxes, and adds none of its own.

    Args:
        teacher: calibrated `pred_boxes`, `pred_classes` and `scores`, on the CPU.
        ema: the mean teacher's, in the same form.
        reliability: (K,), from `estimate_reliability`.
    """
    fused = _average_boxes(_to_table(teacher), _to_table(ema), reliability)
    table = fused.table
    reliability = reliability[table.label]
    thresholds = _EMA_ONLY_THRESHOLD + (LABEL_THRESHOLD - _EMA_ONLY_THRESHOLD) * reliability
    is_supported = fused.teacher_scores >= LABEL_THRESHOLD * reliability
    label_rows = ((table.score > thresholds) & is_supported).nonzero().flatten()
    # An object gets one class: the likelier, unless the teacher is unable to detect the other.
    priorities = table.score + 1 - reliability
    label_rows = label_rows[nms(table.boxes[label_rows], priorities[label_rows], _DUPLICATE_IOU)]
    labels = Instances(
        teacher.image_size,
        gt_boxes=Boxes(table.boxes[label_rows]),
        gt_classes=table.label[label_rows],
    )
    is_ignored = fused.teacher_scores > _IGNORE_THRESHOLD
    is_ignored[label_rows] = False
    return labels, Boxes(table.boxes[is_ignored])


def _to_table(detections: Instances) -> BoxTable:
    """Return the `detections` of one image, with the boxes still in pixels."""
    class_ids = detections.pred_classes
    boxes = detections.pred_boxes.tensor
    return BoxTable(torch.zeros_like(class_ids), class_ids, detections.scores, boxes, class_ids < 0)


def _average_boxes(teacher: BoxTable, student: BoxTable, reliability: Tensor) -> _FusedBoxes:
    """Fuse the detections of one image."""
    teacher_rows, student_rows = _match_boxes(teacher, student)
    is_student_only = torch.ones(len(student), dtype=torch.bool)
    is_student_only[student_rows] = False
    table = BoxTable.cat([teacher, student[is_student_only]])
    is_teacher_row = torch.arange(len(table)) < len(teacher)
    teacher_scores = table.score * is_teacher_row
    student_scores = table.score * ~is_teacher_row
    student_scores[teacher_rows] = student.score[student_rows]

    teacher_weights = _MAX_TEACHER_WEIGHT * reliability[table.label]
    scores = student_scores.lerp(teacher_scores, teacher_weights)
    student_fractions = (1 - teacher_weights) * student_scores / scores
    table.boxes[teacher_rows] = table.boxes[teacher_rows].lerp(
        student.boxes[student_rows], student_fractions[teacher_rows, None]
    )
    return _FusedBoxes(replace(table, score=scores), teacher_scores)


def _match_boxes(first: BoxTable, second: BoxTable) -> tuple[Tensor, Tensor]:
    """Return the rows of matching boxes in `first` and in `second`. High scores have priority."""
    ious = box_iou(first.boxes, second.boxes).nan_to_num()
    can_match = (ious > SAME_OBJECT_IOU) & (first.label[:, None] == second.label)
    affinities = can_match * ious * first.score[:, None] * second.score
    rows, columns = map(torch.from_numpy, linear_sum_assignment(affinities, maximize=True))
    is_match = affinities[rows, columns] > 0
    return rows[is_match], columns[is_match]
