"""Copy-paste augmentation that adds small and partly occluded objects to source images."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.structures import Boxes, Instances
from torch import Tensor

from da_det.data.batches.scale_jitter import resize_image, sample_log_uniform
from da_det.data.batches.strong_augmentation import sample_uniform
from da_det.methods.base import METHODS, Method
from da_det.structures import Batch, DetectorOutputSpec, Record, is_target
from da_det.utils.device import copy_to_device

_BOX_FIELDS = {"gt_boxes", "gt_classes"}
_MAX_SCALE = 0.8  # of a copy relative to its original, as for a more distant object
_MIN_SIDE = 4  # pixels; thinner objects are not copied
_FEATHER_WIDTH = 2.5  # pixels over which a copy's edge is blended
_MIN_VISIBLE_FRACTION = 0.5


@METHODS.register("copy_paste")
class CopyPaste(Method):
    """Pastes smaller, lower-contrast copies of a source image's objects beside and behind others.

    In a new domain a detector misses such objects first, and a teacher cannot pseudo-label what
    it misses, so they need ground-truth labels.

    Copies are less realistic than real objects. They are added only if the survey finds few
    objects per source image and an appearance shift. Images with masks or keypoints are unchanged.
    """

    reads_target = False
    supports_adamw = True

    @configurable
    def __init__(self, *, layout: DetectorOutputSpec | None = None, objects: int = 8) -> None:
        """
        Args:
            layout: unused.
            objects: as `DA.COPY_PASTE.OBJECTS`.
        """
        super().__init__()
        self.min_objects = objects

    @classmethod
    def from_config(cls, cfg: CfgNode, layout: DetectorOutputSpec) -> dict[str, Any]:
        return {"objects": cfg.DA.COPY_PASTE.OBJECTS}

    def change_batch(self, batch: Batch) -> Batch:
        num_missing = self.min_objects - (self.survey.source_labels_per_image or self.min_objects)
        num_copies = int(num_missing * self.survey.appearance_shift)
        if num_copies < 1:
            return batch
        return [
            record if is_target(record) else self._paste_copies(record, num_copies)
            for record in batch
        ]

    def _paste_copies(self, record: Record, num_copies: int) -> Record:
        instances = record["instances"].to("cpu")
        if not len(instances) or instances.get_fields().keys() != _BOX_FIELDS:
            return record
        pixels = record["image"].to(torch.float32, copy=True)
        boxes = instances.gt_boxes.tensor.tolist()
        class_ids = instances.gt_classes.tolist()
        background_mask = torch.ones(pixels.shape[1:])
        for box in boxes:
            _crop_region(background_mask, box).zero_()

        # Each class in the image is sampled equally often, which favours the rare ones.
        weights = 1 / instances.gt_classes.bincount()[instances.gt_classes]
        for index in weights.multinomial(num_copies, replacement=True).tolist():
            patch = _crop_region(record["image"], boxes[index])
            if min(patch.shape[1:]) < _MIN_SIDE:
                continue
            patch = self._shrink_patch(patch)
            neighbour = boxes[int(torch.randint(len(boxes), ()))]
            box = _sample_adjacent_box(neighbour, *patch.shape[1:])
            visible_mask = _crop_region(background_mask, box)
            is_inside_image = min(box) >= 0 and visible_mask.shape == patch.shape[1:]
            if not is_inside_image or visible_mask.mean() < _MIN_VISIBLE_FRACTION:
                continue
            alpha = visible_mask * _build_feather_mask(*visible_mask.shape) * sample_uniform(0.6, 1)
            _crop_region(pixels, box).lerp_(patch, copy_to_device(alpha, pixels.device))
            visible_mask.zero_()
            boxes.append(box)
            class_ids.append(class_ids[index])

        instances = Instances(
            instances.image_size,
            gt_boxes=Boxes(torch.tensor(boxes)),
            gt_classes=torch.tensor(class_ids),
        )
        return record | {"image": pixels, "instances": instances}

    def _shrink_patch(self, patch: Tensor) -> Tensor:
        """Resize a (C, H, W) `patch` to a random size, down to that of small target objects."""
        patch_size = patch[0].numel() ** 0.5
        min_scale = min(1, *(shift.scale for shift in self.survey.shifts))
        small_size = self.survey.small_object_size * min_scale
        size = sample_log_uniform(_MAX_SCALE * small_size, max(_MAX_SCALE * patch_size, small_size))
        return resize_image(patch, min(size / patch_size, 1))


def _crop_region(pixels: Tensor, box: list[float]) -> Tensor:
    """Return a view of the (..., H, W) `pixels` inside the XYXY `box`."""
    left, top, right, bottom = (max(round(coordinate), 0) for coordinate in box)
    return pixels[..., top:bottom, left:right]


def _sample_adjacent_box(neighbour: list[float], height: int, width: int) -> list[float]:
    """Return an XYXY box to the left or right of `neighbour`, which occludes up to half of it."""
    overlap = width * sample_uniform(-0.2, 0.5)
    if sample_uniform() < 0.5:
        left = round(neighbour[0] - width + overlap)
    else:
        left = round(neighbour[2] - overlap)
    top = round(neighbour[1] + height * sample_uniform(-0.2, 0.2))
    return [left, top, left + width, top + height]


def _build_feather_mask(height: int, width: int) -> Tensor:
    """Return a (height, width) alpha mask that ramps up from the border."""

    def build_ramp(length: int) -> Tensor:
        ramp = torch.arange(1, length + 1) / _FEATHER_WIDTH
        return ramp.minimum(ramp.flip(0)).clamp(max=1)

    return build_ramp(height)[:, None] * build_ramp(width)
