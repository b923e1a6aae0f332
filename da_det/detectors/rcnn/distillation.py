"""ALDI++'s soft distillation from one R-CNN to another."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from torch import Tensor

from da_det.detectors.feature_maps import select_images
from da_det.detectors.rcnn.heads import run_box_head, run_rpn_head
from da_det.structures import ForwardPass


def compute_distillation_losses(
    student: Any,
    student_pass: ForwardPass,
    teacher: Any,
    teacher_pass: ForwardPass,
    labels: list[Instances],
) -> dict[str, Tensor]:
    """Return the R-CNN's four losses, with the teacher's outputs as their targets.

    Args:
        student: the `GeneralizedRCNN` that trains.
        student_pass: its forward pass, of which only the unlabelled images are used.
        teacher: the frozen `GeneralizedRCNN`.
        teacher_pass: its forward pass over those images, with the same geometry.
        labels: the pseudo-labels by which anchors and RoIs are sampled.
    """
    rpn = student.proposal_generator
    images, padded_features = select_images(student_pass, student_pass.unlabelled)
    # The student's batch may have more padding, because of its source images.
    features = {
        name: padded_features[name][:, :, : feature.shape[2], : feature.shape[3]]
        for name, feature in teacher_pass.features.items()
    }

    anchors, anchor_logits, anchor_deltas = run_rpn_head(rpn, features)
    _, teacher_anchor_logits, teacher_anchor_deltas = run_rpn_head(
        teacher.proposal_generator, teacher_pass.features
    )
    anchor_labels = torch.stack(rpn.label_and_sample_anchors(anchors, labels)[0])
    is_sampled = anchor_labels >= 0
    is_positive = anchor_labels == 1
    objectness_logits = torch.cat(anchor_logits, 1)[is_sampled]
    objectness_targets = torch.cat(teacher_anchor_logits, 1)[is_sampled].sigmoid()
    anchor_errors = (
        torch.cat(anchor_deltas, 1)[is_positive] - torch.cat(teacher_anchor_deltas, 1)[is_positive]
    )

    proposals = rpn.predict_proposals(anchors, anchor_logits, anchor_deltas, images.image_sizes)
    rois = student.roi_heads.label_and_sample_proposals(proposals, labels)
    _, logits, deltas = run_box_head(student.roi_heads, images, features, rois)
    _, teacher_logits, teacher_deltas = run_box_head(
        teacher.roi_heads, teacher_pass.images, teacher_pass.features, rois
    )
    teacher_classes = teacher_logits.argmax(1)
    is_foreground = teacher_classes < logits.shape[1] - 1
    # (R, K), or (R, 1) if the regression is class-agnostic.
    box_errors = (deltas - teacher_deltas).unflatten(1, (-1, 4)).abs().sum(2)
    columns = teacher_classes.clamp(max=box_errors.shape[1] - 1)
    box_errors = box_errors.gather(1, columns[:, None])[is_foreground]
    num_rois = max(len(logits), 1)
    return {
        "loss_cls": F.cross_entropy(logits, teacher_logits.softmax(1), reduction="sum") / num_rois,
        "loss_box_reg": box_errors.sum() / num_rois,
        "loss_rpn_cls": F.binary_cross_entropy_with_logits(objectness_logits, objectness_targets),
        "loss_rpn_loc": anchor_errors.abs().sum() / max(anchor_errors.numel(), 1),
    }
