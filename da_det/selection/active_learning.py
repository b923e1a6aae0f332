"""The choice of images to label, and their pre-labels. Both are symmetric in the two models."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms

from da_det.evaluation.disagreement import (
    compute_box_disagreement,
    find_best_matches,
    find_unmatched,
)
from da_det.evaluation.matching import CONFIDENT_SCORE_THRESHOLD
from da_det.structures import BoxTable

_SAME_OBJECT_IOU = 0.3  # two models may draw one object at quite different sizes
_MIN_SHARED_SCORE = 0.2  # sufficient for an object that both models find
_NMS_IOU = 0.5


def choose_images(first: BoxTable, second: BoxTable, groups: Tensor, count: int) -> list[int]:
    """Choose the images on which two models disagree most, since only those tell them apart.

    AP50 weights all classes equally, so a class counts less once the chosen images cover it.

    Args:
        first, second: the two models' detections in N images.
        groups: (N,) near-duplicate groups. At most one image of each is chosen.
        count: the maximum number of images.

    Returns:
        Image indices, the most informative first.
    """
    num_images = len(groups)
    num_classes = int(F.pad(torch.cat([first.label, second.label]), (0, 1)).max()) + 1
    utilities = torch.zeros(num_images, num_classes)
    pairs = zip(first.split_by_image(num_images), second.split_by_image(num_images), strict=True)
    for index, pair in enumerate(pairs):
        disagreement = compute_box_disagreement(*pair)
        utilities[index].index_add_(0, disagreement.label, disagreement.score**2)
    utilities = utilities.sqrt()

    chosen: list[int] = []
    is_available = torch.ones(num_images, dtype=torch.bool)
    while len(chosen) < count and is_available.any():
        total_utilities = (utilities[chosen].sum(0) + utilities).sqrt().sum(1)
        chosen.append(int(total_utilities.where(is_available, -1).argmax()))
        is_available &= groups != groups[chosen[-1]]
    return chosen


def build_prelabels(first: BoxTable, second: BoxTable) -> BoxTable:
    """Merge two models' detections in one image, `first` and `second`, into pre-labels.

    An object that both find gets the mean of their boxes. Each model adds an equal number of the
    confident boxes that it alone finds, so that the pre-labels favour neither.
    """
    shared = _average_mutual_matches(first, second).filter_by_score(_MIN_SHARED_SCORE)
    first_only = _find_exclusive_boxes(first, second)
    second_only = _find_exclusive_boxes(second, first)
    num_exclusive = min(len(first_only), len(second_only))
    boxes = BoxTable.cat([shared, first_only[:num_exclusive], second_only[:num_exclusive]])
    return boxes[batched_nms(boxes.boxes, boxes.score, boxes.label, _NMS_IOU)]


def _find_exclusive_boxes(table: BoxTable, other: BoxTable) -> BoxTable:
    """Return the confident boxes of `table` that `other` lacks, by descending score."""
    confident = table.filter_by_score(CONFIDENT_SCORE_THRESHOLD)
    return confident[find_unmatched(confident, other, _SAME_OBJECT_IOU)].sort_by_score()


def _average_mutual_matches(first: BoxTable, second: BoxTable) -> BoxTable:
    """Return the mean box of each pair that are each other's best match.

    The scores' mean is geometric, so that a model whose scores are all higher has no more
    influence than the other.
    """
    forward_matches = find_best_matches(first, second, _SAME_OBJECT_IOU)
    backward_matches = F.pad(find_best_matches(second, first, _SAME_OBJECT_IOU), (0, 1), value=-1)
    is_mutual = backward_matches[forward_matches] == torch.arange(len(first))
    first = first[is_mutual]
    second = second[forward_matches[is_mutual]]
    scores = (first.score * second.score).sqrt()
    return replace(first, boxes=(first.boxes + second.boxes) / 2, score=scores)
