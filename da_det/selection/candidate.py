"""A model together with its measurements."""

from dataclasses import dataclass

from da_det.models.model_spec import ModelSpec
from da_det.selection.scores import ModelScores


@dataclass(frozen=True)
class Candidate:
    """A model that a verdict may choose.

    Attributes:
        model: its config and weights.
        iteration: the 0-based training iteration after which it was scored, or -1 for the baseline.
        scores: its measurements.
    """

    model: ModelSpec
    iteration: int
    scores: ModelScores

    @property
    def num_steps(self) -> int:
        """The number of training steps that the model has taken in its stage."""
        return self.iteration + 1
