"""The measurements of one model from which a verdict is computed.

Shapes: N images, K classes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from da_det.data.batches.mapper import Mapper
from da_det.detectors import Detector
from da_det.evaluation.inference import build_ground_truth_table
from da_det.evaluation.matching import Matches
from da_det.evaluation.tiled_inference import run_tiled_inference
from da_det.selection.near_duplicates import group_by_appearance
from da_det.selection.outputs import SourceOutputs, TargetOutputs
from da_det.selection.validation_set import ValidationSet
from da_det.structures import BoxTable, Record


@dataclass(frozen=True, eq=False)
class TargetScores:
    """A model's outputs on one target's sample. `TargetOutputs` describes the tables.

    Only the baseline has `scale_normalized_detections`, `appearance_groups` and, in a run with a
    teacher, `teacher_detections`. `restyled_detections` is None without a source.
    """

    name: str
    num_images: int
    detections: BoxTable
    reference_detections: BoxTable
    expected_counts: Tensor  # (K,)
    restyled_detections: BoxTable | None = None
    is_collapsed: bool = False
    scale_normalized_detections: BoxTable | None = None
    appearance_groups: Tensor | None = None  # (N,), from `group_by_appearance`
    teacher_detections: BoxTable | None = None


@dataclass(frozen=True, eq=False)
class LabelledScores:
    """A model's detections in labelled images.

    Attributes:
        detections: what the deployed model reports.
        ground_truth: the labels.
        domains: (N,) 1-based index of each image's target, or 0 if it is unknown.
        appearance_groups: (N,), from `group_by_appearance`.
        is_cross_validated: whether the detections are those of fold models, each on its held-out
            images, and not those of the model itself.
    """

    detections: BoxTable
    ground_truth: BoxTable
    domains: Tensor
    appearance_groups: Tensor
    is_cross_validated: bool = False

    @classmethod
    def from_records(
        cls, records: Sequence[Record], mapper: Mapper, detections: BoxTable
    ) -> "LabelledScores":
        """Combine the `detections` in `records` with their labels. `mapper` reads the images."""
        return cls(
            detections,
            build_ground_truth_table(records),
            torch.tensor([max(record.get("domain", 0), 0) for record in records]),
            group_by_appearance(records, mapper),
        )

    @classmethod
    def from_folds(
        cls,
        records: Sequence[Record],
        mapper: Mapper,
        folds: Iterable[tuple[Sequence[int], BoxTable]],
    ) -> "LabelledScores":
        """Combine the detections of cross-validation.

        Args:
            records, mapper: as in `from_records`.
            folds: for each fold, the indices into `records` of its held-out images, and its
                model's detections in those images.
        """
        detections = BoxTable.cat(
            replace(table, image=torch.tensor(indices, dtype=torch.long)[table.image])
            for indices, table in folds
        )
        return replace(cls.from_records(records, mapper, detections), is_cross_validated=True)

    @property
    def num_images(self) -> int:
        return len(self.domains)

    def match(self) -> Matches:
        """Match the detections to the ground truth."""
        return Matches.from_tables(self.detections, self.ground_truth)

    def select_images(self, indices: Tensor) -> "LabelledScores":
        """Return the scores of the images with the distinct `indices`, renumbered in that order."""
        return replace(
            self,
            detections=self.detections.select_images(indices),
            ground_truth=self.ground_truth.select_images(indices),
            domains=self.domains[indices],
            appearance_groups=self.appearance_groups[indices],
        )


@dataclass(frozen=True, eq=False)
class ModelScores:
    """Everything that was measured of one model.

    Attributes:
        targets: its outputs on each target's sample.
        source_ground_truth: the labels of the restyled source images, or None without a source.
        source_appearance_groups: (N,) `group_by_appearance` of those images. Baseline only.
        labelled: its detections in the labelled target images, if there are any.
        source_holdout: its detections in the unmodified source hold-out. If both models have
            these, the source is a retained domain of the verdict.
        selection_score: the validator's score, if the model was scored during training.
    """

    targets: tuple[TargetScores, ...]
    source_ground_truth: BoxTable | None = None
    source_appearance_groups: Tensor | None = None
    labelled: LabelledScores | None = None
    source_holdout: LabelledScores | None = None
    selection_score: float | None = None

    @property
    def num_images(self) -> int:
        """The number of images in the samples of all targets."""
        return sum(target.num_images for target in self.targets)

    @property
    def num_classes(self) -> int:
        return len(self.targets[0].expected_counts)

    @property
    def detections(self) -> BoxTable:
        """The detections in `ValidationSet.records`."""
        tables = []
        offset = 0
        for target in self.targets:
            tables.append(replace(target.detections, image=target.detections.image + offset))
            offset += target.num_images
        return BoxTable.cat(tables)

    @property
    def is_collapsed(self) -> bool:
        """Whether the model has collapsed on every target."""
        return all(target.is_collapsed for target in self.targets)

    def compute_restyled_ap50(self) -> dict[int, float]:
        """Return each class's AP50 on the restyled source, averaged over the targets, or {}."""
        results = [
            Matches.from_tables(target.restyled_detections, self.source_ground_truth).compute_ap50()
            for target in self.targets
            if target.restyled_detections is not None and self.source_ground_truth is not None
        ]
        if not results:
            return {}
        return {class_id: fmean(ap50[class_id] for ap50 in results) for class_id in results[0]}

    def is_comparable(self, other: "ModelScores") -> bool:
        """Return whether `other` has the same sample sizes and source labels."""
        sample_sizes = [target.num_images for target in other.targets]
        return self._has_sample(sample_sizes, other.source_ground_truth)

    def matches_sample(self, validation_set: ValidationSet) -> bool:
        """Return whether the scores have the sample sizes and source labels of `validation_set`."""
        sample_sizes = [len(target.records) for target in validation_set.targets]
        return self._has_sample(sample_sizes, build_ground_truth_table(validation_set.source))

    def _has_sample(self, sample_sizes: list[int], source_ground_truth: BoxTable | None) -> bool:
        if sample_sizes != [target.num_images for target in self.targets]:
            return False
        first = self.source_ground_truth or BoxTable.cat([])
        second = source_ground_truth or BoxTable.cat([])
        return torch.equal(first.label, second.label) and torch.equal(first.boxes, second.boxes)


def score_model(
    detector: Detector, validation_set: ValidationSet, baseline: ModelScores | None = None
) -> ModelScores:
    """Measure a model for the verdict.

    Args:
        detector: in evaluation mode.
        validation_set: the images. Its `labelled` must not contain training images.
        baseline: the scores of the initial model, or None if `detector` is that model.
    """
    outputs = compute_target_outputs(detector, validation_set, baseline)
    return collect_scores(outputs, is_baseline=baseline is None)


def compute_target_outputs(
    detector: Detector, validation_set: ValidationSet, baseline: ModelScores | None = None
) -> list[TargetOutputs]:
    """Return the validators' input for each target. The arguments are those of `score_model`."""
    source = SourceOutputs(detector, validation_set)
    outputs = []
    for index in range(len(validation_set.targets)):
        reference = baseline.targets[index] if baseline else None
        target_outputs = TargetOutputs(
            detector,
            validation_set,
            index,
            source=source,
            baseline_counts=reference.expected_counts if reference else None,
            baseline_detections=reference.scale_normalized_detections if reference else None,
        )
        outputs.append(target_outputs)
    return outputs


def collect_scores(outputs: Sequence[TargetOutputs], is_baseline: bool) -> ModelScores:
    """Complete the `outputs` of `compute_target_outputs`, and reuse the passes that they cache.

    If `is_baseline`, the scores also have what later models are compared against.
    """
    validation_set = outputs[0].validation_set
    mapper = validation_set.mapper
    scores = ModelScores(
        targets=tuple(_collect_target_scores(target, is_baseline) for target in outputs),
        source_ground_truth=outputs[0].source_truth or None,
        labelled=score_labelled_images(outputs[0].detector, validation_set.labelled, mapper),
    )
    if is_baseline:
        source_groups = group_by_appearance(validation_set.source, mapper)
        scores = replace(scores, source_appearance_groups=source_groups)
    return scores


def score_labelled_images(
    detector: Detector, records: Sequence[Record], mapper: Mapper
) -> LabelledScores | None:
    """Run the deployed model on labelled images, as `evaluate` does. Return None without any.

    Args:
        detector: in evaluation mode.
        records: labelled records, which may have a "tile" size and a "domain".
        mapper: the test-time mapper.
    """
    if not records:
        return None
    detections = run_tiled_inference(detector, records, mapper, low_confidence=False)
    return LabelledScores.from_records(records, mapper, detections)


def get_selection_score(score: float | None) -> float:
    """Return a validator's `score` as a sort key: -inf for 0, NaN and None, which never win."""
    if not score or math.isnan(score):
        return -math.inf
    return score


def _collect_target_scores(outputs: TargetOutputs, is_baseline: bool) -> TargetScores:
    scores = TargetScores(
        name=outputs.target.name,
        num_images=len(outputs.target.records),
        detections=outputs.found,
        reference_detections=outputs.reference_detections,
        expected_counts=outputs.expected_counts,
        restyled_detections=outputs.restyled_detections if outputs.source_truth else None,
        is_collapsed=outputs.is_collapsed,
    )
    if not is_baseline:
        return scores
    groups = group_by_appearance(outputs.target.records, outputs.validation_set.mapper)
    return replace(
        scores,
        scale_normalized_detections=outputs.scale_normalized_detections,
        appearance_groups=groups,
        teacher_detections=outputs.target.teacher_detections,
    )
