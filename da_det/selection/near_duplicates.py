"""Grouping near-duplicates, such as consecutive video frames, so that a verdict counts them once.

Near-duplicates have a similar appearance and mostly the same boxes. A grouping is an (N,) tensor
with, for each image, the index of its group's first image. An image is compared only with those
first images, since transitive matching would merge a whole slow pan into one group.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.utils import comm
from torch import Tensor

from da_det.data.batches.mapper import Mapper, probe_byte_range
from da_det.evaluation.disagreement import find_unmatched
from da_det.evaluation.inference import iter_rank_inputs
from da_det.structures import BoxTable, Record

_THUMBNAIL_SIZE = 16
_MIN_CORRELATION = 0.9  # between the thumbnails of similar images
_MAX_BLANK_STD = 1.0  # in grey levels. A thumbnail that varies less shows only noise.
_SAME_OBJECT_IOU = 0.3  # allows for some motion
_MIN_STABLE_SCORE = 0.3  # boxes that score less appear and disappear with the noise
_MAX_COMPARED_GROUPS = 30  # an image is compared with the latest groups of similar appearance


def group_by_appearance(records: Sequence[Record], mapper: Mapper) -> Tensor:
    """Group `records` by their thumbnails under `mapper`. All blank ones are one group."""
    grey_level = 1 if probe_byte_range(mapper, records) else 1 / 255
    shard = {
        image["image_index"]: _compute_thumbnail(image["image"], grey_level)
        for image in iter_rank_inputs(records, mapper)
    }
    thumbnails = torch.full((len(records), _THUMBNAIL_SIZE**2), 1 / _THUMBNAIL_SIZE)
    for process_thumbnails in comm.all_gather(shard):
        for index, thumbnail in process_thumbnails.items():
            thumbnails[index] = thumbnail
    indices = torch.arange(len(records))
    groups = indices.clone()
    for index in range(len(records)):
        is_group_start = groups[:index] == indices[:index]
        is_match = is_group_start & (thumbnails[:index] @ thumbnails[index] > _MIN_CORRELATION)
        if is_match.any():
            groups[index] = is_match.int().argmax()
    return groups


def group_near_duplicates(appearance_groups: Tensor, boxes: BoxTable) -> Tensor:
    """Split `appearance_groups`, a result of `group_by_appearance`, by the images' `boxes`."""
    stable_boxes = boxes[~boxes.crowd].filter_by_score(_MIN_STABLE_SCORE)
    tables = stable_boxes.split_by_image(len(appearance_groups))
    groups = torch.arange(len(appearance_groups))
    group_starts = defaultdict[int, list[int]](list)
    for index, appearance_group in enumerate(appearance_groups.tolist()):
        for start in group_starts[appearance_group][-_MAX_COMPARED_GROUPS:]:
            if _have_same_objects(tables[index], tables[start]):
                groups[index] = start
                break
        else:
            group_starts[appearance_group].append(index)
    return groups


def _compute_thumbnail(pixels: Tensor, grey_level: float) -> Tensor:
    """Return a grey thumbnail as a zero-mean unit vector, or a constant one for a blank image."""
    grey = F.adaptive_avg_pool2d(pixels.float().mean(0, True), _THUMBNAIL_SIZE).flatten()
    if grey.std() <= _MAX_BLANK_STD * grey_level:
        return F.normalize(torch.ones_like(grey), dim=0)
    return F.normalize(grey - grey.mean(), dim=0)


def _have_same_objects(first: BoxTable, second: BoxTable) -> bool:
    """Return whether the matched boxes have at least half of the total score."""
    unmatched_score = first.score[find_unmatched(first, second, _SAME_OBJECT_IOU)].sum()
    unmatched_score += second.score[find_unmatched(second, first, _SAME_OBJECT_IOU)].sum()
    return bool(2 * unmatched_score <= first.score.sum() + second.score.sum())
