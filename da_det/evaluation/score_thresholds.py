"""Deployment settings: a score threshold for each class, and the limit on boxes per image."""

from collections.abc import Sequence

import numpy as np

from da_det.evaluation.matching import CONFIDENT_SCORE_THRESHOLD, Matches
from da_det.structures import BoxTable

_THRESHOLDS = np.arange(1, 100) / 100
# The number of errors that a threshold must avoid to replace the default: a constant, plus a term
# that is proportional to its distance from the default.
_MIN_AVOIDED_ERRORS = 2
_AVOIDED_ERRORS_PER_DISTANCE = 8
_MIN_PLAUSIBLE_SCORE = 0.2  # any detector reaches the limit with boxes that score less


def choose_score_thresholds(
    matches: Matches, num_images: int, class_names: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Choose a score threshold for each class that has a true positive.

    On a few images, one or two boxes decide which threshold has the highest F1. So a threshold
    other than `CONFIDENT_SCORE_THRESHOLD` is charged a few extra errors, more for a distant one.
    That penalty becomes negligible as the number of objects grows.

    Args:
        matches: the model's detections, matched to the labels.
        num_images: the number of labelled images.
        class_names: the name of each class id.

    Returns:
        By class name: "threshold", and its "precision", "recall" and "false_alarms_per_image".
    """
    distances = np.abs(_THRESHOLDS - CONFIDENT_SCORE_THRESHOLD)
    extra_errors = _MIN_AVOIDED_ERRORS * (distances > 0) + _AVOIDED_ERRORS_PER_DISTANCE * distances
    operating_points = {}
    for class_id in np.unique(matches.class_id[matches.is_true_positive]):
        is_class = matches.class_id == class_id
        num_objects = int((matches.gt_class_id == class_id).sum())
        detection_counts = _count_kept_scores(matches.score[is_class])
        true_positives = _count_kept_scores(matches.score[is_class & matches.is_true_positive])
        f1 = 2 * true_positives / (detection_counts + num_objects)
        index = np.argmax(f1 - extra_errors / (2 * num_objects))  # an error costs about that much
        operating_points[class_names[class_id]] = {
            "threshold": float(_THRESHOLDS[index]),
            "precision": float(true_positives[index] / max(detection_counts[index], 1)),
            "recall": float(true_positives[index] / num_objects),
            "false_alarms_per_image": float(
                (detection_counts[index] - true_positives[index]) / num_images
            ),
        }
    return operating_points


def describe_detection_limit(detections: BoxTable, max_detections: int) -> str:
    """Return a warning if `max_detections` per image truncated plausible `detections`, or ""."""
    counts = detections.filter_by_score(_MIN_PLAUSIBLE_SCORE).image.bincount()
    num_truncated = int((counts >= max_detections).sum())
    if max_detections < 1 or not num_truncated:
        return ""
    return (
        f"In {num_truncated:,} of the images, the detections were truncated at "
        f"TEST.DETECTIONS_PER_IMAGE, which is {max_detections}. Increase it."
    )


def _count_kept_scores(scores: np.ndarray) -> np.ndarray:
    """Return how many of `scores` reach each of `_THRESHOLDS`."""
    return len(scores) - np.searchsorted(np.sort(scores), _THRESHOLDS)
