"""Comparison of two sets of boxes in one image, with memory linear in the number of boxes."""

from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from da_det.structures import BoxTable

_BLOCK_ROWS = 256  # rows of the IoU matrix that are held at a time


def compute_class_iou(first: BoxTable, second: BoxTable) -> Tensor:
    """Return the (len(first), len(second)) IoU matrix, with 0 where the classes differ.

    Memory is quadratic. For whole images, use `find_best_matches`.
    """
    is_same_class = first.label[:, None] == second.label
    return box_iou(first.boxes, second.boxes).nan_to_num() * is_same_class


def find_best_matches(
    first: BoxTable, second: BoxTable, min_iou: float, by: Literal["iou", "score"] = "iou"
) -> Tensor:
    """Match each box of `first` to a box of the same class in `second`.

    Args:
        first, second: boxes of one image. A box of `second` may be matched several times.
        min_iou: the minimum IoU of a match. Must be positive.
        by: whether the match with the highest IoU or the highest score is chosen.

    Returns:
        (len(first),) indices into `second`, or -1 where there is no match.
    """
    matches = torch.full((len(first),), -1)
    if not len(first):
        return matches
    # A block is a vertical strip of the image, so most of `second` cannot overlap it.
    for rows in first.boxes[:, 0].argsort().split(_BLOCK_ROWS):
        block = first[rows]
        ends_before = second.boxes[:, 2] < block.boxes[:, 0].min()
        starts_after = second.boxes[:, 0] > block.boxes[:, 2].max()
        columns = (~ends_before & ~starts_after).nonzero().flatten()
        if not len(columns):
            continue
        ious = compute_class_iou(block, second[columns])
        priorities = ious if by == "iou" else second.score[columns]
        best_priorities, best_columns = torch.where(ious >= min_iou, priorities, -1.0).max(1)
        matches[rows] = torch.where(best_priorities >= 0, columns[best_columns], -1)
    return matches


def find_unmatched(first: BoxTable, second: BoxTable, min_iou: float = 0.5) -> Tensor:
    """Return a (len(first),) mask of the boxes for which `find_best_matches` has no match."""
    return find_best_matches(first, second, min_iou) < 0


def compute_box_disagreement(first: BoxTable, second: BoxTable) -> BoxTable:
    """Return both models' boxes in one image, each scored by how far it outscores its match."""
    return BoxTable.cat(
        [_subtract_matched_scores(first, second), _subtract_matched_scores(second, first)]
    )


def compute_image_disagreement(first: BoxTable, second: BoxTable, num_images: int) -> Tensor:
    """Return (num_images,) sums of the squared scores of `compute_box_disagreement`.

    The result is symmetric in `first` and `second`, two models' boxes in the same images.
    """
    pairs = zip(first.split_by_image(num_images), second.split_by_image(num_images), strict=True)
    return torch.tensor([compute_box_disagreement(*pair).score.square().sum() for pair in pairs])


def compute_relative_disagreement(first: BoxTable, second: BoxTable, num_images: int) -> float:
    """Return the total `compute_image_disagreement`, from 0 for equal boxes to 1 for no match."""
    total_squared_score = first.score.square().sum() + second.score.square().sum()
    disagreement = compute_image_disagreement(first, second, num_images).sum()
    return float(disagreement / total_squared_score.clamp(min=1e-9))


def _subtract_matched_scores(table: BoxTable, reference: BoxTable) -> BoxTable:
    matches = find_best_matches(table, reference, 0.5, by="score")
    matched_scores = F.pad(reference.score, (0, 1))[matches]  # index -1 selects the padding
    return replace(table, score=(table.score - matched_scores).clamp(min=0))
