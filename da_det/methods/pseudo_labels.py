"""Naming and weighting the detector's losses on pseudo-labels."""

from torch import Tensor

from da_det.detectors import Detector
from da_det.structures import ForwardPass, PseudoLabels, get_loss_scale


def weight_pseudo_label_losses(
    losses: dict[str, Tensor],
    pseudo_labels: PseudoLabels,
    forward_pass: ForwardPass,
    detector: Detector,
) -> dict[str, Tensor]:
    """Return losses as they enter the total loss and the log.

    Args:
        losses: scalars under the detector's loss names.
        pseudo_labels: the labels that gave them, with their prefix and weight.
        forward_pass: the pass whose unlabelled images they belong to.
        detector: tells which losses train box regression.
    """
    weight = pseudo_labels.loss_weight * get_loss_scale(forward_pass.batch[forward_pass.unlabelled])
    return {
        pseudo_labels.loss_prefix + name.removeprefix("loss_"): weight * loss
        for name, loss in losses.items()
        if pseudo_labels.trains_box_regression or not detector.is_box_loss(name)
    }
