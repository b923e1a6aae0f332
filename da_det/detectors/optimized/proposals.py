"""The replacement for the region proposal network.

Shapes: N images, L locations of all levels, A anchors per location, M candidates, S samples.
"""

import math
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.layers import batched_nms
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from da_det.detectors.optimized import batched
from da_det.detectors.optimized.rpn_head import SparseRPNHead
from da_det.layers.box_ops import gather_rows, get_box_sizes, stack_padded
from da_det.utils.device import get_constant_tensor, is_on_gpu, log_scalars

_MAX_CACHED_GRIDS = 16  # each takes about 7 MB
# NMS never removes a box because of a lower-scoring one. So it first runs on this many times the
# required number of boxes, and on all boxes only if too few remain.
_NMS_CANDIDATE_FACTOR = 3


class _AnchorGrid(NamedTuple):
    """The values that depend only on the sizes of the feature maps."""

    level_anchors: list[Boxes]
    anchors: Tensor  # (L A, 4)
    neighbours: Tensor  # (L, 9), the locations of each 3x3 patch, or -1 outside the map


class BatchedRPN(RPN):
    """Processes all images at once, and decodes only the top anchors of each level.

    On a GPU it generates proposals without gradients, then runs the head again at the few hundred
    anchors that the loss samples. They follow Detectron2's rule, with other random numbers.
    """

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """See `RPN.forward`."""
        if not self.is_separable(features):
            return super().forward(images, features, gt_instances)
        losses = {}
        if self.training:
            assert gt_instances is not None, "An RPN requires gt_instances in training mode."
            losses = self.compute_sampled_losses(*self.sample_anchors(features, gt_instances))
        return self.propose(images, features), losses

    def is_separable(self, features: dict[str, Tensor]) -> bool:
        """Return whether `propose` and `sample_anchors` apply to this RPN and these `features`."""
        return (
            is_on_gpu(features[self.in_features[0]])
            and type(self.rpn_head) is SparseRPNHead
            and self.rpn_head.has_single_conv()
            and type(self.anchor_generator) is DefaultAnchorGenerator
            and type(self.anchor_matcher) is Matcher
            and type(self.box2box_transform) is Box2BoxTransform
            and self.box_reg_loss_type == "smooth_l1"
        )

    @torch.no_grad()
    def propose(self, images: ImageList, features: dict[str, Tensor]) -> list[Instances]:
        """Return the proposals of `images`, from their (N, C, H, W) `features`."""
        feature_maps = [features[name] for name in self.in_features]
        grid = self._get_anchor_grid(feature_maps)
        logits, deltas = self.rpn_head.predict_all_anchors(feature_maps)
        device = logits.device
        anchor_counts = [len(anchors) for anchors in grid.level_anchors]
        top_counts = tuple(min(self.pre_nms_topk[self.training], count) for count in anchor_counts)
        levels = torch.repeat_interleave(
            get_constant_tensor(top_counts, device), output_size=sum(top_counts)
        )
        level_starts = get_constant_tensor((0, *accumulate(anchor_counts)), device)[levels]
        level_logits = logits.split(anchor_counts, 1)
        level_indices = [
            values.topk(count, sorted=False).indices
            for values, count in zip(level_logits, top_counts, strict=True)
        ]
        indices = torch.cat(level_indices, 1) + level_starts
        boxes = batched.decode_boxes(
            self.box2box_transform, gather_rows(deltas, indices), grid.anchors[indices]
        )
        sizes = images.image_sizes
        proposals = self._apply_batch_nms(boxes, logits.gather(1, indices), levels, sizes)
        if proposals is None:  # Detectron2 reports or drops the boxes that are not finite
            level_deltas = deltas.split(anchor_counts, 1)
            return super().predict_proposals(grid.level_anchors, level_logits, level_deltas, sizes)
        return proposals

    def sample_anchors(
        self, features: dict[str, Tensor], gt_instances: list[Instances]
    ) -> list[Tensor]:
        """Return the arguments of `compute_sampled_losses`.

        Args:
            features: the (N, C, H, W) feature maps.
            gt_instances: the `gt_boxes` of each image.
        """
        feature_maps = [features[name] for name in self.in_features]
        grid = self._get_anchor_grid(feature_maps)
        gt_boxes = stack_padded([instances.gt_boxes.tensor for instances in gt_instances])
        gt_indices, labels = batched.match_boxes(self.anchor_matcher, gt_boxes, grid.anchors[None])
        margin = self.anchor_boundary_thresh
        if margin >= 0:
            anchors = Boxes(grid.anchors)
            sizes = [instances.image_size for instances in gt_instances]
            is_inside = torch.stack([anchors.inside_box(size, margin) for size in sizes])
            labels.masked_fill_(~is_inside, -1)
        indices, labels = batched.sample_labels(
            labels, self.batch_size_per_image, self.positive_fraction
        )
        logits, deltas = self.rpn_head.predict_anchors(feature_maps, indices, grid.neighbours)
        gt_boxes = gather_rows(gt_boxes, gt_indices.gather(1, indices))
        return [logits, deltas, labels, grid.anchors[indices], gt_boxes]

    def compute_sampled_losses(
        self, logits: Tensor, deltas: Tensor, labels: Tensor, anchors: Tensor, gt_boxes: Tensor
    ) -> dict[str, Tensor]:
        """Return the losses of `RPN.losses`, from the sampled anchors alone.

        Args:
            logits: (N, S) objectness.
            deltas: (N, S, 4).
            labels: (N, S), 1 for positives, 0 for negatives and -1 for padding.
            anchors, gt_boxes: (N, S, 4).
        """
        num_images = len(gt_boxes)
        is_positive = labels == 1
        is_sampled = labels >= 0
        mean_counts = torch.stack([is_positive, labels == 0]).sum((1, 2)) / num_images
        num_positives, num_negatives = mean_counts
        log_scalars({"rpn/num_pos_anchors": num_positives, "rpn/num_neg_anchors": num_negatives})
        losses = {
            "loss_rpn_cls": F.binary_cross_entropy_with_logits(
                logits, is_positive.float(), is_sampled, reduction="sum"
            ),
            "loss_rpn_loc": batched.compute_regression_loss(
                self.box2box_transform, deltas, anchors, gt_boxes, is_positive, self.smooth_l1_beta
            ),
        }
        normalizer = self.batch_size_per_image * num_images
        return {
            name: loss * (self.loss_weight.get(name, 1.0) / normalizer)
            for name, loss in losses.items()
        }

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[Boxes],
        pred_objectness_logits: list[Tensor],
        pred_anchor_deltas: list[Tensor],
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        """See `RPN.predict_proposals`. It runs on a CPU, and wherever `is_separable` is False."""
        candidates = []
        level_inputs = zip(anchors, pred_objectness_logits, pred_anchor_deltas, strict=True)
        for level, (level_anchors, logits, deltas) in enumerate(level_inputs):
            logits, indices = logits.topk(min(self.pre_nms_topk[self.training], len(level_anchors)))
            deltas = deltas.take_along_dim(indices[..., None], 1)
            levels = torch.full_like(indices, level)
            candidates.append((logits, deltas, level_anchors.tensor[indices], levels))
        columns = zip(*candidates, strict=True)
        logits, deltas, top_anchors, levels = (torch.cat(column, 1) for column in columns)
        boxes = self.box2box_transform.apply_deltas(deltas.flatten(0, 1), top_anchors.flatten(0, 1))
        is_finite = boxes.isfinite().all() & logits.isfinite().all()
        limits = torch.tensor(image_sizes).flip(1).repeat(1, 2).to(boxes, non_blocking=True)
        boxes = boxes.view_as(top_anchors).clamp(min=0).minimum(limits[:, None])
        is_large = (get_box_sizes(boxes) > self.min_box_size).all(2)
        logits, order = logits.masked_fill(~is_large, -torch.inf).sort(descending=True, stable=True)
        boxes = boxes.take_along_dim(order[..., None], 1)
        levels = levels.gather(1, order)
        if not is_finite:  # Detectron2 reports or drops the boxes that are not finite
            return super().predict_proposals(
                anchors, pred_objectness_logits, pred_anchor_deltas, image_sizes
            )
        proposals = []
        for index, count in enumerate(is_large.sum(1).tolist()):
            inputs = (boxes[index, :count], logits[index, :count], levels[index, :count])
            proposals.append(self._apply_image_nms(*inputs, image_sizes[index]))
        return proposals

    def _apply_image_nms(
        self, boxes: Tensor, logits: Tensor, levels: Tensor, image_size: tuple[int, int]
    ) -> Instances:
        """Return one image's proposals, from (M, 4) `boxes` in descending order of `logits`."""
        max_proposals = self.post_nms_topk[self.training]
        for count in (_NMS_CANDIDATE_FACTOR * max_proposals, len(boxes)):
            keep = batched_nms(boxes[:count], logits[:count], levels[:count], self.nms_thresh)
            if len(keep) >= max_proposals or count >= len(boxes):
                break
        keep = keep[:max_proposals]
        return Instances(
            image_size, proposal_boxes=Boxes(boxes[keep]), objectness_logits=logits[keep]
        )

    def _apply_batch_nms(
        self, boxes: Tensor, logits: Tensor, levels: Tensor, image_sizes: list[tuple[int, int]]
    ) -> list[Instances] | None:
        """Return all images' proposals, or None if a value is not finite.

        Args:
            boxes: (N, M, 4).
            logits: (N, M).
            levels: (M,) pyramid levels.
            image_sizes: the height and width of each image.
        """
        max_proposals = self.post_nms_topk[self.training]
        num_images, num_candidates = logits.shape
        checksum = boxes.sum() + logits.sum()
        boxes = batched.clip_boxes(boxes, image_sizes)
        is_small = get_box_sizes(boxes).amin(2) <= self.min_box_size
        logits, order = logits.masked_fill(is_small, -torch.inf).sort(descending=True)
        image_indices = get_constant_tensor(tuple(range(num_images)), boxes.device)
        boxes = gather_rows(boxes, order)
        groups = torch.stack([image_indices[:, None].expand_as(order), levels[order]], 2)
        candidate_counts = [num_candidates]
        if num_candidates > 5 * max_proposals:
            candidate_counts.insert(0, _NMS_CANDIDATE_FACTOR * max_proposals)
        for count in candidate_counts:
            scores = logits[:, :count].flatten()
            keep = batched.apply_grouped_nms(
                boxes[:, :count].flatten(0, 1),
                scores,
                groups[:, :count].flatten(0, 1),
                [count] * num_images,
                image_sizes,
                self.nms_thresh,
            )
            scores = torch.full_like(scores, -torch.inf).index_copy_(0, keep, scores[keep])
            scores, top_indices = scores.view(num_images, count).topk(min(max_proposals, count))
            # One transfer reads both the checksum and the number of proposals of each image.
            host_values = torch.cat([checksum[None], (scores > -torch.inf).sum(1)]).tolist()
            if not math.isfinite(host_values[0]):
                return None
            proposal_counts = [int(value) for value in host_values[1:]]
            if min(proposal_counts) == max_proposals:
                break
        boxes = gather_rows(boxes, top_indices)
        return [
            Instances(
                image_sizes[index],
                proposal_boxes=Boxes(boxes[index, :count]),
                objectness_logits=scores[index, :count],
            )
            for index, count in enumerate(proposal_counts)
        ]

    @cached_property
    def _grid_cache(self) -> dict[Any, _AnchorGrid]:
        return {}

    def _get_anchor_grid(self, feature_maps: list[Tensor]) -> _AnchorGrid:
        key = (feature_maps[0].device, *(feature_map.shape[2:] for feature_map in feature_maps))
        if key not in self._grid_cache:
            if len(self._grid_cache) >= _MAX_CACHED_GRIDS:
                self._grid_cache.clear()
            level_anchors = self.anchor_generator(feature_maps)
            anchors = Boxes.cat(level_anchors).tensor
            neighbours = _find_neighbours(feature_maps)
            self._grid_cache[key] = _AnchorGrid(level_anchors, anchors, neighbours)
        return self._grid_cache[key]


def _find_neighbours(feature_maps: list[Tensor]) -> Tensor:
    """Return (L, 9): the locations of the 3x3 patch around each location, or -1 outside the map."""
    patches = []
    start = 0
    for feature_map in feature_maps:
        height, width = feature_map.shape[2:]
        locations = torch.arange(start, start + height * width, device=feature_map.device)
        locations = F.pad(locations.view(height, width), (1, 1, 1, 1), value=-1)
        patches.append(locations.unfold(0, 3, 1).unfold(1, 3, 1).reshape(-1, 9))
        start += height * width
    return torch.cat(patches)
