"""The `Detector` of Faster, Mask and Cascade R-CNN."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from math import prod
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from da_det.detectors.attribute_overrides import override_attributes
from da_det.detectors.feature_maps import (
    build_output_spec,
    get_ground_truth,
    run_backbone,
    select_images,
)
from da_det.detectors.meta_architecture import BuiltinArchitecture
from da_det.detectors.optimized.proposals import BatchedRPN
from da_det.detectors.rcnn.empty_batches import allow_empty_batches
from da_det.detectors.rcnn.heads import (
    disable_non_box_heads,
    generate_proposals,
    get_box_predictors,
    run_box_head,
)
from da_det.detectors.rcnn.joint_losses import compute_joint_losses, supports_joint_losses
from da_det.detectors.rcnn.tracing import trace_inference
from da_det.detectors.registry import DETECTORS
from da_det.errors import SetupError
from da_det.layers.box_ops import compute_max_iou
from da_det.structures import Batch, DetectorOutputSpec, ForwardPass, RoIs, is_target


@DETECTORS.register("rcnn")
class RCNN(BuiltinArchitecture):
    """Provides feature maps and RoIs, and runs the backbone once over both domains."""

    architecture = GeneralizedRCNN
    needs_calibration = False  # an unweighted softmax cross-entropy trains its scores
    supports_ignore_boxes = True
    max_pooled_elements = 2**27
    """The maximum size of the pooled RoI features that enter the box head at once in inference."""

    def __init__(
        self,
        model: nn.Module,
        cfg: CfgNode | None = None,
        *,
        domains: int | None = None,
        preprocessing: bool = False,
    ) -> None:
        """
        Args:
            model, cfg, domains: as for `Detector`.
            preprocessing: whether `model` applies its `Preprocessor` children to each image.
        """
        super().__init__(model, cfg, domains=domains)
        self.preprocessing = preprocessing

    def accelerate(self, speedups: bool | None, bfloat16: bool | None) -> None:
        allow_empty_batches(self.model.roi_heads)
        super().accelerate(speedups, bfloat16)

    def is_class_layer(self, key: str) -> bool:
        return key.startswith(("roi_heads.box_predictor.", "roi_heads.mask_head.predictor."))

    @cached_property
    def layout(self) -> DetectorOutputSpec:
        rpn = self.model.proposal_generator
        roi_heads = self.model.roi_heads
        if not isinstance(rpn, RPN):
            raise SetupError(
                "Adaptation needs proposals for unlabelled images, and this detector has no RPN. "
                "Set MODEL.PROPOSAL_GENERATOR.NAME to RPN, or to a subclass of it."
            )
        if not hasattr(roi_heads, "box_predictor"):
            raise SetupError(
                f"{type(roi_heads).__name__} has no `box_predictor`, whose input is the instance "
                "feature. Give that name to the module that returns (logits, deltas)."
            )
        # Detectron2's predictor has two linear layers on one input: class logits and box deltas.
        stage_layers = []
        for predictor in get_box_predictors(roi_heads):
            modules = predictor.modules()
            stage_layers.append([layer for layer in modules if isinstance(layer, nn.Linear)])
        last_layers = stage_layers[-1]
        return build_output_spec(
            self.model.backbone,
            rpn.in_features,
            roi_channels=sum(layers[0].in_features for layers in stage_layers),
            roi_outputs=sum(layer.out_features for layer in last_layers[-2:]),
            classes=getattr(roi_heads, "num_classes", last_layers[0].out_features - 1),
            domains=self.domains,
            preprocessing=self.preprocessing,
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return self.run(batch).losses

    def run(self, batch: Batch, rois_per_image: int | None = None) -> ForwardPass:
        # The callbacks must not capture `forward_pass`: the cycle would delay freeing its tensors.
        rpn = self.model.proposal_generator
        forward_pass = run_backbone(self.model, batch, self.layout)
        forward_pass.compute_rois = partial(self._compute_rois, rois_per_image=rois_per_image)
        if self._has_separable_rpn(forward_pass):
            # Defer the losses, since `compute_joint_losses` may compute them instead.
            forward_pass.compute_proposals = partial(
                rpn.propose, forward_pass.images, forward_pass.features
            )
            forward_pass.compute_losses = lambda current: self._run_labelled_images(current)[1]
            return forward_pass

        labelled_proposals, forward_pass.losses = self._run_labelled_images(forward_pass)
        images, features = select_images(forward_pass, forward_pass.unlabelled)

        def get_all_proposals() -> list[Instances]:
            if not len(images):
                return list(labelled_proposals)
            return labelled_proposals + generate_proposals(rpn, images, features)

        forward_pass.compute_proposals = get_all_proposals
        return forward_pass

    def read_boxes(self, forward_pass: ForwardPass) -> list[Instances]:
        roi_heads = self.model.roi_heads
        proposals = forward_pass.proposals
        chunk_size = self._choose_chunk_size(proposals)
        detections = []
        with disable_non_box_heads(roi_heads):
            for start in range(0, len(proposals), chunk_size):
                indices = slice(start, start + chunk_size)
                images, features = select_images(forward_pass, indices)
                detections += roi_heads(images, features, proposals[indices], None)[0]
        return detections

    def pseudo_losses(
        self, forward_pass: ForwardPass, labels: list[Instances], ignore_boxes: list[Boxes]
    ) -> dict[str, Tensor]:
        return self._run_heads(forward_pass, forward_pass.unlabelled, labels, ignore_boxes)[1]

    def can_compute_joint_losses(self, forward_pass: ForwardPass) -> bool:
        return (
            "losses" not in vars(forward_pass)  # they are still deferred
            and len(forward_pass.batch[forward_pass.labelled]) > 0
            and self._has_separable_rpn(forward_pass)
            and supports_joint_losses(self.model.roi_heads)
        )

    def compute_joint_losses(
        self, forward_pass: ForwardPass, labels: list[Instances], ignore_boxes: list[Boxes]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        proposals = forward_pass.proposals[forward_pass.labelled]
        unlabelled_proposals = forward_pass.proposals[forward_pass.unlabelled]
        proposals += _remove_ignored_proposals(unlabelled_proposals, labels, ignore_boxes)
        all_labels = get_ground_truth(forward_pass) + labels
        return compute_joint_losses(self.model, forward_pass, proposals, all_labels)

    def override_test_limits(self, threshold: float, capped: bool) -> AbstractContextManager[Any]:
        overrides = {"test_score_thresh": threshold}
        if not capped:
            overrides["test_topk_per_image"] = -1
        return override_attributes(get_box_predictors(self.model.roi_heads), **overrides)

    def trace_detections(self, image: Tensor) -> Instances:
        return trace_inference(self.model, image)

    def _has_separable_rpn(self, forward_pass: ForwardPass) -> bool:
        """Return whether the RPN can generate all proposals separately from its losses."""
        rpn = self.model.proposal_generator
        return type(rpn) is BatchedRPN and rpn.is_separable(forward_pass.features)

    def _run_labelled_images(
        self, forward_pass: ForwardPass
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        ground_truth = get_ground_truth(forward_pass)
        if not ground_truth:
            return [], {}
        return self._run_heads(forward_pass, forward_pass.labelled, ground_truth)

    def _run_heads(
        self,
        forward_pass: ForwardPass,
        indices: slice,
        labels: list[Instances],
        ignore_boxes: Sequence[Boxes] = (),
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Return the proposals and the losses of the images at `indices`."""
        rpn = self.model.proposal_generator
        roi_heads = self.model.roi_heads
        images, features = select_images(forward_pass, indices)
        if self._has_separable_rpn(forward_pass):
            rpn_losses = rpn.compute_sampled_losses(*rpn.sample_anchors(features, labels))
            proposals = forward_pass.proposals[indices]
        else:
            proposals, rpn_losses = rpn(images, features, labels)
        training_proposals = _remove_ignored_proposals(proposals, labels, ignore_boxes)
        # Pseudo-labels and the annotations of target images have no masks or keypoints.
        has_only_boxes = indices == forward_pass.unlabelled or any(
            map(is_target, forward_pass.batch[indices])
        )
        with disable_non_box_heads(roi_heads) if has_only_boxes else nullcontext():
            _, roi_losses = roi_heads(images, features, training_proposals, labels)
        return proposals, roi_losses | rpn_losses

    def _compute_rois(self, forward_pass: ForwardPass, rois_per_image: int | None) -> RoIs:
        """Run the box head on each image's top `rois_per_image` proposals.

        The RoIs of the detection loss are not reused: they are sampled by label, so a
        discriminator could infer their domain from the sampling alone.
        """
        proposals = [instances[:rois_per_image] for instances in forward_pass.proposals]
        boxes = [instances.proposal_boxes.tensor for instances in proposals]
        image_indices = torch.cat(
            [torch.full_like(tensor[:, 0], index).long() for index, tensor in enumerate(boxes)]
        )
        outputs = run_box_head(
            self.model.roi_heads, forward_pass.images, forward_pass.features, proposals
        )
        is_target_roi = forward_pass.is_target[image_indices]
        return RoIs(torch.cat(boxes), image_indices, is_target_roi, *outputs)

    def _choose_chunk_size(self, proposals: list[Instances]) -> int:
        """Return how many images enter the box head at once. A C4 head takes 2 GB per image."""
        modules = self.model.roi_heads.modules()
        poolers = [module for module in modules if isinstance(module, ROIPooler)]
        num_bins = max((prod(pooler.output_size) for pooler in poolers), default=1)
        num_channels = self.layout.features[self.layout.levels[0]].channels
        num_rois = max(1, *map(len, proposals))
        return max(self.max_pooled_elements // (num_bins * num_channels * num_rois), 1)


def _remove_ignored_proposals(
    proposals: list[Instances], labels: list[Instances], ignore_boxes: Sequence[Boxes]
) -> list[Instances]:
    """Remove each proposal that overlaps one of its image's `ignore_boxes`, and no label."""
    remaining = list(proposals)
    for index, ignored in enumerate(ignore_boxes):
        if len(ignored):
            boxes = proposals[index].proposal_boxes
            is_outside_ignored = compute_max_iou(boxes, ignored) < 0.5
            overlaps_label = compute_max_iou(boxes, labels[index].gt_boxes) > 0.3
            remaining[index] = proposals[index][is_outside_ignored | overlaps_label]
    return remaining
