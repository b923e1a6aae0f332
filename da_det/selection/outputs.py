"""The input of a validator: a detector's outputs on one target and on the source.

Shapes: N images, R RoIs, K classes, C channels.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from detectron2.utils import comm
from torch import Tensor

from da_det.data.batches.mapper import probe_byte_range
from da_det.data.batches.scale_jitter import resize_image
from da_det.detectors import Detector
from da_det.domain_shift.estimation import detect_at_source_scale
from da_det.domain_shift.types import is_scale_shifted
from da_det.errors import SetupError
from da_det.evaluation.inference import (
    build_ground_truth_table,
    extract_detections,
    gather_tables,
    iter_forward_passes,
    iter_rank_inputs,
    run_inference,
)
from da_det.layers.styles import transfer_style
from da_det.selection.validation_set import ValidationSet
from da_det.structures import BoxTable, ForwardPass, Record

_MAX_FOREGROUND_FRACTION = 0.995  # of all RoIs, above which a detector has collapsed
_ENLARGEMENT = 1.33


@dataclass(frozen=True)
class RoIProbabilities:
    """A bounded summary of the RoI classifier's outputs. `TargetOutputs` has the fields."""

    probabilities: Tensor
    peaks: Tensor
    votes: Tensor

    @classmethod
    def from_probabilities(cls, probabilities: Tensor) -> "RoIProbabilities":
        """Summarise (R, K + 1) softmax `probabilities`, whose last column is the background."""
        votes = probabilities.argmax(1).bincount(minlength=probabilities.shape[1])
        return cls(probabilities, probabilities[:, :-1], votes)

    @classmethod
    def merge(cls, parts: Iterable["RoIProbabilities"], num_rois: int) -> "RoIProbabilities":
        """Merge `parts`, keeping the `num_rois` rows with the lowest background probability."""
        merged = cls(torch.empty(0), torch.empty(0), torch.tensor(0))
        for part in parts:
            if not part.votes.dim():  # the merge of no parts, from a process without images
                continue
            probabilities = torch.cat([merged.probabilities, part.probabilities])
            peaks = torch.cat([merged.peaks, part.peaks])
            num_peaks = min(math.ceil(num_rois / peaks.shape[1]), len(peaks))
            merged = cls(
                probabilities[probabilities[:, -1].argsort(stable=True)[:num_rois]],
                peaks.topk(num_peaks, dim=0).values,  # NaN ranks first, so it is not hidden
                merged.votes + part.votes,
            )
        return merged


class SourceOutputs:
    """A detector's outputs on the unmodified source images. They are computed on first access."""

    def __init__(self, detector: Detector, validation_set: ValidationSet) -> None:
        self._detector = detector
        self._validation_set = validation_set

    @property
    def detections(self) -> BoxTable:
        """The boxes in the source images."""
        return self._outputs[0]

    @property
    def features(self) -> Tensor:
        """(N, C) mean features of each source image."""
        return self._outputs[1]

    @cached_property
    def _outputs(self) -> tuple[BoxTable, Tensor]:
        if not self._validation_set.source:
            raise SetupError("This DA.SELECTION.VALIDATOR needs labelled source images.")
        images = iter_rank_inputs(self._validation_set.source, self._validation_set.mapper)
        tables = []
        features = []
        for forward_pass in iter_forward_passes(self._detector, images):
            tables.append(extract_detections(self._detector, forward_pass))
            features.append(_pool_features(forward_pass))
        return gather_tables(tables), _gather_features(features)


class TargetOutputs:
    """A detector's outputs on one target. Each cached property runs it on first access.

    Attributes:
        found: the detections in the target images.
        probabilities: (R, K + 1) softmax of the R RoIs with the lowest background probability.
            The last column is the background.
        peaks: (R / K, K) highest probabilities of each class among all RoIs.
        votes: (K + 1,) number of RoIs for which each class has the highest probability.
        features: (N, C) mean features of each target image.
        source: the outputs on the unmodified source images.
    """

    def __init__(
        self,
        detector: Detector,
        validation_set: ValidationSet,
        target_index: int = 0,
        *,
        source: SourceOutputs | None = None,
        baseline_counts: Tensor | None = None,
        baseline_detections: BoxTable | None = None,
    ) -> None:
        """Run the detector on the unmodified target images.

        Args:
            detector: in evaluation mode.
            validation_set: the images.
            target_index: an index into `validation_set.targets`.
            source: the same detector's source outputs, to share them between targets.
            baseline_counts: the initial model's `expected_counts`, unless this is that model.
            baseline_detections: likewise, its `scale_normalized_detections`.
        """
        self.detector = detector
        self.validation_set = validation_set
        self.target = validation_set.targets[target_index]
        self.shift = validation_set.survey.get_shift(target_index + 1)
        self.source = source or SourceOutputs(detector, validation_set)
        self._baseline_counts = baseline_counts
        self._baseline_detections = baseline_detections

        tables = []
        features = []
        rois = RoIProbabilities.merge([], validation_set.num_rois)
        for forward_pass in iter_forward_passes(detector, self._iter_images(self.target.records)):
            tables.append(extract_detections(detector, forward_pass))
            features.append(_pool_features(forward_pass))
            probabilities = _compute_probabilities(forward_pass, tables[-1])
            batch_rois = RoIProbabilities.from_probabilities(probabilities)
            rois = RoIProbabilities.merge([rois, batch_rois], validation_set.num_rois)
        rois = RoIProbabilities.merge(comm.all_gather(rois), validation_set.num_rois)
        self.probabilities = rois.probabilities
        self.peaks = rois.peaks
        self.votes = rois.votes
        self.found = gather_tables(tables)
        self.features = _gather_features(features)

    @property
    def is_collapsed(self) -> bool:
        """Whether the detector classifies no RoI as an object, or nearly every RoI."""
        return not 0 < self.votes[:-1].sum() <= _MAX_FOREGROUND_FRACTION * self.votes.sum()

    @cached_property
    def source_truth(self) -> BoxTable:
        """The ground truth of the source images."""
        return build_ground_truth_table(self.validation_set.source)

    @cached_property
    def expected_counts(self) -> Tensor:
        """(K,) expected number of objects in the target images.

        It assumes the source's density, unless the initial model's scores sum to more.
        """
        if self._baseline_counts is not None:
            return self._baseline_counts
        num_classes = len(self.votes) - 1
        score_sums = self.found.label.bincount(self.found.score, num_classes)
        objects = self.source_truth[~self.source_truth.crowd]
        size_ratio = len(self.target.records) / max(len(self.validation_set.source), 1)
        source_counts = size_ratio * objects.label.bincount(minlength=num_classes)
        return score_sums.maximum(source_counts).ceil().long()

    @cached_property
    def enlarged_detections(self) -> BoxTable:
        """The detections in enlarged and flipped target images, mapped back to the originals."""
        images = map(self._enlarge_image, self._iter_images(self.target.records))
        detections = run_inference(self.detector, images)
        if self.validation_set.allows_flip:
            detections.boxes[:, [0, 2]] = 1 - detections.boxes[:, [2, 0]]
        return detections

    @cached_property
    def scale_normalized_detections(self) -> BoxTable:
        """The detections in target images resized so that objects have the source's size."""
        if not is_scale_shifted(self.shift.scale):
            return self.found
        images = self._iter_images(self.target.records)
        return detect_at_source_scale(self.detector, images, self.shift)

    @property
    def reference_detections(self) -> BoxTable:
        """The detections against which `found` is checked: usually `enlarged_detections`.

        A model repeats its errors in every view of objects whose size it was not trained on. So
        under a scale shift, these are the initial model's `scale_normalized_detections`.
        """
        if not is_scale_shifted(self.shift.scale):
            return self.enlarged_detections
        if self._baseline_detections is None:
            return self.scale_normalized_detections
        return self._baseline_detections

    @cached_property
    def restyled_detections(self) -> BoxTable:
        """The detections in source images that were given the target's scale and appearance."""
        scales = filter(None, [self.shift.scale, *self.shift.class_scales])
        if not (self.shift.appearance_shift or any(map(is_scale_shifted, scales))):
            return self.source.detections
        source_images = self._iter_images(self.validation_set.source)
        style_images = cycle(self._iter_images(self.target.records))
        return run_inference(self.detector, map(self._restyle_image, source_images, style_images))

    @cached_property
    def _has_byte_range(self) -> bool:
        return probe_byte_range(self.validation_set.mapper, self.target.records)

    def _iter_images(self, records: Sequence[Record]) -> Iterator[Record]:
        return iter_rank_inputs(records, self.validation_set.mapper)

    def _enlarge_image(self, image: Record) -> Record:
        pixels = image["image"].float()[None]
        if self.validation_set.allows_flip:
            pixels = pixels.flip(3)
        pixels = F.interpolate(pixels, scale_factor=_ENLARGEMENT, mode="bilinear", antialias=True)
        return image | {"image": pixels[0]}

    def _restyle_image(self, image: Record, style_image: Record) -> Record:
        pixels = image["image"]
        annotations = self.validation_set.source[image["image_index"]]["annotations"]
        scales = [self.shift.get_class_scale(box["category_id"]) for box in annotations]
        scale = geometric_mean(scales or [self.shift.scale])
        if is_scale_shifted(scale):
            pixels = resize_image(pixels, scale)
        if self.shift.appearance_shift:
            transfer = transfer_style if self._has_byte_range else _transfer_normalized_style
            restyled = transfer(pixels, style_image["image"])
            pixels = pixels.float().lerp(restyled, self.shift.appearance_shift)
        return image | {"image": pixels}


def _transfer_normalized_style(pixels: Tensor, style_pixels: Tensor) -> Tensor:
    """Apply `transfer_style` to pixels that a mapper has normalised."""
    low, high = torch.cat([pixels.flatten(), style_pixels.flatten()]).aminmax()
    step = (high - low) / 255
    return low + step * transfer_style((pixels - low) / step, (style_pixels - low) / step)


def _compute_probabilities(forward_pass: ForwardPass, detections: BoxTable) -> Tensor:
    """Return (R, K + 1). Without RoIs: a row per detection, and a background row per image."""
    if forward_pass.layout.roi_channels:
        return forward_pass.rois.logits.softmax(1).cpu()
    rows = torch.zeros(len(detections) + len(forward_pass.batch), forward_pass.layout.classes)
    rows[torch.arange(len(detections)), detections.label] = detections.score
    return torch.column_stack([rows, 1 - rows.sum(1)])


def _pool_features(forward_pass: ForwardPass) -> Tensor:
    """Return (N, 1 + C): each image's index, and the spatial mean of each pyramid level."""
    image_indices = torch.tensor([image["image_index"] for image in forward_pass.batch])
    feature_maps = [forward_pass.features[level] for level in forward_pass.layout.levels]
    means = [feature_map.float().mean((2, 3)).cpu() for feature_map in feature_maps]
    return torch.column_stack([image_indices, *means])


def _gather_features(batches: list[Tensor]) -> Tensor:
    """Return the (N, C) `_pool_features` of all processes, sorted by image."""
    all_batches = [batch for shard in comm.all_gather(batches) for batch in shard]
    rows = torch.cat(all_batches or [torch.empty(0, 1)])
    return rows[rows[:, 0].argsort(stable=True), 1:]
