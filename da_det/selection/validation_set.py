"""The fixed images on which the models of a run are compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from detectron2.config import CfgNode

from da_det.data.batches.mapper import Mapper
from da_det.data.domain_data import DomainData
from da_det.detectors import build_mapper
from da_det.domain_shift.types import Survey
from da_det.evaluation.inference import sample_indices
from da_det.methods import JobResult
from da_det.structures import BoxTable, Record

_MIN_TARGET_IMAGES = 50  # per target, so that each has enough images for its own verdict


@dataclass(frozen=True)
class TargetSample:
    """A random sample of one target. Each record's "domain" is the target's 1-based index."""

    name: str
    records: list[Record]
    indices: Sequence[int] = ()
    """The index of each of `records` among all records of the target."""
    teacher_detections: BoxTable | None = None
    """The part of `JobResult.teacher_detections` that is in `records`."""


@dataclass(frozen=True)
class ValidationSet:
    """The images of model selection and of the verdict, and how they are read.

    Attributes:
        targets: an unlabelled sample of each target.
        mapper: the test-time mapper.
        source: labelled source images. Empty in source-free adaptation.
        labelled: labelled target images, which only the verdict uses.
        num_rois: `DA.SELECTION.ROIS`.
        allows_flip: whether a horizontal flip preserves an object's class.
        survey: the domain-shift estimate, by which the source images are restyled.
    """

    targets: tuple[TargetSample, ...]
    mapper: Mapper
    source: Sequence[Record] = ()
    labelled: Sequence[Record] = ()
    num_rois: int = 2000
    allows_flip: bool = True
    survey: Survey = field(default_factory=Survey)

    @classmethod
    def from_domain_data(
        cls,
        cfg: CfgNode,
        data: DomainData,
        survey: Survey | None = None,
        mapper: Mapper | None = None,
    ) -> "ValidationSet":
        """Sample the validation set of a run.

        Args:
            cfg: provides `DA.SELECTION`.
            data: the images of the run.
            survey: by default, no shift is assumed.
            mapper: by default, the test-time mapper of `cfg`.
        """
        options = cfg.DA.SELECTION
        num_images = count_target_images(options.IMAGES, len(data.targets))
        targets = []
        for domain, target in enumerate(data.targets, 1):
            indices = sample_indices(len(target.records), num_images)
            records = [target.records[index] | {"domain": domain} for index in indices]
            targets.append(TargetSample(target.name, records, indices))
        allows_flip = options.MIRROR
        if allows_flip is None:
            allows_flip = cfg.INPUT.RANDOM_FLIP == "horizontal"
        return cls(
            targets=tuple(targets),
            mapper=mapper or build_mapper(cfg),
            source=data.source_holdout,
            labelled=data.labelled,
            num_rois=options.ROIS,
            allows_flip=allows_flip,
            survey=survey or Survey(),
        )

    def add_teacher_detections(self, result: JobResult) -> "ValidationSet":
        """Return a copy with the teacher's boxes in each sample that `result` covers completely."""
        targets = list(self.targets)
        for index, table in enumerate(result.teacher_detections):
            indices = targets[index].indices
            labelled_indices = result.target_indices[index] if result.target_indices else indices
            if indices and set(indices) <= set(labelled_indices):
                detections = table.select_images(torch.tensor(indices))
                targets[index] = replace(targets[index], teacher_detections=detections)
        return replace(self, targets=tuple(targets))

    @property
    def records(self) -> list[Record]:
        """The samples of all targets, concatenated."""
        return [record for target in self.targets for record in target.records]


def count_target_images(num_images: int, num_targets: int) -> int:
    """Return the sample size of each of `num_targets` targets that share `num_images`."""
    return max(math.ceil(num_images / max(num_targets, 1)), min(num_images, _MIN_TARGET_IMAGES))
