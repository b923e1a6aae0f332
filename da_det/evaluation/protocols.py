"""The three protocols by which average precision (AP) is computed in the literature.

Each takes a COCO-format ground truth and detections, and returns AP in percent as an array of shape
(IoU thresholds, classes), whose first threshold is 0.5. A class without objects has AP NaN. Class
ids are 0, 1, 2, ... Every detection counts, however many an image has.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

Json = dict[str, Any]

TASKS = ("bbox", "segm")

_COCO_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_COCO_RECALLS = np.linspace(0, 1, 101)
_MIN_IOU = 0.5
_BLOCK_SIZE = 128  # The number of detections whose IoUs are computed at once.

# The outcome of a detection.
_FALSE_POSITIVE = 0
_TRUE_POSITIVE = 1
_IGNORED = 2


class _Overlap(NamedTuple):
    iou: float
    annotation_index: int


def compute_coco_ap(ground_truth: Json, detections: list[Json], task: str) -> np.ndarray:
    """Return COCO AP at IoU 0.50:0.05:0.95, equal to that of pycocotools.

    pycocotools visits every pair of a detection and an annotation in Python, which takes minutes
    for an image with thousands of boxes. This visits only the pairs that overlap.

    Args:
        ground_truth: "images", "categories", and "annotations" that have "iscrowd".
        detections: dicts with "image_id", "category_id", "score" and "bbox" (XYWH in pixels).
        task: "bbox", or "segm" to compare each "segmentation" instead.
    """
    annotations = ground_truth["annotations"]
    is_crowd = [bool(annotation["iscrowd"]) for annotation in annotations]
    detections = sorted(detections, key=lambda box: (-box["score"], box["image_id"]))
    overlaps = _find_overlaps(ground_truth, detections, task, is_crowd)
    class_ids = np.array([detection["category_id"] for detection in detections], int)
    object_counts = _count_objects(ground_truth, is_crowd)

    ap = np.full((len(_COCO_IOU_THRESHOLDS), len(object_counts)), np.nan)
    for threshold_index, threshold in enumerate(_COCO_IOU_THRESHOLDS.tolist()):
        outcomes = _match_coco(overlaps, is_crowd, threshold)
        for class_id in object_counts.nonzero()[0]:
            true_counts, precision = _compute_precision(outcomes[class_ids == class_id])
            indices = np.searchsorted(true_counts / object_counts[class_id], _COCO_RECALLS)
            ap[threshold_index, class_id] = 100 * precision[indices].mean()
    return ap


def compute_coco_ap_without_crowds(
    ground_truth: Json, detections: list[Json], task: str
) -> np.ndarray:
    """Return `compute_coco_ap` of the same arguments, after removing the crowd regions."""
    objects = [box for box in ground_truth["annotations"] if not box["iscrowd"]]
    return compute_coco_ap(ground_truth | {"annotations": objects}, detections, task)


def compute_voc07_ap(ground_truth: Json, detections: list[Json], task: str) -> np.ndarray:
    """Return the 11-point AP at IoU 0.5 of the VOC development kit.

    A box includes both of its end pixels. A detection is compared only with the annotation that it
    overlaps most. An "iscrowd" annotation is "difficult": it is not counted, and neither is a
    detection that matches it. The exception is a Cityscapes group ("is_group"), which published
    results count as an object. The arguments are those of `compute_coco_ap`.
    """
    annotations = ground_truth["annotations"]
    is_difficult = [bool(box["iscrowd"]) and not box.get("is_group") for box in annotations]
    detections = sorted(detections, key=lambda box: -box["score"])
    is_crowd = [False] * len(annotations)
    overlaps = _find_overlaps(ground_truth, detections, task, is_crowd, box_padding=1)
    outcomes = _match_voc(overlaps, is_difficult)
    class_ids = np.array([detection["category_id"] for detection in detections], int)
    object_counts = _count_objects(ground_truth, is_difficult)

    ap = np.full((1, len(object_counts)), np.nan)
    for class_id in object_counts.nonzero()[0]:
        true_counts, precision = _compute_precision(outcomes[class_ids == class_id])
        # Recalls are compared as integers, because 0.1 * 3 is above 0.3 in floating point.
        indices = np.searchsorted(10 * true_counts, np.arange(11) * object_counts[class_id])
        ap[0, class_id] = 100 * precision[indices].mean()
    return ap


def _count_objects(ground_truth: Json, is_ignored: list[bool]) -> np.ndarray:
    class_ids = np.array([box["category_id"] for box in ground_truth["annotations"]], int)
    is_object = ~np.array(is_ignored, bool)
    return np.bincount(class_ids[is_object], minlength=len(ground_truth["categories"]))


def _compute_precision(outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cumulative true positives (D,), and the interpolated precision (D + 1,).

    The last precision is 0, and stands for the recalls that are never reached.
    """
    true_counts = np.cumsum(outcomes[outcomes != _IGNORED] == _TRUE_POSITIVE)
    precision = np.append(true_counts / np.arange(1, len(true_counts) + 1), 0)
    return true_counts, np.maximum.accumulate(precision[::-1])[::-1]


def _match_coco(
    overlaps: list[list[_Overlap]], is_crowd: list[bool], iou_threshold: float
) -> np.ndarray:
    """Each detection takes its best unmatched object. Without one, a crowd region excuses it."""
    outcomes = np.full(len(overlaps), _FALSE_POSITIVE)
    matched_indices = set()
    for detection_index, candidates in enumerate(overlaps):
        for iou, annotation_index in candidates:
            if iou < iou_threshold:
                break
            if is_crowd[annotation_index]:
                outcomes[detection_index] = _IGNORED
            elif annotation_index not in matched_indices:
                matched_indices.add(annotation_index)
                outcomes[detection_index] = _TRUE_POSITIVE
                break
    return outcomes


def _match_voc(overlaps: list[list[_Overlap]], is_difficult: list[bool]) -> np.ndarray:
    """A detection whose best annotation is already matched is a false positive."""
    outcomes = np.full(len(overlaps), _FALSE_POSITIVE)
    matched_indices = set()
    for detection_index, candidates in enumerate(overlaps):
        if not candidates or candidates[0].iou <= _MIN_IOU:
            continue
        best_iou = candidates[0].iou
        annotation_index = min(index for iou, index in candidates if iou == best_iou)
        if is_difficult[annotation_index]:
            outcomes[detection_index] = _IGNORED
        elif annotation_index not in matched_indices:
            matched_indices.add(annotation_index)
            outcomes[detection_index] = _TRUE_POSITIVE
    return outcomes


def _find_overlaps(
    ground_truth: Json,
    detections: list[Json],
    task: str,
    is_crowd: list[bool],
    box_padding: int = 0,
) -> list[list[_Overlap]]:
    """Return each detection's annotations of its image and class with IoU >= 0.5, best first.

    Args:
        is_crowd: per annotation, whether the overlap is divided by the detection's area alone.
        box_padding: pixels to add to the width and the height of every box.
    """
    annotations = ground_truth["annotations"]
    detection_shapes, detection_boxes = _build_shapes(ground_truth, detections, task, box_padding)
    gt_shapes, gt_boxes = _build_shapes(ground_truth, annotations, task, box_padding)
    crowd_flags = np.array(is_crowd, np.uint8)
    gt_groups = _group_indices(annotations)
    overlaps: list[list[_Overlap]] = [[] for _ in detections]
    for key, detection_indices in _group_indices(detections).items():
        if key not in gt_groups:
            continue
        blocks = _iter_blocks(detection_boxes, detection_indices, gt_boxes, gt_groups[key])
        for rows, columns in blocks:
            shapes = [detection_shapes[rows], gt_shapes[columns]]
            if task == "segm":  # pycocotools takes boxes as an array, and masks as a list.
                shapes = [masks.tolist() for masks in shapes]
            ious = mask_utils.iou(*shapes, crowd_flags[columns])
            for row, column in np.argwhere(ious >= _MIN_IOU).tolist():
                overlaps[rows[row]].append(_Overlap(ious.item(row, column), columns.item(column)))
    for candidates in overlaps:
        candidates.sort(reverse=True)  # As in pycocotools, the later annotation wins a tie.
    return overlaps


def _group_indices(boxes: list[Json]) -> dict[tuple[Any, int], np.ndarray]:
    groups = defaultdict(list)
    for index, box in enumerate(boxes):
        groups[box["image_id"], box["category_id"]].append(index)
    return {key: np.array(indices) for key, indices in groups.items()}


def _iter_blocks(
    detection_boxes: np.ndarray,
    detection_indices: np.ndarray,
    gt_boxes: np.ndarray,
    gt_indices: np.ndarray,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Split detections into compact blocks, as a k-d tree does. Yield each with its annotations."""
    if len(detection_indices) <= _BLOCK_SIZE:
        yield detection_indices, gt_indices
        return
    origins = detection_boxes[detection_indices, :2]
    order = origins[:, np.ptp(origins, axis=0).argmax()].argsort()
    candidates = gt_boxes[gt_indices]
    for block_indices in np.array_split(detection_indices[order], 2):
        block = detection_boxes[block_indices]
        starts_before_end = candidates[:, :2] <= (block[:, :2] + block[:, 2:]).max(axis=0)
        ends_after_start = candidates[:, :2] + candidates[:, 2:] >= block[:, :2].min(axis=0)
        nearby_indices = gt_indices[(starts_before_end & ends_after_start).all(axis=1)]
        if len(nearby_indices):
            yield from _iter_blocks(detection_boxes, block_indices, gt_boxes, nearby_indices)


def _build_shapes(
    ground_truth: Json, instances: list[Json], task: str, box_padding: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 4) boxes or (N,) RLE masks to compare, and their (N, 4) XYWH bounds."""
    if task == "bbox":
        boxes = np.array([instance["bbox"] for instance in instances], float).reshape(-1, 4)
        boxes[:, 2:] += box_padding
        return boxes, boxes
    images = {image["id"]: image for image in ground_truth["images"]}
    masks = [_encode_mask(box["segmentation"], images[box["image_id"]]) for box in instances]
    bounds = np.array([mask_utils.toBbox(mask) for mask in masks]).reshape(-1, 4)
    return np.array(masks, object), bounds


def _encode_mask(segmentation: Any, image: Json) -> Json:
    """Convert polygons or an uncompressed RLE to a compressed RLE."""
    if isinstance(segmentation, list):
        parts = mask_utils.frPyObjects(segmentation, image["height"], image["width"])
        return mask_utils.merge(parts)
    if isinstance(segmentation["counts"], list):
        return mask_utils.frPyObjects(segmentation, *segmentation["size"])
    return segmentation


@dataclass(frozen=True)
class Protocol:
    """A named way to compute AP. `compute_ap` has the signature of `compute_coco_ap`."""

    description: str
    compute_ap: Callable[[Json, list[Json], str], np.ndarray]


PROTOCOLS = {
    "coco": Protocol("COCO AP, crowd regions ignored", compute_coco_ap),
    "coco_no_crowd": Protocol("COCO AP, crowd regions removed", compute_coco_ap_without_crowds),
    "voc07": Protocol(
        "VOC07 11-point AP, difficult boxes ignored, Cityscapes groups as objects", compute_voc07_ap
    ),
}


def get_result_key(task: str, protocol: str) -> str:
    """Return `task` for the `protocol` "coco", as Detectron2 does, and else e.g. "bbox_voc07"."""
    return task if protocol == "coco" else f"{task}_{protocol}"
