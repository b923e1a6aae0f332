"""Detectron2's one-stage detectors, RetinaNet and FCOS."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from detectron2.modeling.meta_arch.dense_detector import DenseDetector
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn

from da_det.detectors.attribute_overrides import override_attributes
from da_det.detectors.feature_maps import (
    build_output_spec,
    get_ground_truth,
    run_backbone,
    select_images,
)
from da_det.detectors.meta_architecture import BuiltinArchitecture
from da_det.detectors.optimized.precision import Float32Conv2d
from da_det.detectors.registry import DETECTORS
from da_det.structures import Batch, DetectorOutputSpec, ForwardPass

# The approximate centerness of the location whose box survives NMS.
_TYPICAL_CENTERNESS = 0.75


@DETECTORS.register("dense")
class Dense(BuiltinArchitecture):
    """Provides feature maps, and runs the backbone once over both domains."""

    architecture = DenseDetector

    @property
    def focal_loss(self) -> tuple[float, float]:  # type: ignore[override]
        return self.model.focal_loss_alpha, self.model.focal_loss_gamma

    def apply_speedups(self) -> None:
        super().apply_speedups()
        for predictor in self.model.head.children():
            if type(predictor) is nn.Conv2d:
                predictor.__class__ = Float32Conv2d

    def is_class_layer(self, key: str) -> bool:
        return key.startswith("head.cls_score.")

    @cached_property
    def layout(self) -> DetectorOutputSpec:
        return build_output_spec(
            self.model.backbone,
            self.model.head_in_features,
            classes=self.model.num_classes,
            domains=self.domains,
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return self.run(batch).losses

    def run(self, batch: Batch, rois_per_image: int | None = None) -> ForwardPass:
        forward_pass = run_backbone(self.model, batch, self.layout)
        ground_truth = get_ground_truth(forward_pass)
        if ground_truth:
            indices = forward_pass.labelled
            forward_pass.losses = self._compute_losses(forward_pass, indices, ground_truth)
        return forward_pass

    def read_boxes(self, forward_pass: ForwardPass) -> list[Instances]:
        return self.model.forward_inference(*self._run_head(forward_pass, slice(None)))

    def pseudo_losses(
        self, forward_pass: ForwardPass, labels: list[Instances], ignore_boxes: list[Boxes]
    ) -> dict[str, Tensor]:
        # Pseudo-labels miss objects, so they update the loss normalizer only if no image of the
        # batch has ground truth.
        state_to_restore = self.extra_state().get("", {}) if forward_pass.losses else {}
        with override_attributes([self.model], **state_to_restore):
            return self._compute_losses(forward_pass, forward_pass.unlabelled, labels)

    def override_test_limits(self, threshold: float, capped: bool) -> AbstractContextManager[Any]:
        overrides: dict[str, Any] = {"test_score_thresh": threshold}
        if not capped:
            overrides["max_detections_per_image"] = None
        return override_attributes([self.model], **overrides)

    def invert_loss(self, scores: Tensor) -> Tensor:
        if isinstance(self.model, FCOS):  # its score is sqrt(class score * centerness)
            scores = scores.square() / _TYPICAL_CENTERNESS
        return super().invert_loss(scores)

    def _run_head(
        self, forward_pass: ForwardPass, indices: slice
    ) -> tuple[ImageList, list[Tensor], list[list[Tensor]]]:
        """Return the images at `indices`, their feature maps and the head's float32 outputs."""
        images, features = select_images(forward_pass, indices)
        feature_maps = [features[name] for name in self.model.head_in_features]
        predictions = []
        for levels in self.model.head(feature_maps):
            predictions.append([level.float() for level in levels])
        return images, feature_maps, predictions

    def _compute_losses(
        self, forward_pass: ForwardPass, indices: slice, labels: list[Instances]
    ) -> dict[str, Tensor]:
        if isinstance(self.model, FCOS):
            labels = [_add_placeholder_if_empty(instances) for instances in labels]
        return self.model.forward_training(*self._run_head(forward_pass, indices), labels)


def _add_placeholder_if_empty(labels: Instances) -> Instances:
    """Detectron2 0.6's FCOS fails on an image without boxes, so add one outside the image."""
    if len(labels):
        return labels
    box = labels.gt_boxes.tensor.new_tensor([[-2.0, -2.0, -1.0, -1.0]])
    classes = torch.zeros(1, dtype=torch.long, device=box.device)
    return Instances(labels.image_size, gt_boxes=Boxes(box), gt_classes=classes)
