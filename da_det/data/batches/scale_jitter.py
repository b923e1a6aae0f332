"""Scale jitter for a mapped image, with its boxes, masks and keypoints."""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from detectron2.structures import BitMasks, Boxes, Instances, Keypoints, PolygonMasks
from torch import Tensor

from da_det.data.batches.strong_augmentation import sample_uniform
from da_det.structures import Record

_GEOMETRIC_FIELD_TYPES = (Boxes, PolygonMasks, BitMasks, Keypoints)
# An instance is dropped unless more than this fraction of its box lies inside the crop.
_MIN_VISIBLE_FRACTION = 0.4


@dataclass(frozen=True)
class ScaleJitter:
    """A crop followed by a resize.

    Attributes:
        left, top, width, height: the crop, in pixels of the input image.
        output_size: the height and width to which the crop is resized.
    """

    left: int
    top: int
    width: int
    height: int
    output_size: tuple[int, int]

    @classmethod
    def from_factor(cls, image: Tensor, factor: float) -> Self:
        """Return the transform that resizes all of a (C, H, W) `image` by `factor`."""
        height, width = image.shape[1:]
        return cls(0, 0, width, height, _scale_size(height, width, factor))

    @classmethod
    def sample(cls, image: Tensor, factor: float) -> Self:
        """Return a transform that scales objects by `factor`, without enlarging the output.

        Args:
            image: (C, H, W).
            factor: up to 1, the whole image is resized. Above 1, a random crop is resized to H x W.
        """
        if factor <= 1:
            return cls.from_factor(image, factor)
        height, width = image.shape[1:]
        crop_height, crop_width = _scale_size(height, width, 1 / factor)
        top = round(sample_uniform(0, height - crop_height))
        left = round(sample_uniform(0, width - crop_width))
        return cls(left, top, crop_width, crop_height, (height, width))

    @classmethod
    def sample_for_student(cls, image: Tensor, max_factor: float, centred: bool) -> Self:
        """Return `sample(image, factor)` for a log-uniform factor.

        Args:
            image: (C, H, W).
            max_factor: the ratio of the largest factor to the smallest.
            centred: whether the range of factors is centred on 1. Otherwise it starts at 1.
        """
        min_factor = max_factor**-0.5 if centred else 1
        return cls.sample(image, sample_log_uniform(min_factor, min_factor * max_factor))

    def apply_image(self, image: Tensor) -> Tensor:
        """Transform a (C, H, W) `image` into a float tensor of shape (C, *output_size)."""
        crop = image[:, self.top : self.top + self.height, self.left : self.left + self.width]
        if crop.shape[1:] == self.output_size or len(crop) == 0:
            return crop.float().reshape(len(crop), *self.output_size)
        is_downscaling = self.output_size[0] < self.height
        return F.interpolate(
            crop[None].float(), self.output_size, mode="bilinear", antialias=is_downscaling
        )[0]

    def apply_instances(self, instances: Instances) -> Instances:
        """Transform `instances`, and drop those whose "gt_boxes" lie mostly outside the crop."""
        fields = {name: self._apply_field(value) for name, value in instances.get_fields().items()}
        transformed = Instances(self.output_size, **fields)
        unclipped_areas = transformed.gt_boxes.area()
        height, width = self.output_size
        boxes = transformed.gt_boxes.tensor
        boxes.clamp_(min=0).clamp_(max=boxes.new_tensor([width, height, width, height]))
        return transformed[transformed.gt_boxes.area() > _MIN_VISIBLE_FRACTION * unclipped_areas]

    def _apply_points(self, points: Tensor) -> Tensor:
        """Transform (..., 2) x and y coordinates."""
        height, width = self.output_size
        factors = points.new_tensor([width / self.width, height / self.height])
        return (points - points.new_tensor([self.left, self.top])) * factors

    def _apply_polygon(self, coordinates: object) -> Tensor:
        """Transform a flat array of alternating x and y coordinates."""
        return self._apply_points(torch.tensor(coordinates).view(-1, 2)).flatten()

    def _apply_field(self, value: object) -> object:
        if isinstance(value, Boxes):
            return Boxes(self._apply_points(value.tensor.unflatten(1, (2, 2))).flatten(1))
        if isinstance(value, BitMasks):
            return BitMasks(self.apply_image(value.tensor) >= 0.5)
        if isinstance(value, PolygonMasks):
            return PolygonMasks([list(map(self._apply_polygon, polygons)) for polygons in value])
        if isinstance(value, Keypoints):
            height, width = self.output_size
            points = self._apply_points(value.tensor[..., :2])
            is_inside = (points >= 0) & (points <= points.new_tensor([width, height]))
            visibility = value.tensor[..., 2:] * is_inside.all(2, keepdim=True)
            return Keypoints(torch.cat([points, visibility], 2))
        return value


def rescale_labelled_image(record: Record, factor: float) -> Record:
    """Return a mapped `record` whose objects are scaled by `factor`, as in `ScaleJitter.sample`.

    The record is returned unchanged if its "instances" have a field of unknown geometry.
    """
    instances = record["instances"]
    if factor == 1 or not all(map(_is_transformable, instances.get_fields().values())):
        return record
    transform = ScaleJitter.sample(record["image"], factor)
    return record | {
        "image": transform.apply_image(record["image"]),
        "instances": transform.apply_instances(instances),
    }


def resize_image(image: Tensor, factor: float) -> Tensor:
    """Return a (C, H, W) `image` resized by `factor`, as floats."""
    return ScaleJitter.from_factor(image, factor).apply_image(image)


def sample_log_uniform(low: float, high: float) -> float:
    """Return a sample from `low` to `high` whose logarithm is uniformly distributed."""
    return math.exp(sample_uniform(math.log(low), math.log(high)))


def _is_transformable(field: object) -> bool:
    # One scalar per instance, such as its class, does not depend on the scale.
    is_scalar_field = isinstance(field, Tensor) and field.dim() == 1
    return is_scalar_field or isinstance(field, _GEOMETRIC_FIELD_TYPES)


def _scale_size(height: int, width: int, factor: float) -> tuple[int, int]:
    return max(round(height * factor), 1), max(round(width * factor), 1)
