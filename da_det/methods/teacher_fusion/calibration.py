"""Calibrating a teacher's scores and box edges on labelled source images."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, logit
from torch import Tensor

from da_det.evaluation.disagreement import compute_class_iou
from da_det.evaluation.matching import CONFIDENT_SCORE_THRESHOLD, Matches
from da_det.structures import PSEUDO_LABEL_THRESHOLD, BoxTable

MIN_BOX_COUNT = 10
"""The number of boxes from which a statistic is estimated."""
SAME_OBJECT_IOU = 0.4
"""Below the usual 0.5, to tolerate a detector with biased box sizes."""


@dataclass(frozen=True)
class TeacherCalibration:
    """Per-class corrections of a teacher's detections."""

    platt_coefficients: Tensor  # (K, 2): P(correct) = sigmoid(a * logit(score) + b)
    box_offsets: Tensor  # (K, 4): the shift of each edge, as a fraction of the box's side

    @classmethod
    def fit(
        cls, detections: BoxTable, ground_truth: BoxTable, num_classes: int
    ) -> "TeacherCalibration":
        """Fit the corrections. With few or no annotations, they are close to the identity.

        Args:
            detections: the teacher's detections in labelled images.
            ground_truth: the annotations of those images.
            num_classes: K.
        """
        box_offsets = torch.zeros(num_classes, 4)
        for class_id in range(num_classes):
            errors = _compute_edge_errors(detections[detections.label == class_id], ground_truth)
            if len(errors) >= MIN_BOX_COUNT:
                box_offsets[class_id] = errors.median(0).values
        box_calibration = cls(torch.tensor([[1.0, 0.0]] * num_classes), box_offsets)

        matches = Matches.from_tables(box_calibration.apply(detections), ground_truth)
        coefficients = []
        for class_id in range(num_classes):
            is_annotated = bool((ground_truth.label == class_id).any())
            rows = (matches.class_id == class_id) & is_annotated
            coefficients.append(
                _fit_platt_scaling(matches.score[rows], matches.is_true_positive[rows])
            )
        return cls(torch.tensor(coefficients), box_offsets)

    def apply(self, detections: BoxTable) -> BoxTable:
        """Return `detections` with calibrated scores and corrected boxes."""
        slope, intercept = self.platt_coefficients[detections.label].T
        scores = (slope * detections.score.logit(1e-4) + intercept).sigmoid()
        boxes = detections.boxes + self.box_offsets[detections.label] * _get_box_sides(detections)
        return replace(detections, score=scores, boxes=boxes.clamp(0, 1))


def discount_uncalibrated(detections: BoxTable, ground_truth: BoxTable) -> BoxTable:
    """Lower the scores of uncalibrated classes, so that 0.5 becomes `PSEUDO_LABEL_THRESHOLD`.

    Args:
        detections: the teacher's detections. Uncalibrated scores are usually overconfident.
        ground_truth: the annotations on which the calibration was fitted.
    """
    discounted = (detections.score.logit() + float(logit(PSEUDO_LABEL_THRESHOLD))).sigmoid()
    is_calibrated = torch.isin(detections.label, ground_truth.label)
    return replace(detections, score=detections.score.where(is_calibrated, discounted))


def pair_by_image(first: BoxTable, second: BoxTable) -> list[tuple[BoxTable, BoxTable]]:
    """Return the rows of `first` and of `second` for each image that occurs in `first`."""
    return [
        (first[first.image == index], second[second.image == index])
        for index in first.image.unique()
    ]


def _get_box_sides(table: BoxTable) -> Tensor:
    """Return (D, 4): width, height, width, height."""
    return (table.boxes[:, 2:] - table.boxes[:, :2]).repeat(1, 2)


def _compute_edge_errors(detections: BoxTable, ground_truth: BoxTable) -> Tensor:
    """Return (M, 4) relative offsets from each confident detection to its matching annotation."""
    errors = [torch.empty(0, 4)]
    confident = detections.filter_by_score(CONFIDENT_SCORE_THRESHOLD)
    for predicted, annotated in pair_by_image(confident, ground_truth[~ground_truth.crowd]):
        if len(annotated):
            best_iou, best_index = compute_class_iou(predicted, annotated).max(1)
            offsets = (annotated.boxes[best_index] - predicted.boxes) / _get_box_sides(predicted)
            errors.append(offsets[best_iou >= SAME_OBJECT_IOU])
    return torch.cat(errors)


def _fit_platt_scaling(scores: np.ndarray, is_correct: np.ndarray) -> list[float]:
    """Return the slope and intercept of a logistic fit, regularised towards the identity.

    A slope above 1 is reduced to 1, about the same decision boundary. Scores separate objects from
    background less well in the target than in the source, so sharpening them would turn the
    target's low-confidence objects into certain background.
    """
    logits = logit(scores.clip(1e-4, 1 - 1e-4))
    signs = np.where(is_correct, 1, -1)

    def compute_loss(coefficients: np.ndarray) -> float:
        likelihoods = expit(signs * (coefficients[0] * logits + coefficients[1]))
        return -np.log(likelihoods + 1e-12).sum() + np.square(coefficients - [1, 0]).sum()

    coefficients = minimize(compute_loss, [1.0, 0.0], bounds=[(0.1, None), (None, None)]).x
    return (coefficients / max(coefficients[0], 1)).tolist()
