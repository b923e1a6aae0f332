"""Label-free scores of a detector, one per file and registered by name. Higher is better."""

from da_det.selection.outputs import TargetOutputs
from da_det.selection.validators import (  # noqa: F401  (they register themselves)
    agreement,
    c_ent,
    confidence,
    dev,
    guarded_snd,
    snd,
    source_risk,
)
from da_det.selection.validators.registry import VALIDATORS

__all__ = ["VALIDATORS", "TargetOutputs"]
