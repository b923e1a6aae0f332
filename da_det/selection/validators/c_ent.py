"""The classifier's entropy."""

import torch

from da_det.selection.outputs import TargetOutputs
from da_det.selection.validators.registry import VALIDATORS, requires_outputs


@VALIDATORS.register("c_ent")
@requires_outputs("rois")
def score_classifier_entropy(outputs: TargetOutputs) -> float:
    """Return the mean of sum_c p_c ln p_c over `outputs.probabilities` (Morerio et al. 2018).

    It cannot tell a confident error from a confident success.
    """
    return -torch.special.entr(outputs.probabilities).sum(1).mean().item()
