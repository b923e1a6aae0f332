"""The foundation teacher's inputs: the scale at which it sees images, and its training crops."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor

from da_det.data.batches.mapper import DomainMapper
from da_det.data.batches.scale_jitter import ScaleJitter, sample_log_uniform
from da_det.data.batches.strong_augmentation import adjust_gamma, sample_uniform
from da_det.data.images.hashing import get_file_name
from da_det.detectors import build_mapper
from da_det.domain_shift.types import Survey, is_scale_shifted
from da_det.errors import SetupError
from da_det.evaluation.inference import build_ground_truth_table
from da_det.methods.copy_paste import CopyPaste
from da_det.methods.foundation_teacher.head import CELLS_PER_PATCH
from da_det.methods.restyle import transfer_style_randomly
from da_det.structures import Record

CROP_PATCHES = 22
"""The largest height and width of a training crop."""

_PATCHES_PER_SMALL_OBJECT = 1.5  # along each side of the lower quartile of the box sizes
_MIN_PATCHES = 256  # per image
_SCALE_JITTER = 1.4
_RESTYLE_PROBABILITY = 0.5
_OBJECT_CROP_PROBABILITY = 0.7  # the other crops are placed uniformly


class ImageReader:
    """Reads records at the student's test size, as RGB."""

    def __init__(self, cfg: CfgNode) -> None:
        """
        Args:
            cfg: the student's config.
        """
        self._mapper = DomainMapper.from_mapper(build_mapper(cfg))
        self._is_bgr = cfg.INPUT.FORMAT == "BGR"

    def read_pixels(self, record: Record) -> Tensor | None:
        """Return the (3, H, W) float pixels of `record`, or None if the file is unreadable."""
        mapped = self._mapper(record | {"domain": 1})
        if mapped is None:
            return None
        pixels = mapped["image"].float().expand(3, -1, -1)
        return pixels.flip(0) if self._is_bgr else pixels

    def read_labelled(self, record: Record) -> Record:
        """Return the "image" of `record` and its "instances", without crowd regions."""
        pixels = self.read_pixels(record)
        if pixels is None:
            raise SetupError(
                f"Cannot read the labelled image {get_file_name(record)}. See the log."
            )
        height, width = pixels.shape[1:]
        labels = build_ground_truth_table([record])
        labels = labels[~labels.crowd]
        boxes = Boxes(labels.boxes * torch.tensor([width, height, width, height]))
        instances = Instances((height, width), gt_boxes=boxes, gt_classes=labels.label)
        return {"image": pixels, "instances": instances[boxes.nonempty()]}


@dataclass(frozen=True)
class PatchScale:
    """The side of a patch, in pixels of the student's test size, in each domain."""

    source: float
    targets: list[float]
    max_patches: int

    @classmethod
    def from_samples(
        cls, source: Iterable[Record], target_areas: Sequence[int], survey: Survey, max_patches: int
    ) -> "PatchScale":
        """Choose scales at which objects span as many patches in the targets as in the source.

        Small objects get small patches, and large objects large ones, which cost less.

        Args:
            source: results of `ImageReader.read_labelled`.
            target_areas: the number of pixels in a typical image of each target.
            survey: gives the size of each target's objects relative to the source's.
            max_patches: as `DA.FOUNDATION_TEACHER.MAX_PATCHES`.
        """
        sizes = torch.cat([record["instances"].gt_boxes.area().sqrt() for record in source])
        small_size = sizes.quantile(0.25).item() if len(sizes) else 0.0
        shifts = [survey.get_shift(domain) for domain in range(1, len(target_areas) + 1)]
        scales = [shift.scale if is_scale_shifted(shift.scale) else 1.0 for shift in shifts]
        # The sides of the targets' images, in pixels of the source.
        sides = [math.sqrt(area) / scale for area, scale in zip(target_areas, scales, strict=True)]
        patch_size = min(small_size / _PATCHES_PER_SMALL_OBJECT, min(sides) / _MIN_PATCHES**0.5)
        patch_size = max(patch_size, max(sides) / max_patches**0.5)
        return cls(patch_size, [patch_size * scale for scale in scales], max_patches)

    def get_grid_size(self, pixels: Tensor, patch_size: float) -> tuple[int, int]:
        """Return the rows and columns of patches for a whole (3, H, W) image."""
        height, width = pixels.shape[1:]
        patch_size = max(patch_size, math.sqrt(height * width / self.max_patches))
        return _count_patches(height, patch_size), _count_patches(width, patch_size)


class SourceAugmentation:
    """The student's source augmentations, and changes of lighting, for one image at a time."""

    def __init__(
        self, cfg: CfgNode, survey: Survey, references: Sequence[Sequence[Tensor]]
    ) -> None:
        """
        Args:
            cfg: the student's config.
            survey: the domain-shift estimate.
            references: for each target, (3, H, W) images whose style is transferred.
        """
        self._copy_paste = CopyPaste(objects=cfg.DA.COPY_PASTE.OBJECTS)
        self._copy_paste.survey = survey
        self._survey = survey
        self._references = references

    def apply(self, record: Record) -> Record:
        """Return an augmented copy of a result of `ImageReader.read_labelled`."""
        (record,) = self._copy_paste.change_batch([record])
        target_index = _sample_index(len(self._references))
        appearance_shift = self._survey.get_shift(target_index + 1).appearance_shift
        if sample_uniform() >= _RESTYLE_PROBABILITY * appearance_shift:
            return record | {"image": jitter_lighting(record["image"])}
        references = self._references[target_index]
        reference = references[_sample_index(len(references))]
        boxes = record["instances"].gt_boxes.tensor
        return record | {"image": transfer_style_randomly(record["image"], reference, boxes)}


def jitter_lighting(pixels: Tensor) -> Tensor:
    """Return (3, H, W) `pixels` with a random gamma and contrast."""
    pixels = adjust_gamma(pixels, sample_log_uniform(1 / 1.6, 1.6))
    pixels = pixels.mean().lerp(pixels, sample_uniform(0.6, 1.2)).clamp(0, 255)
    return pixels.mean(0).expand_as(pixels) if sample_uniform() < 0.1 else pixels


def sample_crop(record: Record, patch_size: float, allows_flip: bool) -> tuple[Tensor, Instances]:
    """Return a random crop of at most `CROP_PATCHES` patches, usually around an object.

    Args:
        record: a result of `ImageReader.read_labelled`.
        patch_size: the side of a patch in pixels, before the scale jitter.
        allows_flip: whether to flip half of the crops horizontally.

    Returns:
        The (3, H, W) pixels, not yet resized, and their labels in the head's cells.
    """
    pixels = record["image"]
    instances = record["instances"]
    height, width = pixels.shape[1:]
    patch_size *= sample_log_uniform(1 / _SCALE_JITTER, _SCALE_JITTER)
    num_rows = min(_count_patches(height, patch_size), CROP_PATCHES)
    num_columns = min(_count_patches(width, patch_size), CROP_PATCHES)
    crop_height = min(math.ceil(num_rows * patch_size), height)
    crop_width = min(math.ceil(num_columns * patch_size), width)

    anchor_x = sample_uniform(0, width)
    anchor_y = sample_uniform(0, height)
    if len(instances) and sample_uniform() < _OBJECT_CROP_PROBABILITY:
        class_weights = 1 / instances.gt_classes.bincount()[instances.gt_classes]
        index = int(class_weights.multinomial(1))
        anchor_x, anchor_y = instances.gt_boxes.get_centers()[index].tolist()
    left = _sample_crop_start(anchor_x, crop_width, width)
    top = _sample_crop_start(anchor_y, crop_height, height)

    cell_grid = (CELLS_PER_PATCH * num_rows, CELLS_PER_PATCH * num_columns)
    labels = ScaleJitter(left, top, crop_width, crop_height, cell_grid).apply_instances(instances)
    pixels = pixels[:, top : top + crop_height, left : left + crop_width]
    if allows_flip and sample_uniform() < 0.5:
        pixels = pixels.flip(2)
        boxes = labels.gt_boxes.tensor
        boxes[:, [0, 2]] = cell_grid[1] - boxes[:, [2, 0]]
    return pixels, labels


def _count_patches(length: int, patch_size: float) -> int:
    # The head's batch norm needs more than one value after its strided convolution.
    return max(round(length / patch_size), 3)


def _sample_crop_start(anchor: float, crop_length: int, image_length: int) -> int:
    start = anchor - crop_length * sample_uniform(0.15, 0.85)
    return round(min(max(start, 0), image_length - crop_length))


def _sample_index(length: int) -> int:
    return int(torch.randint(length, ()))
