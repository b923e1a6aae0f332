"""Replacements for the RoI heads' sampling, pooling, box losses and inference.

Detectron2 processes one image at a time, and synchronises with a GPU several times for each.
Shapes: R RoIs, K classes.
"""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.layers import ROIAlign
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.modeling.roi_heads import Res5ROIHeads, ROIHeads, StandardROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Boxes, Instances
from torch import Tensor

from da_det.detectors.optimized import batched
from da_det.detectors.optimized.precision import Float32BoxPredictor
from da_det.layers.box_ops import gather_rows, get_box_sizes, stack_padded
from da_det.layers.roi_align import pyramid_roi_align
from da_det.utils.device import copy_to_device, is_on_gpu, log_scalars, put_scalars

# The objectness logit that Detectron2 gives a ground-truth box when it adds it to the proposals.
_GT_OBJECTNESS_LOGIT = math.log(1e10)


class BatchedSampling(ROIHeads):
    """On a GPU, samples all images' proposals by Detectron2's rule, with other random numbers."""

    def label_and_sample_proposals(
        self, proposals: list[Instances], targets: list[Instances]
    ) -> list[Instances]:
        """See `ROIHeads.label_and_sample_proposals`."""
        is_supported = (
            proposals[0].get_fields().keys() == {"proposal_boxes", "objectness_logits"}
            and type(self.proposal_matcher) is Matcher
            and is_on_gpu(proposals[0].objectness_logits)
        )
        if not is_supported:
            return super().label_and_sample_proposals(proposals, targets)
        samples, sample_counts = self.sample_proposals(proposals, targets)
        log_sample_counts(sample_counts)
        return samples

    @torch.no_grad()
    def sample_proposals(
        self, proposals: list[Instances], targets: list[Instances]
    ) -> tuple[list[Instances], list[list[int]]]:
        """Match `proposals` to the ground truth in `targets`, and sample them.

        Returns:
            Each image's samples, and its numbers of positive and negative samples.
        """
        boxes = stack_padded([instances.proposal_boxes.tensor for instances in proposals])
        logits = stack_padded([instances.objectness_logits for instances in proposals])
        gt_boxes = stack_padded([target.gt_boxes.tensor for target in targets])
        if self.proposal_append_gt:
            boxes = torch.cat([boxes, gt_boxes], 1)
            logits = F.pad(logits, (0, gt_boxes.shape[1]), value=_GT_OBJECTNESS_LOGIT)
        gt_indices, labels = batched.match_boxes(self.proposal_matcher, gt_boxes, boxes)
        is_padding = get_box_sizes(boxes).amin(2) <= 0
        labels.masked_fill_(is_padding, -1)
        indices, labels = batched.sample_labels(
            labels, self.batch_size_per_image, self.positive_fraction
        )
        gt_indices = gt_indices.gather(1, indices)
        is_background = labels == 0
        gt_classes = stack_padded([target.gt_classes for target in targets]).gather(1, gt_indices)
        gt_classes.masked_fill_(is_background, self.num_classes)
        boxes = gather_rows(boxes, indices)
        logits = logits.gather(1, indices)
        gt_boxes = gather_rows(gt_boxes, gt_indices)

        sample_counts = torch.stack([labels == 1, is_background], 1).sum(2).tolist()
        samples = []
        for image_index, target in enumerate(targets):
            rows = (image_index, slice(sum(sample_counts[image_index])))
            instances = Instances(
                proposals[image_index].image_size,
                proposal_boxes=Boxes(boxes[rows]),
                objectness_logits=logits[rows],
                gt_classes=gt_classes[rows],
            )
            if len(target):
                instances.gt_boxes = Boxes(gt_boxes[rows])
                for name, value in target.get_fields().items():  # such as masks
                    if name.startswith("gt_") and not instances.has(name):
                        instances.set(name, value[gt_indices[rows]])
            samples.append(instances)
        return samples, sample_counts


def log_sample_counts(sample_counts: list[list[int]]) -> None:
    """Log the means of `sample_counts`, each image's numbers of positive and negative RoIs."""
    positives, negatives = np.mean(sample_counts, 0)
    put_scalars({"roi_head/num_fg_samples": positives, "roi_head/num_bg_samples": negatives})


class BatchedStandardROIHeads(BatchedSampling, StandardROIHeads):
    pass


class BatchedRes5ROIHeads(BatchedSampling, Res5ROIHeads):
    pass


class BatchedCascadeROIHeads(BatchedSampling, CascadeROIHeads):
    pass


class FastROIPooler(ROIPooler):
    """Pools all levels by one gather on a CPU, and with one synchronisation on a GPU."""

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        """Return (R, C, *output_size), from each level's (N, C, H, W) and each image's boxes."""
        pooler = self.level_poolers[0]
        box_counts = [len(boxes) for boxes in box_lists]
        if type(pooler) is not ROIAlign or not any(box_counts):
            return self._pool_in_float32(x, box_lists)
        boxes = torch.cat([boxes.tensor for boxes in box_lists])
        if is_on_gpu(boxes):
            return self._pool_each_level(x, boxes, box_counts)
        if not (boxes.is_cpu and boxes.isfinite().all()):  # the trainer reports divergence
            return self._pool_in_float32(x, box_lists)
        image_indices = torch.repeat_interleave(torch.tensor(box_counts))
        levels = assign_boxes_to_levels(
            box_lists, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        ).clamp(0, len(x) - 1)
        scales = torch.tensor([level_pooler.spatial_scale for level_pooler in self.level_poolers])
        boxes = boxes * scales[levels, None]
        if pooler.aligned:
            boxes = boxes - 0.5
        else:
            boxes[:, 2:] = boxes[:, 2:].maximum(boxes[:, :2] + 1)
        pooled = pyramid_roi_align(
            x, boxes, image_indices, levels, self.output_size, pooler.sampling_ratio
        )
        return pooled.to(x[0].dtype).contiguous()

    def _pool_each_level(self, x: list[Tensor], boxes: Tensor, box_counts: list[int]) -> Tensor:
        image_indices = np.arange(len(box_counts), dtype=np.float32).repeat(box_counts)
        rois = torch.cat([copy_to_device(image_indices, boxes.device)[:, None], boxes], 1)
        feature_maps = [
            level.to(torch.float32, memory_format=torch.contiguous_format) for level in x
        ]
        if len(x) == 1:
            return self.level_poolers[0](feature_maps[0], rois).to(x[0].dtype)
        # The minimum area of a box of the second level, of the third, and so on.
        exponents = np.arange(self.min_level, self.max_level) + 1 - self.canonical_level
        min_areas = (self.canonical_box_size * 2.0**exponents) ** 2
        levels = min_areas.searchsorted(get_box_sizes(boxes).prod(1).numpy(force=True), "right")
        order = copy_to_device(levels.argsort(kind="stable"), boxes.device)
        level_rois = rois[order].split(np.bincount(levels, minlength=len(x)).tolist())
        level_inputs = zip(self.level_poolers, feature_maps, level_rois, strict=True)
        pooled = torch.cat([pooler(*inputs) for pooler, *inputs in level_inputs]).to(x[0].dtype)
        return torch.empty_like(pooled).index_copy_(0, order, pooled)

    def _pool_in_float32(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        """Detectron2 casts boxes to the features' dtype, and bfloat16 would move them by pixels."""
        return super().forward([level.float() for level in x], box_lists)


class BatchedBoxPredictor(Float32BoxPredictor):
    """On a GPU, computes losses without synchronisation, and detections for all images at once."""

    __getattr__: Callable[..., Any]  # for the type checker, since Detectron2 is untyped

    def losses(
        self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]
    ) -> dict[str, Tensor]:
        """See `FastRCNNOutputLayers.losses`."""
        logits, deltas = predictions
        if not (self._can_batch(logits) and self.box_reg_loss_type == "smooth_l1"):
            return super().losses(predictions, proposals)
        gt_classes = torch.cat([rois.gt_classes for rois in proposals])
        boxes = torch.cat([rois.proposal_boxes.tensor for rois in proposals])
        gt_boxes = torch.cat(
            [getattr(rois, "gt_boxes", rois.proposal_boxes).tensor for rois in proposals]
        )
        is_positive = gt_classes < self.num_classes
        if deltas.shape[1] > 4:  # one box per class
            class_indices = (gt_classes * is_positive)[:, None]
            deltas = gather_rows(deltas.view(len(deltas), -1, 4), class_indices).squeeze(1)
        self._log_accuracy(logits.argmax(1), gt_classes, is_positive)
        losses = {
            "loss_cls": F.cross_entropy(logits, gt_classes, reduction="sum"),
            "loss_box_reg": batched.compute_regression_loss(
                self.box2box_transform, deltas, boxes, gt_boxes, is_positive, self.smooth_l1_beta
            ),
        }
        return {
            name: loss * (self.loss_weight.get(name, 1.0) / len(gt_classes))
            for name, loss in losses.items()
        }

    def inference(
        self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]
    ) -> tuple[list[Instances], list[Tensor]]:
        """See `FastRCNNOutputLayers.inference`."""
        logits, deltas = predictions
        if not self._can_batch(logits):
            return super().inference(predictions, proposals)
        image_sizes = [rois.image_size for rois in proposals]
        roi_counts = [len(rois) for rois in proposals]
        roi_image_indices = np.arange(len(proposals)).repeat(roi_counts)
        boxes = torch.cat([rois.proposal_boxes.tensor for rois in proposals])[:, None]
        boxes = batched.decode_boxes(self.box2box_transform, deltas.view(len(deltas), -1, 4), boxes)
        # An RoI whose boxes are not finite gets NaN scores, which pass no threshold.
        scores = logits.softmax(1)[:, :-1].add(boxes.sum((1, 2))[:, None] * 0)
        boxes = batched.clip_boxes(boxes, np.array(image_sizes)[roi_image_indices])

        roi_indices, classes = (scores > self.test_score_thresh).nonzero().T
        boxes = boxes.expand(-1, self.num_classes, 4)[roi_indices, classes]
        scores = scores[roi_indices, classes]
        image_indices = roi_image_indices[roi_indices.numpy(force=True)]
        kept_per_image = self._apply_nms(boxes, scores, classes, image_indices, image_sizes)

        keep = copy_to_device(np.concatenate(kept_per_image), boxes.device)
        counts = [len(indices) for indices in kept_per_image]
        columns = [column[keep].split(counts) for column in (boxes, scores, classes)]
        detections = [
            Instances(size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
            for size, boxes, scores, classes in zip(image_sizes, *columns, strict=True)
        ]
        first_rois = accumulate([0, *roi_counts[:-1]])
        pairs = zip(roi_indices[keep].split(counts), first_rois, strict=True)
        return detections, [indices - first_roi for indices, first_roi in pairs]

    def _can_batch(self, logits: Tensor) -> bool:
        return (
            not getattr(self, "use_sigmoid_ce", False)  # an option added after Detectron2 0.6
            and type(self.box2box_transform) is Box2BoxTransform
            and is_on_gpu(logits)
            and len(logits) > 0
        )

    def _log_accuracy(self, classes: Tensor, gt_classes: Tensor, is_positive: Tensor) -> None:
        outcomes = torch.stack([classes == gt_classes, classes == self.num_classes]).float()
        accuracy, false_negative_rate = (outcomes * is_positive).sum(1) / is_positive.sum()
        log_scalars(
            {
                "fast_rcnn/cls_accuracy": outcomes[0].mean(),
                "fast_rcnn/fg_cls_accuracy": accuracy,
                "fast_rcnn/false_negative": false_negative_rate,
            }
        )

    def _apply_nms(
        self,
        boxes: Tensor,
        scores: Tensor,
        classes: Tensor,
        image_indices: np.ndarray,
        image_sizes: list[tuple[int, int]],
    ) -> list[np.ndarray]:
        """Return the indices of the detections that each image keeps, best first."""
        groups = torch.stack([copy_to_device(image_indices, boxes.device), classes], 1)
        box_counts = np.bincount(image_indices, minlength=len(image_sizes)).tolist()
        keep = batched.apply_grouped_nms(
            boxes, scores, groups, box_counts, image_sizes, self.test_nms_thresh
        ).numpy(force=True)
        max_detections = self.test_topk_per_image if self.test_topk_per_image >= 0 else None
        return [
            keep[image_indices[keep] == index][:max_detections] for index in range(len(image_sizes))
        ]
