"""How much worse a detector works on a target than on a reference domain, without target labels.

For a box with the probability p, let q be that of its match in a second view of the image.

- The count, sum(p) per image, falls if objects are missed.
- The precision is the average precision that the boxes would have if each were true with the
  probability p and no object were missed. It falls if sure and unsure boxes no longer separate.
- The agreement, sum(p^2 q) / sum(p^2), falls if boxes are unstable.
- The distance of the deep features grows even if the detector is wrong with confidence.

All four also change without a domain shift: a model is surer on its training images, and a target
may have fewer objects. So they count only as far as the early features show other images:

    x = shift_weight * (precision_drop + (agreement_drop + count_drop) / 2 + w * deep_distance)
    degradation = 1 - exp(-x)

Shapes: N images, K classes, F features, B = 1 + the number of bootstrap resamples.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from da_det.domain_shift.domain_outputs import DomainOutputs

_NUM_RESAMPLES = 200
_CONFIDENCE = 0.9
_PRIOR_BOX_COUNT = 10  # a class with this many boxes in the reference has half the weight
_UNSHIFTED_WEIGHT = 0.1  # above 0, so that nearly unshifted targets still have an order
_EPSILON = 1e-9


@dataclass(frozen=True)
class Estimate:
    """A value of a sample, and the bounds of its 90% bootstrap interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_resamples(cls, values: np.ndarray) -> "Estimate":
        """Summarise (B,) `values`, of which the first is that of the sample itself."""
        low, high = np.quantile(values[1:], [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2])
        return cls(float(values[0]), float(min(low, values[0])), float(max(high, values[0])))


@dataclass(frozen=True)
class DegradationModel:
    """The constants that combine the signals. benchmarks/survey.py cross-validates them.

    Attributes:
        unshifted_distance: the early features' distance up to which images count as unshifted.
        shifted_distance: the distance from which the signals count in full.
        deep_distance_weight: w in the module's docstring.
    """

    unshifted_distance: float = 0.35
    shifted_distance: float = 0.55
    deep_distance_weight: float = 0.1


@dataclass(frozen=True)
class Degradation:
    """The comparison of one target with the reference.

    Attributes:
        total: from 0, for no sign of a loss, to 1.
        precision_drop, agreement_drop, count_drop: the fraction by which each statistic is lower
            than in the reference, averaged over the classes. Negative if it is higher.
        class_agreement_drops, class_count_drops: the same for each class.
        early_distance: see `compute_feature_distance`.
        is_shifted: whether that exceeds `DegradationModel.unshifted_distance`.
    """

    total: Estimate
    precision_drop: Estimate
    agreement_drop: Estimate
    count_drop: Estimate
    class_agreement_drops: list[Estimate]
    class_count_drops: list[Estimate]
    early_distance: float
    is_shifted: bool


@dataclass(frozen=True)
class DetectionStatistics:
    """One domain's (B, K) statistics, as the module's docstring defines them."""

    count: np.ndarray
    precision: np.ndarray
    agreement: np.ndarray


def compute_detection_statistics(
    outputs: DomainOutputs, num_classes: int, seed: int = 0
) -> DetectionStatistics:
    """Bootstrap the images of `outputs`, of a model with `num_classes` classes, from `seed`."""
    table = outputs.detections
    num_images = outputs.num_images
    generator = np.random.default_rng(seed)
    resamples = generator.multinomial(num_images, [1 / num_images] * num_images, _NUM_RESAMPLES)
    image_weights = np.vstack([np.ones(num_images), resamples])
    order = table.score.argsort(descending=True, stable=True)
    count, precision, agreement = np.zeros((3, len(image_weights), num_classes))
    for class_id in table.label.unique().tolist():
        rows = order[table.label[order] == class_id]
        weights = image_weights[:, table.image[rows].numpy()]
        scores = table.score[rows].numpy()
        true_positives = weights * scores
        totals = true_positives.sum(1)
        precision_curves = true_positives.cumsum(1) / weights.cumsum(1).clip(_EPSILON)
        stable_scores = scores * outputs.matched_scores[rows].numpy()
        count[:, class_id] = totals / num_images
        precision[:, class_id] = (true_positives * precision_curves).sum(1) / totals.clip(_EPSILON)
        agreement[:, class_id] = (true_positives @ stable_scores) / (true_positives @ scores).clip(
            _EPSILON
        )
    return DetectionStatistics(count, precision, agreement)


def compute_feature_distance(first: Tensor, second: Tensor) -> float:
    """Return the root mean square, over the features, of the standardised difference of means.

    The expected contribution of sampling noise is subtracted, so that two samples of one domain
    have a distance near 0 whatever their size.

    Args:
        first, second: (N, F) features of two samples of images.
    """
    if not first.shape[1]:
        return 0.0
    first_variance = first.var(0, correction=min(len(first) - 1, 1))
    second_variance = second.var(0, correction=min(len(second) - 1, 1))
    variance = (first_variance + second_variance) / 2 + _EPSILON
    # A single image shows no variance, so it is assumed to vary like the other sample.
    if min(len(first), len(second)) == 1:
        variance = first_variance = second_variance = 2 * variance
    noise = first_variance / len(first) + second_variance / len(second)
    squared_distances = ((first.mean(0) - second.mean(0)) ** 2 - noise) / variance
    return squared_distances.mean().clamp(min=0).sqrt().item()


def estimate_degradation(
    target: DomainOutputs,
    reference: DomainOutputs,
    num_classes: int,
    model: DegradationModel | None = None,
) -> Degradation:
    """Compare a detector's outputs on a `target` with those on a `reference` domain.

    Args:
        target, reference: from `compute_domain_outputs`.
        num_classes: the number of the detector's classes.
        model: by default, `DegradationModel()`.
    """
    model = model or DegradationModel()
    actual = compute_detection_statistics(target, num_classes, seed=1)
    expected = compute_detection_statistics(reference, num_classes)
    agreement_drops = 1 - actual.agreement / expected.agreement.clip(_EPSILON)
    precision_drops = 1 - actual.precision / expected.precision.clip(_EPSILON)
    count_drops = 1 - actual.count / expected.count.clip(_EPSILON)

    # Like AP, the average weights classes equally, except those that are too rare to measure.
    box_counts = expected.count[0] * reference.num_images
    class_weights = box_counts / (box_counts + _PRIOR_BOX_COUNT)
    class_weights /= max(class_weights.sum(), _EPSILON)
    precision_drop = precision_drops.clip(-1) @ class_weights
    agreement_drop = agreement_drops.clip(-1) @ class_weights
    count_drop = count_drops.clip(-1) @ class_weights

    early_distance = compute_feature_distance(target.early_features, reference.early_features)
    deep_distance = compute_feature_distance(target.deep_features, reference.deep_features)
    distances = [0, model.unshifted_distance, model.shifted_distance]
    shift_weight = float(np.interp(early_distance, distances, [0, _UNSHIFTED_WEIGHT, 1]))
    evidence = precision_drop.clip(0) + (agreement_drop.clip(0) + count_drop.clip(0)) / 2
    evidence += model.deep_distance_weight * deep_distance
    return Degradation(
        total=Estimate.from_resamples(1 - np.exp(-shift_weight * evidence)),
        precision_drop=Estimate.from_resamples(precision_drop),
        agreement_drop=Estimate.from_resamples(agreement_drop),
        count_drop=Estimate.from_resamples(count_drop),
        class_agreement_drops=[Estimate.from_resamples(x) for x in agreement_drops.T],
        class_count_drops=[Estimate.from_resamples(x) for x in count_drops.T],
        early_distance=early_distance,
        is_shifted=early_distance > model.unshifted_distance,
    )
