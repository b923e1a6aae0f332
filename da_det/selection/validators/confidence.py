"""The classifier's confidence in objects."""

from da_det.selection.outputs import TargetOutputs
from da_det.selection.validators.registry import VALIDATORS


@VALIDATORS.register("confidence")
def score_confidence(outputs: TargetOutputs) -> float:
    """Return the mean of `outputs.peaks`. Self-training inflates it."""
    return outputs.peaks.mean().item()
