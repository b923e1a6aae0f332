"""Training the foundation teacher's head on cached features, and running it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from typing import Any

import torch
from detectron2.structures import Instances
from torch import Tensor

from da_det.methods.foundation_teacher.backbone import FrozenBackbone, ImageFeatures
from da_det.methods.foundation_teacher.head import (
    CELLS_PER_PATCH,
    DetectionHead,
    HeadTargets,
    build_targets,
    compute_loss,
    decode_detections,
)
from da_det.structures import BoxTable

_BATCH_SIZE = 8
_LABELLED_TARGET_CROPS_PER_BATCH = 3
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.05
_WARMUP_STEPS = 20


@dataclass(frozen=True)
class TrainingCrop:
    """The cached features of a crop, and its labels in cells."""

    features: ImageFeatures
    labels: Instances


class FoundationDetector:
    """A `DetectionHead` on a `FrozenBackbone`."""

    def __init__(self, backbone: FrozenBackbone, num_classes: int) -> None:
        self.backbone = backbone
        self.num_classes = num_classes
        self.head = DetectionHead(backbone.num_channels, num_classes).to(backbone.device).eval()
        self.head.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def encode_crop(self, pixels: Tensor, labels: Instances) -> TrainingCrop:
        """Run the backbone on the `pixels` and `labels` that `sample_crop` returned."""
        height, width = labels.image_size
        grid_size = (height // CELLS_PER_PATCH, width // CELLS_PER_PATCH)
        return TrainingCrop(self.backbone.extract_features(pixels, grid_size), labels)

    def train_head(
        self, source: Sequence[TrainingCrop], target: Sequence[TrainingCrop], num_steps: int
    ) -> None:
        """Train by AdamW with a linear decay. It samples from PyTorch's CPU generator.

        Args:
            source: crops of the source.
            target: crops of labelled target images, which may be empty.
            num_steps: the number of optimiser steps.
        """
        optimizer = torch.optim.AdamW(self.head.parameters(), weight_decay=_WEIGHT_DECAY)
        num_target_crops = _LABELLED_TARGET_CROPS_PER_BATCH if target else 0
        self.head.train()
        for step in range(num_steps):
            schedule_factor = min((step + 1) / _WARMUP_STEPS, 1 - step / num_steps)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * schedule_factor
            crops = _sample_crops(source, _BATCH_SIZE - num_target_crops)
            crops += _sample_crops(target, num_target_crops)
            patches = _stack_padded([crop.features.patches for crop in crops])
            detail = _stack_padded([crop.features.detail for crop in crops])
            with torch.enable_grad():
                with self._autocast():
                    logits, boxes = self.head(patches, detail)
                compute_loss(logits, boxes, self._build_batch_targets(crops)).backward()
            optimizer.step()
            optimizer.zero_grad()
        self.head.eval()

    @torch.no_grad()
    def detect_objects(
        self, pixels: Tensor, grid_size: tuple[int, int], image_index: int
    ) -> BoxTable:
        """Return the detections in (3, H, W) RGB `pixels`, resized to `grid_size` patches."""
        features = self.backbone.extract_features(pixels, grid_size)
        with self._autocast():
            logits, boxes = self.head(features.patches[None], features.detail[None])
        return decode_detections(logits[0], boxes[0], image_index)

    def _autocast(self) -> AbstractContextManager[Any]:
        is_enabled = self.backbone.dtype == torch.bfloat16
        return torch.autocast(self.backbone.device.type, torch.bfloat16, enabled=is_enabled)

    def _build_batch_targets(self, crops: Sequence[TrainingCrop]) -> HeadTargets:
        """Padding has zero weights. Targets are not cached, since they grow with the classes."""
        targets = []
        for crop in crops:
            boxes = crop.labels.gt_boxes.tensor.to(self.backbone.device)
            class_ids = crop.labels.gt_classes.to(self.backbone.device)
            targets.append(
                build_targets(boxes, class_ids, self.num_classes, crop.labels.image_size)
            )
        columns = {
            field.name: _stack_padded([getattr(item, field.name) for item in targets])
            for field in fields(HeadTargets)
        }
        return HeadTargets(**columns)


def _sample_crops(crops: Sequence[TrainingCrop], count: int) -> list[TrainingCrop]:
    indices = torch.randint(max(len(crops), 1), (count,))
    return [crops[index] for index in indices.tolist()]


def _stack_padded(tensors: Sequence[Tensor]) -> Tensor:
    """Stack (H_i, W_i, ...) tensors, with zeros below and to the right of the smaller ones."""
    height = max(tensor.shape[0] for tensor in tensors)
    width = max(tensor.shape[1] for tensor in tensors)
    stacked = tensors[0].new_zeros(len(tensors), height, width, *tensors[0].shape[2:])
    for destination, tensor in zip(stacked, tensors, strict=True):
        destination[: tensor.shape[0], : tensor.shape[1]] = tensor
    return stacked
