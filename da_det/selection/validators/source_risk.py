"""Accuracy on the source."""

from da_det.evaluation.matching import Matches
from da_det.selection.outputs import TargetOutputs
from da_det.selection.validators.registry import VALIDATORS


@VALIDATORS.register("source_risk")
def score_source_ap50(outputs: TargetOutputs) -> float:
    """Return the AP50 of `outputs.source`, or 100 minus the source risk. It ignores the target."""
    return Matches.from_tables(outputs.source.detections, outputs.source_truth).compute_mean_ap50()
