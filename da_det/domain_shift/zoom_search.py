"""Searching for the zoom factor at which a detector is most confident.

A zoom factor is 2 ** (half_octave / 2). An image costs in proportion to its area, so each zoom
costs as much as all smaller ones together.

Shapes: N images, K classes, Z zoom factors, T top boxes.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from detectron2.utils import comm
from torch import Tensor

from da_det.data.batches.scale_jitter import resize_image
from da_det.detectors import Detector
from da_det.evaluation.inference import run_inference
from da_det.evaluation.matching import count_confident_boxes
from da_det.structures import Batch, BoxTable

MIN_SAMPLE_SIZE = 24
"""A smaller sample of images mistakes noise for a shift."""

_INITIAL_HALF_OCTAVES = range(-3, 2)  # zoom factors from 0.35 to 1.4
_MAX_HALF_OCTAVE = 3
_IMAGES_PER_TOP_BOX = 5  # a class's confidence is that of its top N / 5 boxes
_MISSING_BOX_SCORE = 0.05  # fills up the top boxes of a class that has too few
_TEMPERATURE = 0.3  # of the soft argmax over zoom factors, in logits
_NUM_RESAMPLES = 50
_MAX_STANDARD_ERROR = 0.04  # of a log zoom factor: under a third of the tolerance of a scale shift
_MIN_CONFIDENT_BOXES = 40  # for their sizes to correct a scale


@dataclass(frozen=True)
class ConfidenceCurves:
    """Each class's confidence as a function of the zoom factor.

    Attributes:
        logits: (K, Z) mean logits of each class's highest-scoring boxes.
        half_octaves: (Z,) in ascending order.
    """

    logits: Tensor
    half_octaves: Tensor

    @property
    def is_detected(self) -> Tensor:
        """(K,) whether a class has a mean score above 0.5 at any zoom factor."""
        return self.logits.amax(1) > 0

    @property
    def weights(self) -> Tensor:
        """(Z,) soft argmax of the detected classes' mean curve, or zeros if none is detected."""
        return self._compute_weights(self._mean_curve).nan_to_num()

    @property
    def class_weights(self) -> Tensor:
        """(K, Z) `weights` per class. A class's noisy curve is averaged with the mean curve."""
        return self._compute_weights((self.logits + self._mean_curve) / 2).nan_to_num()

    @property
    def best_zoom(self) -> float:
        """The zoom factor of the highest confidence, or 1 if no class is detected."""
        return 2 ** (self.weights @ self.half_octaves / 2).item()

    @property
    def class_zooms(self) -> list[float | None]:
        """`best_zoom` for each class, or None for a class that is not detected."""
        zooms = 2 ** (self.class_weights @ self.half_octaves / 2)
        pairs = zip(zooms.tolist(), self.is_detected, strict=True)
        return [zoom if is_detected else None for zoom, is_detected in pairs]

    @property
    def may_peak_beyond_range(self) -> bool:
        """Whether the confidence may be highest above the largest zoom factor."""
        last_index = len(self.half_octaves) - 1
        if not self.is_detected.any():  # tiny objects may appear only from zoom 2 on
            return bool(self.half_octaves[-1] < 2 or self.logits.amax(0).argmax() == last_index)
        has_rising_class = (self.class_weights[:, -1] > 0.5).any()
        return bool(has_rising_class or self._mean_curve.argmax() == last_index)

    @property
    def _mean_curve(self) -> Tensor:
        return self.logits[self.is_detected].mean(0)

    def _compute_weights(self, curves: Tensor) -> Tensor:
        """Return the softmax of (..., Z) `curves`, with a prior for zoom 1 that resists noise."""
        return (curves / _TEMPERATURE + (self.half_octaves == 0)).softmax(-1)


@dataclass(frozen=True)
class ZoomedDetections:
    """The detections in `num_images` images at several zoom factors.

    Attributes:
        tables: by half octave, in ascending order.
    """

    tables: dict[int, BoxTable]
    num_images: int
    num_classes: int

    @cached_property
    def curves(self) -> ConfidenceCurves:
        return self._compute_curves(torch.arange(self.num_images))

    def is_precise(self) -> bool:
        """Return whether more images or larger zooms would hardly change the zoom estimates."""
        curves = self.curves
        num_boxes = count_confident_boxes(self.tables[0], self.num_classes).sum()
        if curves.may_peak_beyond_range or num_boxes < _MIN_CONFIDENT_BOXES:
            return False
        generator = torch.Generator().manual_seed(0)
        shape = (_NUM_RESAMPLES, self.num_images)
        resamples = torch.randint(self.num_images, shape, generator=generator)
        weights = torch.stack([self._compute_curves(x).class_weights for x in resamples])
        log_zooms = weights[:, curves.is_detected] @ curves.half_octaves * math.log(2) / 2
        return bool((log_zooms.std(0) < _MAX_STANDARD_ERROR).all())

    @cached_property
    def _top_logits(self) -> Tensor:
        """(K, Z, N, T) logits of each class's highest-scoring boxes in each image."""
        num_top_boxes = math.ceil(self.num_images / _IMAGES_PER_TOP_BOX)
        shape = (self.num_classes, len(self.tables), self.num_images, num_top_boxes)
        scores = torch.full(shape, _MISSING_BOX_SCORE)
        for zoom_index, table in enumerate(self.tables.values()):
            for image_index, boxes in enumerate(table.split_by_image(self.num_images)):
                for class_id in boxes.label.unique().tolist():
                    row = scores[class_id, zoom_index, image_index]
                    class_scores = torch.cat([boxes.score[boxes.label == class_id], row])
                    row.copy_(class_scores.topk(num_top_boxes).values)
        return scores.logit(1e-6)

    def _compute_curves(self, image_indices: Tensor) -> ConfidenceCurves:
        logits = self._top_logits[:, :, image_indices]
        top_logits = logits.flatten(2).topk(logits.shape[3]).values
        half_octaves = torch.tensor(list(self.tables), dtype=torch.float32)
        return ConfidenceCurves(top_logits.mean(2), half_octaves)


def search_zooms(detector: Detector, images: Batch) -> ZoomedDetections:
    """Run `detector` on as many of `images`, and at as many zooms, as locate its confidence peak.

    Args:
        detector: in evaluation mode.
        images: mapped images in random order. The result covers the first `num_images` of them.
    """
    num_classes = detector.layout.classes
    first_indices = range(min(MIN_SAMPLE_SIZE, len(images)))
    tables = {
        half_octave: _detect_at_zoom(detector, images, first_indices, half_octave)
        for half_octave in _INITIAL_HALF_OCTAVES
    }
    detections = ZoomedDetections(tables, len(first_indices), num_classes)
    if detections.is_precise():
        return detections

    other_indices = range(len(first_indices), len(images))
    tables = {
        half_octave: BoxTable.cat(
            [table, _detect_at_zoom(detector, images, other_indices, half_octave)]
        )
        for half_octave, table in tables.items()
    }
    detections = ZoomedDetections(tables, len(images), num_classes)
    for half_octave in range(_INITIAL_HALF_OCTAVES.stop, _MAX_HALF_OCTAVE + 1):
        if not detections.curves.may_peak_beyond_range:
            break
        table = _detect_at_zoom(detector, images, range(len(images)), half_octave)
        tables = tables | {half_octave: table}
        detections = ZoomedDetections(tables, len(images), num_classes)
    return detections


def _detect_at_zoom(
    detector: Detector, images: Batch, indices: range, half_octave: int
) -> BoxTable:
    """Run each process's shard of `images` at `indices`, and return the detections in all."""
    zoom = 2 ** (half_octave / 2)
    shard = (
        {"image": resize_image(images[index]["image"], zoom), "image_index": index}
        for index in indices[comm.get_rank() :: comm.get_world_size()]
    )
    return run_inference(detector, shard)
