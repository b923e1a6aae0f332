"""A variant of SND that a collapsed or all-background detector cannot win."""

from da_det.selection.outputs import TargetOutputs
from da_det.selection.validators.confidence import score_confidence
from da_det.selection.validators.registry import VALIDATORS, requires_outputs
from da_det.selection.validators.snd import score_snd


@VALIDATORS.register("guarded_snd")
@requires_outputs("rois")
def score_guarded_snd(outputs: TargetOutputs) -> float:
    """Return the SND of `outputs` times their confidence, or 0 for a degenerate model.

    A detector raises its SND by classifying more RoIs as background or by losing a rare class, but
    its confidence then falls faster. A model is degenerate if it has collapsed, or if it has
    several classes and predicts only one.
    """
    foreground_votes = outputs.votes[:-1]
    if outputs.is_collapsed or foreground_votes.count_nonzero() < min(len(foreground_votes), 2):
        return 0.0
    return score_snd(outputs) * score_confidence(outputs)
