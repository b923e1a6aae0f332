"""Detectron2's box operations for all images at once, without host-device synchronisation.

Boxes are XYXY in the last dimension. Images with fewer boxes are padded with empty boxes.
Shapes: N images, M boxes, G ground-truth boxes, S samples.
"""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.utils.memory import retry_if_cuda_oom
from numpy.typing import ArrayLike
from torch import Tensor
from torchvision.ops import nms

from da_det.layers.box_ops import compute_pairwise_iou
from da_det.utils.device import copy_to_device, get_constant_tensor

MAX_IOU_PAIRS = 2**25
"""The number of IoUs that are computed at once, which take about 1 GB."""
MAX_NMS_BOXES = 4096
"""The number of boxes in one NMS call, unless a single image has more. The CUDA kernel is
sequential over boxes, and its time per box grows above this number."""


def decode_boxes(transform: Box2BoxTransform, deltas: Tensor, boxes: Tensor) -> Tensor:
    """Return `transform.apply_deltas` for (..., 4) `deltas` and `boxes`, with broadcasting."""
    weights = get_constant_tensor(tuple(transform.weights), deltas.device)
    offset, log_scale = (deltas / weights).chunk(2, -1)
    center, size = _get_center_and_size(boxes)
    center = center.addcmul(offset, size)
    size = log_scale.clamp(max=transform.scale_clamp).exp() * size
    return torch.cat([center.sub(size, alpha=0.5), center.add(size, alpha=0.5)], -1)


def compute_regression_loss(
    transform: Box2BoxTransform,
    deltas: Tensor,
    boxes: Tensor,
    gt_boxes: Tensor,
    is_positive: Tensor,
    beta: float,
) -> Tensor:
    """Return the summed smooth L1 loss of the positive rows.

    Args:
        transform: defines the deltas.
        deltas: (..., 4) predictions.
        boxes: (..., 4) anchors or proposals that `deltas` apply to.
        gt_boxes: (..., 4) the ground truth that is matched to each of `boxes`.
        is_positive: (...) bool.
        beta: the transition point of the smooth L1 loss.
    """
    center, size = _get_center_and_size(boxes)
    gt_center, gt_size = _get_center_and_size(gt_boxes)
    targets = torch.cat([(gt_center - center) / size, (gt_size / size).log()], -1)
    targets *= get_constant_tensor(tuple(transform.weights), deltas.device)
    # Other rows, whose targets may be NaN, get a loss of 0.
    targets = torch.where(is_positive[..., None], targets, deltas.detach())
    return F.smooth_l1_loss(deltas, targets, reduction="sum", beta=beta)


def clip_boxes(boxes: Tensor, image_sizes: ArrayLike) -> Tensor:
    """Clip (N, M, 4) `boxes` to the (N, 2) heights and widths in `image_sizes`."""
    limits = np.asarray(image_sizes, np.float32)[:, None, [1, 0, 1, 0]]
    return boxes.clamp(min=0).minimum(copy_to_device(limits, boxes.device))


def match_boxes(matcher: Matcher, gt_boxes: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Apply `matcher` to (N, G, 4) `gt_boxes` and (N, M, 4) or (1, M, 4) `boxes`.

    Returns:
        The (N, M) index of each box's best ground truth, and the (N, M) labels of `matcher`.
    """
    chunk_size = max(MAX_IOU_PAIRS // (gt_boxes.shape[1] * boxes.shape[1]), 1)
    if len(gt_boxes) <= chunk_size:
        indices, labels = retry_if_cuda_oom(_match_chunk)(matcher, gt_boxes, boxes)
        return indices.to(boxes.device), labels.to(boxes.device)
    boxes = boxes.expand(len(gt_boxes), -1, -1)
    chunks = zip(gt_boxes.split(chunk_size), boxes.split(chunk_size), strict=True)
    results = [match_boxes(matcher, *chunk) for chunk in chunks]
    index_chunks, label_chunks = zip(*results, strict=True)
    return torch.cat(index_chunks), torch.cat(label_chunks)


def sample_labels(labels: Tensor, count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Detectron2's `subsample_labels` for all images.

    Args:
        labels: (N, M), 1 for positives, 0 for negatives and -1 for ignored boxes.
        count: the number of samples per image.
        positive_fraction: the maximum fraction of `count` that is positive.

    Returns:
        (N, S) indices, and their (N, S) labels: positives, negatives, then -1 if too few exist.
    """
    max_positives = min(int(count * positive_fraction), labels.shape[1])
    count = min(count, labels.shape[1])
    # Select the highest random keys: first among the positives, then among those and negatives.
    keys = torch.empty_like(labels, dtype=torch.float32).uniform_(1, 2)
    positive_keys, positive_indices = (keys * (labels == 1)).topk(max_positives, sorted=False)
    keys = (keys * (labels == 0)).scatter_add_(1, positive_indices, 3 * positive_keys)
    selected_keys, indices = keys.topk(count)
    return indices, labels.gather(1, indices).masked_fill_(selected_keys == 0, -1)


def apply_grouped_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor,
    box_counts: list[int],
    image_sizes: list[tuple[int, int]],
    iou_threshold: float,
) -> Tensor:
    """Return the indices that NMS keeps within each image and group, each image's best first.

    Args:
        boxes: (M, 4), ordered by image, and clipped to it.
        scores: (M,).
        groups: (M, 2), each box's image index, and its class or pyramid level.
        box_counts: the number of boxes of each image.
        image_sizes: the height and width of each image.
        iou_threshold: the IoU above which the lower-scoring box is removed.
    """
    # Translate the groups so far apart that they cannot overlap.
    spacing = max(map(max, image_sizes)) + 1
    boxes = boxes.view(-1, 2, 2).add(groups[:, None], alpha=spacing).view(-1, 4)
    chunk_size = max(MAX_NMS_BOXES // max(*box_counts, 1), 1)
    if len(box_counts) <= chunk_size:
        return nms(boxes, scores, iou_threshold)
    image_indices = range(0, len(box_counts) + chunk_size, chunk_size)
    boundaries = [sum(box_counts[:index]) for index in image_indices]
    kept_indices = [
        nms(boxes[start:stop], scores[start:stop], iou_threshold) + start
        for start, stop in pairwise(boundaries)
    ]
    return torch.cat(kept_indices)


def _get_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    top_left, bottom_right = boxes.chunk(2, -1)
    size = bottom_right - top_left
    return top_left.add(size, alpha=0.5), size


def _match_chunk(matcher: Matcher, gt_boxes: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    ious = compute_pairwise_iou(gt_boxes, boxes)
    best_ious, indices = ious.max(1)
    thresholds = get_constant_tensor(tuple(matcher.thresholds[1:-1]), ious.device)
    interval_labels = get_constant_tensor(tuple(matcher.labels), ious.device)
    labels = interval_labels[torch.bucketize(best_ious, thresholds, right=True)]
    if matcher.allow_low_quality_matches:
        # The lower bound keeps padding, whose best IoU is 0, from matching every box.
        best_per_gt = ious.amax(2, keepdim=True).clamp_(min=1e-30)
        labels.masked_fill_((ious >= best_per_gt).any(1), 1)
    return indices, labels
