"""Maps from a detector's scores to the probability that a detection is a true positive."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

# With fewer true or false positives than this, the data do not determine the two coefficients.
_MIN_OUTCOME_COUNT = 10
# Scores are clamped to [_EPSILON, 1 - _EPSILON], so that their logits are finite.
_EPSILON = 1e-6


class ScoreCalibration:
    """Platt scaling: probability = sigmoid(slope * logit(score) + intercept), with slope > 0.

    Platt 1999, "Probabilistic Outputs for Support Vector Machines". All classes share one map, so
    calibration never changes the ranking of detections.

    Attributes:
        coefficients: (slope, intercept), or None until `fit` or `load_state_dict` sets them.
    """

    def __init__(self) -> None:
        self.coefficients: tuple[float, float] | None = None

    @property
    def is_fitted(self) -> bool:
        return self.coefficients is not None

    def __call__(self, scores: Tensor) -> Tensor:
        """Return the probability of each element of `scores`. Requires `is_fitted`."""
        assert self.coefficients is not None
        slope, intercept = self.coefficients
        return (slope * scores.float().logit(_EPSILON) + intercept).sigmoid()

    def fit(self, scores: Tensor, is_true_positive: Tensor) -> bool:
        """Fit the coefficients by maximum likelihood, with Platt's smoothed targets.

        Args:
            scores: (D,) uncalibrated scores of detections in labelled images.
            is_true_positive: (D,) bool, whether each detection matches a ground-truth box.

        Returns:
            False, with the coefficients unchanged, if either outcome is too rare or higher scores
            are not more often true positives.
        """
        num_positives = int(is_true_positive.sum())
        num_negatives = len(scores) - num_positives
        if min(num_positives, num_negatives) < _MIN_OUTCOME_COUNT:
            return False
        logits = scores.double().logit(_EPSILON)
        if not logits.std() > 0:
            return False
        # Smoothing keeps the slope finite if a threshold separates the two outcomes.
        targets = torch.full_like(logits, 1 / (num_negatives + 2))
        targets[is_true_positive] = (num_positives + 1) / (num_positives + 2)
        slope, intercept = _fit_logistic_regression(logits, targets)
        if not slope > 0:
            return False
        self.coefficients = (slope, intercept)
        return True

    def state_dict(self) -> dict[str, float]:
        """Return the coefficients for a checkpoint, or an empty dict if there are none."""
        if self.coefficients is None:
            return {}
        slope, intercept = self.coefficients
        return {"slope": slope, "intercept": intercept}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Restore `state`, a result of `state_dict`."""
        self.coefficients = (state["slope"], state["intercept"]) if state else None


def invert_focal_loss(scores: Tensor, alpha: float, gamma: float) -> Tensor:
    """Return the probability q for which the expected focal loss is minimal at each score p.

        q / (1 - q) = (1 - alpha) slope(p) / (alpha slope(1 - p)),

    where slope(p) is the derivative of -p^gamma ln(1 - p).

    Args:
        scores: any shape, in [0, 1].
        alpha: the weight of positives. A negative value weights both outcomes equally.
        gamma: the focusing exponent.
    """

    def compute_slope(p: Tensor) -> Tensor:
        return p**gamma * (1 / (1 - p) - gamma * (1 - p).log() / p)

    if alpha < 0:
        alpha = 0.5
    scores = scores.float().clamp(1e-4, 1 - 1e-4)
    negative_slope = (1 - alpha) * compute_slope(scores)
    return negative_slope / (negative_slope + alpha * compute_slope(1 - scores))


def invert_background_weight(scores: Tensor, weight: float) -> Tensor:
    """Return the probabilities behind the `scores` of a class-weighted cross-entropy.

    Args:
        scores: any shape, in [0, 1].
        weight: the loss weight of the background class, which divides the odds of an object.
    """
    return weight * scores / (weight * scores + 1 - scores)


@torch.enable_grad()
def _fit_logistic_regression(inputs: Tensor, targets: Tensor) -> tuple[float, float]:
    """Return the slope and intercept that predict (D,) soft `targets` from (D,) `inputs`."""
    mean = inputs.mean()
    std = inputs.std()
    standardized = (inputs - mean) / std
    weights = inputs.new_zeros(2, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(weights[0] * standardized + weights[1], targets)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    slope = weights[0] / std
    return slope.item(), (weights[1] - slope * mean).item()
