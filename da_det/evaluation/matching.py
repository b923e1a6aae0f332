"""AP50 with the matching separated from the averaging, so that a bootstrap matches only once.

Shapes: N images, K classes, D detections, G ground-truth objects, B weightings of the images.
"""

from dataclasses import dataclass

import numpy as np
from pycocotools import mask as mask_utils
from torch import Tensor

from da_det.structures import BoxTable

CONFIDENT_SCORE_THRESHOLD = 0.5
"""The default score from which a detection is drawn and counted."""

_IOU_THRESHOLD = 0.5
_RECALL_LEVELS = np.linspace(0, 1, 101)
_BLOCK_ELEMENTS = 2**20  # the size of the largest temporary matrix


@dataclass(frozen=True)
class Matches:
    """Detections matched by COCO's rules at IoU 0.5, sorted by descending score.

    Detections that match a crowd region are omitted.
    """

    image_index: np.ndarray  # (D,)
    class_id: np.ndarray  # (D,)
    score: np.ndarray  # (D,)
    is_true_positive: np.ndarray  # (D,) bool
    gt_image_index: np.ndarray  # (G,)
    gt_class_id: np.ndarray  # (G,)

    @classmethod
    def from_tables(cls, detections: BoxTable, ground_truth: BoxTable) -> "Matches":
        """Match `detections` to the `ground_truth` of the same images."""
        detections = detections.sort_by_score()
        boxes = _convert_to_xywh(detections)
        gt_boxes = _convert_to_xywh(ground_truth)
        is_crowd = ground_truth.crowd.numpy()
        gt_groups = _group_rows(ground_truth)
        is_true_positive = np.zeros(len(detections), bool)
        is_counted = np.ones(len(detections), bool)
        for key, rows in _group_rows(detections).items():
            if key in gt_groups:
                gt_rows = gt_groups[key]
                is_matched, is_on_crowd = _match_greedily(
                    boxes[rows], gt_boxes[gt_rows], is_crowd[gt_rows]
                )
                is_true_positive[rows] = is_matched
                is_counted[rows] = is_matched | ~is_on_crowd
        return cls(
            image_index=detections.image.numpy()[is_counted],
            class_id=detections.label.numpy()[is_counted],
            score=detections.score.double().numpy()[is_counted],
            is_true_positive=is_true_positive[is_counted],
            gt_image_index=ground_truth.image.numpy()[~is_crowd],
            gt_class_id=ground_truth.label.numpy()[~is_crowd],
        )

    @property
    def num_images(self) -> int:
        """The highest image index of any detection or object, plus 1."""
        return int(max(self.image_index.max(initial=0), self.gt_image_index.max(initial=0))) + 1

    def compute_ap50(self, weights: np.ndarray | None = None) -> dict[int, float]:
        """Return the AP50 in percent of each class that has ground truth.

        Args:
            weights: (N,), how many times each image counts. By default, once.
        """
        if weights is None:
            weights = np.ones(self.num_images)
        (values,) = self.compute_weighted_ap50(weights[None]).tolist()
        return {class_id: ap50 for class_id, ap50 in enumerate(values) if not np.isnan(ap50)}

    def compute_mean_ap50(self, weights: np.ndarray | None = None) -> float:
        """Return the mean of `compute_ap50(weights)`, or 0 without ground truth."""
        class_ap50 = self.compute_ap50(weights)
        return sum(class_ap50.values()) / max(len(class_ap50), 1)

    def compute_weighted_ap50(self, weights: np.ndarray) -> np.ndarray:
        """Return (B, K) AP50 for (B, N) image `weights`, with NaN where a class has no objects.

        K is the highest ground-truth class id plus 1.
        """
        ap50 = np.full((len(weights), self.gt_class_id.max(initial=-1) + 1), np.nan)
        for class_id in np.unique(self.gt_class_id):
            gt_images = self.gt_image_index[self.gt_class_id == class_id]
            num_objects = weights @ np.bincount(gt_images, minlength=weights.shape[1])
            is_class = self.class_id == class_id
            images = self.image_index[is_class]
            is_true_positive = self.is_true_positive[is_class]
            block_size = max(_BLOCK_ELEMENTS // max(len(images), 1), 1)
            for start in range(0, len(weights), block_size):
                block = slice(start, start + block_size)
                ap50[block, class_id] = _integrate_precision(
                    weights[block][:, images], is_true_positive, num_objects[block]
                )
        return ap50


def count_confident_boxes(detections: BoxTable, num_classes: int) -> Tensor:
    """Return (num_classes,) counts of the `detections` from `CONFIDENT_SCORE_THRESHOLD` up."""
    confident = detections.filter_by_score(CONFIDENT_SCORE_THRESHOLD)
    return confident.label.bincount(minlength=num_classes)


def _integrate_precision(
    weights: np.ndarray, is_true_positive: np.ndarray, num_objects: np.ndarray
) -> np.ndarray:
    """Return (B,) 101-point AP of one class, given (B, D) detection `weights`."""
    true_positives = weights[:, is_true_positive].cumsum(1)
    precision = true_positives / weights.cumsum(1)[:, is_true_positive].clip(1e-9)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    recall = true_positives / num_objects.clip(1e-9)[:, None]
    new_levels = np.diff(np.searchsorted(_RECALL_LEVELS, recall, side="right"), prepend=0)
    average_precision = 100 * (envelope * new_levels).sum(1) / len(_RECALL_LEVELS)
    return np.where(num_objects > 0, average_precision, np.nan)


def _group_rows(table: BoxTable) -> dict[tuple[int, int], np.ndarray]:
    """Return the ascending row indices of each (image index, class id)."""
    pairs = np.column_stack([table.image.numpy(), table.label.numpy()])
    order = np.lexsort(pairs.T[::-1])
    keys, starts = np.unique(pairs[order], axis=0, return_index=True)
    return dict(zip(map(tuple, keys.tolist()), np.split(order, starts[1:]), strict=False))


def _convert_to_xywh(table: BoxTable) -> np.ndarray:
    corners = table.boxes.double().numpy()
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _match_greedily(
    boxes: np.ndarray, gt_boxes: np.ndarray, is_crowd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Assign each box in turn to the unmatched object with the highest IoU.

    Returns:
        (D,) masks of the boxes that match an object, and of those that match a crowd region.
    """
    is_matched = np.zeros(len(boxes), bool)
    is_on_crowd = np.zeros(len(boxes), bool)
    is_available = ~is_crowd
    block_size = max(_BLOCK_ELEMENTS // len(gt_boxes), 1)
    for start in range(0, len(boxes), block_size):
        block = slice(start, start + block_size)
        ious = mask_utils.iou(boxes[block], gt_boxes, is_crowd.tolist())
        is_on_crowd[block] = ious[:, is_crowd].max(1, initial=0) >= _IOU_THRESHOLD
        for row in np.flatnonzero(ious.max(1) >= _IOU_THRESHOLD):
            available_ious = ious[row] * is_available
            column = available_ious.argmax()
            if available_ious[column] >= _IOU_THRESHOLD:
                is_matched[start + row] = True
                is_available[column] = False
    return is_matched, is_on_crowd
