"""The default validator.

Shapes: N target images, M source images, K classes, B weightings of the images.
"""

import numpy as np
from torch import Tensor

from da_det.evaluation.matching import Matches
from da_det.selection.outputs import TargetOutputs
from da_det.selection.validators.confidence import score_confidence
from da_det.selection.validators.registry import VALIDATORS
from da_det.structures import BoxTable

_TIE_BREAK_WEIGHT = 1e-3  # of the confidence, which orders models whose agreement is 0


@VALIDATORS.register("agreement")
def score_agreement(outputs: TargetOutputs) -> float:
    """Return `compute_agreement` of `outputs`, or 0 for a collapsed model."""
    if outputs.is_collapsed:
        return 0.0
    source_matches = None
    if outputs.source_truth:
        source_matches = Matches.from_tables(outputs.restyled_detections, outputs.source_truth)
    (agreement,) = compute_agreement(
        outputs.found, outputs.reference_detections, outputs.expected_counts, source_matches
    )
    return float(agreement) + _TIE_BREAK_WEIGHT * score_confidence(outputs)


def compute_agreement(
    detections: BoxTable,
    reference_detections: BoxTable,
    expected_counts: Tensor,
    source_matches: Matches | None,
    target_weights: np.ndarray | None = None,
    source_weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return (B,) means over classes of sqrt(restyled AP50 * confirmed percentage), from 0 to 100.

    The restyled AP50 has true labels, but covers only the part of the shift that restyling
    imitates. The confirmed percentage is measured on the target: it counts a class's n best
    detections that are also among the n best reference detections. Both depend only on the order
    of the scores, so higher confidence alone gains nothing.

    Args:
        detections, reference_detections: two sets of boxes in the target images.
        expected_counts: (K,), the n of each class.
        source_matches: the matched detections in the restyled source images. If None, the score is
            the confirmed percentage alone.
        target_weights, source_weights: (B, N) and (B, M) image weights. By default, B is 1 and
            each image counts once.
    """
    confirmed = compute_confirmed_percentages(
        detections, reference_detections, expected_counts, target_weights
    )
    if source_matches is None:
        return confirmed.sum(1) / max(int(expected_counts.count_nonzero()), 1)

    if source_weights is None:
        source_weights = np.ones((1, source_matches.num_images))
    ap50 = source_matches.compute_weighted_ap50(source_weights)
    class_scores = np.sqrt(ap50 * confirmed[:, : ap50.shape[1]])
    return np.nansum(class_scores, axis=1) / np.isfinite(class_scores).sum(1).clip(1)


def compute_confirmed_percentages(
    detections: BoxTable,
    reference_detections: BoxTable,
    expected_counts: Tensor,
    target_weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return the (B, K) confirmed percentages of `compute_agreement`, whose arguments these are."""
    counts = expected_counts.numpy()
    matches = Matches.from_tables(
        _keep_top_boxes(detections, counts), _keep_top_boxes(reference_detections, counts)
    )
    if target_weights is None:
        target_weights = np.ones((1, matches.image_index.max(initial=0) + 1))
    confirmed_counts = np.zeros((target_weights.shape[1], len(counts)))
    np.add.at(confirmed_counts, (matches.image_index, matches.class_id), matches.is_true_positive)
    return 100 * target_weights @ confirmed_counts / counts.clip(1)


def _keep_top_boxes(table: BoxTable, counts: np.ndarray) -> BoxTable:
    ranked = table.sort_by_score()
    return BoxTable.cat(
        ranked[ranked.label == class_id][:count] for class_id, count in enumerate(counts)
    )
