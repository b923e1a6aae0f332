"""The values of a training step: the batch, a detector's forward pass, and tables of boxes.

Shapes: N images, R RoIs, K classes, D boxes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from da_det.errors import SetupError

PSEUDO_LABEL_THRESHOLD = 0.25
"""The calibrated score above which a teacher's detection becomes a pseudo-label. An omitted object
is treated as a negative, so this is the F1-optimal threshold: half of an F1 of about 0.5."""

Record = dict[str, Any]
"""One image in Detectron2's dataset format, before or after the mapper."""

Batch = list[Record]
"""Mapped records. "domain" is k for the k-th target, 0 for the first source dataset, and -1, -2,
... for further source datasets. Only labelled images have "instances". The `*_KEY` constants
below are the other keys that several methods read."""

SOURCE_DOMAIN = 0

ORIGINAL_IMAGE_KEY = "original"
"""The (C, H, W) pixels before a method replaced "image". See `replace_pixels`."""

BYTE_RANGE_KEY = "has_byte_range"
"""False if the mapper's pixel values are not in [0, 255]. The training loader sets it."""

TEACHER_DETECTIONS_KEY = "teacher_detections"
"""The `Instances` that a method's job attached to an unlabelled image. That method supervises the
image: it always enters the forward pass, and other methods neither augment nor pseudo-label it."""

LOSS_SCALE_KEY = "loss_scale"
"""Under gradient accumulation, the factor on the detection losses of a micro-batch's labelled, or
unlabelled, images. It is not 1 if those are unevenly distributed over the micro-batches."""


def is_target(record: Record) -> bool:
    """Return whether `record` is from a target. A record without "domain" is from the source."""
    return record.get("domain", SOURCE_DOMAIN) > SOURCE_DOMAIN


def get_loss_scale(records: Batch) -> float:
    """Return the `LOSS_SCALE_KEY` of `records`, which are all labelled or all unlabelled."""
    return records[0].get(LOSS_SCALE_KEY, 1.0) if records else 1.0


def infer_byte_range(images: Iterable[Tensor]) -> bool:
    """Return whether a mapper's pixel values are in [0, 255], and not in [0, 1] or standardised.

    Args:
        images: (C, H, W) each, a sample of the mapper's outputs. One image is not sufficient,
            since a nearly black image has the values of a normalised one.
    """
    has_fractions = False
    max_value = 0.0
    for pixels in images:
        if pixels.dtype == torch.uint8:
            return True
        if pixels.min() < -1 or pixels.max() > 256:
            return False
        max_value = max(max_value, pixels.max().item())
        has_fractions = has_fractions or bool(pixels.float().frac().any())
    return max_value > 1 or not has_fractions


def get_original_pixels(record: Record) -> Tensor:
    """Return the (C, H, W) pixels in [0, 255] that `record` had before any `replace_pixels`."""
    pixels = record[ORIGINAL_IMAGE_KEY if ORIGINAL_IMAGE_KEY in record else "image"]
    if not record.get(BYTE_RANGE_KEY, True):
        raise SetupError(
            f"The mapper returns pixel values from {pixels.min():.3g} to {pixels.max():.3g} "
            f"({record.get('file_name')}), but style transfer and strong augmentation need 0 to "
            "255. Return that range and normalise by MODEL.PIXEL_MEAN and MODEL.PIXEL_STD, or set "
            "DA.METHODS [maf]."
        )
    return pixels


def replace_pixels(record: Record, pixels: Tensor) -> Record:
    """Return a copy of a record with another "image", keeping the original for other methods.

    Args:
        record: a mapped record.
        pixels: (C, H, W), the detector's new input.
    """
    return record | {"image": pixels, ORIGINAL_IMAGE_KEY: get_original_pixels(record)}


@dataclass(frozen=True, eq=False)
class BoxTable:
    """Detections or annotations of many images, on the CPU. A slice or a tensor indexes rows."""

    image: Tensor  # (D,) int, the index of the image in its dataset
    label: Tensor  # (D,) int, the class id
    score: Tensor  # (D,), 1 for every annotation
    boxes: Tensor  # (D, 4), XYXY as fractions of the image's width and height
    crowd: Tensor  # (D,) bool, False for every detection

    @classmethod
    def from_rows(cls, rows: Any, crowd: Any = False) -> "BoxTable":
        """Build a table from rows.

        Args:
            rows: a (D, 7) tensor or nested list of (image, label, score, x0, y0, x1, y1).
            crowd: (D,) flags, or one flag for all rows.
        """
        if not torch.is_tensor(rows):
            rows = torch.tensor(rows).float()
        rows = rows.view(-1, 7)
        crowd = torch.as_tensor(crowd, dtype=torch.bool).expand(len(rows))
        return cls(rows[:, 0].long(), rows[:, 1].long(), rows[:, 2], rows[:, 3:], crowd)

    @classmethod
    def cat(cls, tables: Iterable["BoxTable"]) -> "BoxTable":
        """Concatenate the rows of `tables`, of which there may be none."""
        columns_by_table = [vars(table).values() for table in (cls.from_rows([]), *tables)]
        return cls(*(torch.cat(column) for column in zip(*columns_by_table, strict=True)))

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Tensor | slice) -> "BoxTable":
        return BoxTable(*(column[rows] for column in vars(self).values()))

    def filter_by_score(self, min_score: float) -> "BoxTable":
        """Return the rows whose score is at least `min_score`."""
        return self[self.score >= min_score]

    def sort_by_score(self) -> "BoxTable":
        """Return the rows by descending score. The sort is stable."""
        return self[self.score.argsort(descending=True, stable=True)]

    def select_images(self, indices: Tensor) -> "BoxTable":
        """Return the rows in the images with the distinct `indices`, renumbered in that order."""
        num_images = int(torch.cat([self.image, indices, torch.tensor([0])]).max()) + 1
        new_indices = torch.full((num_images,), -1)
        new_indices[indices] = torch.arange(len(indices))
        renumbered = replace(self, image=new_indices[self.image])
        return renumbered[renumbered.image >= 0]

    def split_by_image(self, num_images: int) -> list["BoxTable"]:
        """Return one table for each of `num_images` images. The rows keep their order."""
        row_counts = self.image.bincount(minlength=num_images).tolist()
        return [self[rows] for rows in self.image.argsort(stable=True).split(row_counts)]


@dataclass(frozen=True)
class PseudoLabels:
    """A teacher's labels for the unlabelled images of a `ForwardPass`, and their loss settings."""

    instances: list[Instances]  # per image, with `gt_boxes` and `gt_classes`
    ignore_boxes: list[Boxes]  # per image, regions that are neither positives nor negatives
    loss_prefix: str  # with "loss_target_", the detector's "loss_cls" becomes "loss_target_cls"
    loss_weight: float = 1.0
    trains_box_regression: bool = True


@dataclass(frozen=True)
class FeatureSpec:
    """A feature map of the backbone. It is `trainable` if its gradient reaches any weight."""

    channels: int
    stride: int
    trainable: bool


_CAPABILITY_DESCRIPTIONS = {
    "features": "feature maps",
    "rois": "the RoIs of a two-stage detector",
    "preprocessing": "a DomainAdaptiveRCNN's preprocessing",
}


@dataclass(frozen=True)
class DetectorOutputSpec:
    """The outputs of a forward pass besides losses and boxes. Methods size their layers from it."""

    features: dict[str, FeatureSpec] = field(default_factory=dict)
    stages: tuple[str, ...] = ()  # the backbone's blocks, finest first: res2, res3, ...
    levels: tuple[str, ...] = ()  # the inputs of the detection heads: p2, p3, ... or res4 only
    roi_channels: int = 0
    roi_outputs: int = 0  # the number of class logits plus box deltas
    classes: int = 1
    domains: int = 2  # with 2, all source datasets are one domain, and all targets the other
    preprocessing: bool = False  # whether the model runs its `Preprocessor` children on each image

    def has_capabilities(self, capabilities: Iterable[str]) -> bool:
        """Return whether the detector has all `capabilities`, as listed in `Method.needs`."""
        available = {
            "features": self.levels,
            "rois": self.roi_channels,
            "preprocessing": self.preprocessing,
        }
        return all(available[capability] for capability in capabilities)

    def require(self, capabilities: Iterable[str], component_name: str, suggestion: str) -> None:
        """Raise `SetupError` if the detector lacks a capability.

        Args:
            capabilities: any of "features", "rois" and "preprocessing".
            component_name: the method or validator that needs them.
            suggestion: the last sentence of the error message.
        """
        for capability in capabilities:
            if not self.has_capabilities([capability]):
                raise SetupError(
                    f"{component_name} needs {_CAPABILITY_DESCRIPTIONS[capability]}, which this "
                    f"detector lacks. {suggestion}"
                )


@dataclass(frozen=True)
class RoIs:
    """The box head's outputs for each image's top proposals, which are chosen without labels.

    With Cascade heads, `features` concatenates all stages, `logits` gives their mean
    probabilities, and `deltas` are those of the last stage.
    """

    boxes: Tensor  # (R, 4), XYXY in input pixels
    image: Tensor  # (R,), index into `ForwardPass.batch`
    is_target: Tensor  # (R,), bool
    features: Tensor  # (R, roi_channels), the box predictor's input
    logits: Tensor  # (R, K + 1), background last
    deltas: Tensor  # (R, 4K), or (R, 4) if class-agnostic


@dataclass
class ForwardPass:
    """The outputs of one forward pass. `losses`, `proposals` and `rois` are computed lazily."""

    batch: Batch  # in the order of every tensor here: labelled images first
    layout: DetectorOutputSpec
    image_sizes: Tensor  # (N, 2), height and width without padding
    domains: Tensor  # (N,)
    # (N, C, H, W) each: the backbone's outputs and trainable stages
    features: dict[str, Tensor] = field(default_factory=dict)
    # The detector sets these callbacks, which the cached properties below call.
    compute_losses: Callable[["ForwardPass"], dict[str, Tensor]] = field(
        default=lambda _: {}, repr=False
    )
    compute_proposals: Callable[[], list[Instances]] = field(default=list, repr=False)
    compute_rois: Callable[["ForwardPass"], RoIs] | None = field(default=None, repr=False)
    images: ImageList = field(default=None, repr=False)  # normalised and padded
    full_batch: Batch = field(default_factory=list)  # includes target images that skipped the pass

    @classmethod
    def from_batch(
        cls, batch: Batch, layout: DetectorOutputSpec, device: torch.device
    ) -> "ForwardPass":
        """Create a forward pass that has no outputs yet.

        Args:
            batch: mapped records, in any order.
            layout: the detector's outputs.
            device: the detector's device.
        """
        batch = sorted(batch, key=lambda record: "instances" not in record)
        rows = [
            [*record["image"].shape[1:], record.get("domain", SOURCE_DOMAIN)] for record in batch
        ]
        table = torch.tensor(rows).to(device, non_blocking=True)
        return cls(batch, layout, image_sizes=table[:, :2], domains=table[:, 2])

    @property
    def is_target(self) -> Tensor:
        """(N,) bool: the papers' domain label D."""
        return self.domains > SOURCE_DOMAIN

    @property
    def domain_index(self) -> Tensor:
        """(N,) int: each image's class for a discriminator, in [0, `layout.domains`)."""
        if self.layout.domains == 2:
            return self.is_target.long()
        return self.domains % self.layout.domains

    @property
    def labelled(self) -> slice:
        """The indices of the images with "instances"."""
        return slice(self.unlabelled.start)

    @property
    def unlabelled(self) -> slice:
        """The indices of the images without "instances"."""
        return slice(sum("instances" in record for record in self.batch), None)

    @cached_property
    def losses(self) -> dict[str, Tensor]:
        """The detection losses of the labelled images. A detector sets this or `compute_losses`."""
        return self.compute_losses(self)

    @cached_property
    def proposals(self) -> list[Instances]:
        """Each image's RPN proposals, by descending objectness."""
        return self.compute_proposals()

    @cached_property
    def rois(self) -> RoIs:
        """The box head's outputs for the top proposals."""
        self.layout.require(["rois"], "A method in DA.METHODS", "Use it on an R-CNN.")
        assert self.compute_rois is not None, "The layout offers RoIs, but compute_rois is not set."
        return self.compute_rois(self)

    def valid(self, feature_name: str) -> Tensor:
        """Return an (N, H, W) mask of the locations of `feature_name` that are not padding."""
        feature_map = self.features[feature_name]
        stride = self.layout.features[feature_name].stride
        height, width = feature_map.shape[2:]
        row_offsets = torch.arange(height, device=feature_map.device) * stride
        column_offsets = torch.arange(width, device=feature_map.device) * stride
        valid_rows = row_offsets < self.image_sizes[:, :1]
        valid_columns = column_offsets < self.image_sizes[:, 1:]
        return valid_rows[:, :, None] & valid_columns[:, None, :]
