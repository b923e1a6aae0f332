"""The losses of ground truth and of pseudo-labels, from one call of the heads.

A step on a GPU is bound by the number of kernel launches, which this halves for the heads.
"""

from typing import Any

from detectron2.modeling.matcher import Matcher
from detectron2.structures import Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from da_det.detectors.attribute_overrides import override_attributes
from da_det.detectors.optimized.rois import (
    BatchedBoxPredictor,
    BatchedRes5ROIHeads,
    BatchedStandardROIHeads,
    log_sample_counts,
)
from da_det.detectors.rcnn.heads import run_box_head
from da_det.structures import ForwardPass


def supports_joint_losses(roi_heads: Any) -> bool:
    """Return whether `roi_heads` predicts only boxes, in one stage, for each RoI independently."""
    batch_norm_types = (nn.BatchNorm2d, nn.SyncBatchNorm)
    return (
        type(roi_heads) in (BatchedStandardROIHeads, BatchedRes5ROIHeads)
        and type(roi_heads.proposal_matcher) is Matcher
        and type(roi_heads.box_predictor) is BatchedBoxPredictor
        and not (roi_heads.mask_on or getattr(roi_heads, "keypoint_on", False))
        and not any(isinstance(module, batch_norm_types) for module in roi_heads.modules())
    )


def compute_joint_losses(
    model: Any, forward_pass: ForwardPass, proposals: list[Instances], labels: list[Instances]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the losses of the labelled images, and those of the unlabelled images.

    Args:
        model: a `GeneralizedRCNN` with a `BatchedRPN`, for which `supports_joint_losses` holds.
        forward_pass: the backbone's pass over all images.
        proposals: the proposals of every image of `forward_pass`.
        labels: the ground truth or pseudo-labels of every image of `forward_pass`.
    """
    rpn = model.proposal_generator
    roi_heads = model.roi_heads
    anchor_samples = rpn.sample_anchors(forward_pass.features, labels)
    rois, sample_counts = roi_heads.sample_proposals(proposals, labels)
    _, logits, deltas = run_box_head(roi_heads, forward_pass.images, forward_pass.features, rois)
    roi_counts = [
        sum(map(len, rois[forward_pass.labelled])),
        sum(map(len, rois[forward_pass.unlabelled])),
    ]
    labelled_predictions, unlabelled_predictions = zip(
        logits.split(roi_counts), deltas.split(roi_counts), strict=True
    )

    def compute_losses(indices: slice, predictions: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        log_sample_counts(sample_counts[indices])
        roi_losses = roi_heads.box_predictor.losses(predictions, rois[indices])
        samples = [tensor[indices] for tensor in anchor_samples]
        return roi_losses | rpn.compute_sampled_losses(*samples)

    # The caller's name scope applies only to the statistics of the unlabelled images.
    with override_attributes([get_event_storage()], _current_prefix=""):
        labelled_losses = compute_losses(forward_pass.labelled, labelled_predictions)
    return labelled_losses, compute_losses(forward_pass.unlabelled, unlabelled_predictions)
