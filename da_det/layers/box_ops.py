"""Batched operations on boxes, which are XYXY in the last dimension."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from da_det.utils.device import copy_to_device


def compute_max_iou(boxes: Boxes, others: Boxes) -> Tensor:
    """Return (M,): the highest IoU of each of M `boxes` with `others`, or 0 if there are none."""
    return F.pad(pairwise_iou(boxes, others), (0, 1)).amax(1)


def stack_padded(tensors: Sequence[Tensor]) -> Tensor:
    """Stack N `tensors` of shapes (M_i, ...) into (N, M, ...), padded with 0. M is at least 1."""
    lengths = {len(tensor) for tensor in tensors}
    if lengths == {0}:
        return tensors[0].new_zeros(len(tensors), 1, *tensors[0].shape[1:])
    if len(lengths) == 1:
        return torch.stack(list(tensors))
    return pad_sequence(list(tensors), batch_first=True)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return the (N, S, C) rows of (N, M, C) `values` at (N, S) `indices`."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


def get_box_sizes(boxes: Tensor) -> Tensor:
    """Return the (..., 2) widths and heights of (..., 4) `boxes`."""
    top_left, bottom_right = boxes.chunk(2, -1)
    return bottom_right - top_left


def compute_pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the (..., A, B) IoUs of (..., A, 4) `first` and (..., B, 4) `second`."""
    first = first.unsqueeze(-2)
    second = second.unsqueeze(-3)
    first_min, first_max = first.chunk(2, -1)
    second_min, second_max = second.chunk(2, -1)
    overlap = first_max.minimum(second_max) - first_min.maximum(second_min)
    width, height = overlap.clamp_(min=0).unbind(-1)
    intersection = width * height
    union = get_box_sizes(first).prod(-1) + get_box_sizes(second).prod(-1) - intersection
    return (intersection / union).nan_to_num_(0)


def average_with_flipped(
    detections: list[Instances], flipped_detections: list[Instances]
) -> list[Instances]:
    """Average each detection with its best match in the horizontally flipped image.

    A match has the same class and an IoU above 0.5. Without one, the score is halved.

    Args:
        detections: those of N images.
        flipped_detections: those of the N flipped images, in the flipped coordinates.

    Returns:
        The updated `detections` on the CPU, from one host-device synchronisation.
    """
    both_views = detections + flipped_detections
    rows = torch.column_stack(
        [
            torch.cat([instances.pred_boxes.tensor for instances in both_views]),
            torch.cat([instances.scores for instances in both_views]),
            torch.cat([instances.pred_classes for instances in both_views]),
        ]
    )
    table, flipped_table = stack_padded(rows.split(list(map(len, both_views)))).chunk(2)
    boxes, scores, classes = table.split([4, 1, 1], 2)
    flipped_boxes, flipped_scores, flipped_classes = flipped_table.split([4, 1, 1], 2)
    # (N, 1, 4): the image's width at the x coordinates, and 0 at the y coordinates.
    widths = [[[instances.image_size[1], 0] * 2] for instances in detections]
    x_limits = copy_to_device(widths, boxes.device)
    flipped_boxes = torch.where(x_limits > 0, x_limits - flipped_boxes.roll(2, 2), flipped_boxes)

    is_match = (compute_pairwise_iou(boxes, flipped_boxes) > 0.5) & (classes == flipped_classes.mT)
    match_scores, match_indices = (is_match * flipped_scores.mT).max(2, keepdim=True)
    score_sums = scores + match_scores
    boxes = boxes.lerp(gather_rows(flipped_boxes, match_indices[..., 0]), match_scores / score_sums)
    table = torch.cat([boxes, score_sums / 2, classes], 2).cpu()
    boxes, scores, classes = table.split([4, 1, 1], 2)
    classes = classes.long()
    return [
        Instances(
            instances.image_size,
            pred_boxes=Boxes(boxes[index, : len(instances)]),
            scores=scores[index, : len(instances), 0],
            pred_classes=classes[index, : len(instances), 0],
        )
        for index, instances in enumerate(detections)
    ]
