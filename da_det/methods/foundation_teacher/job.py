"""The foundation teacher's job: validating its settings and caching its detections."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace

import torch
from detectron2.config import CfgNode

from da_det.config import flatten_config
from da_det.data.domain_data import DomainData
from da_det.data.images.hashing import hash_image_files
from da_det.detectors import Detector, build_mapper
from da_det.domain_shift.estimation import detect_at_source_scale
from da_det.domain_shift.types import Survey
from da_det.errors import SetupError
from da_det.evaluation.inference import build_ground_truth_table, iter_rank_inputs
from da_det.methods.foundation_teacher.labeling import TargetLabeller, split_calibration_sample
from da_det.methods.job import Job, JobCache, JobResult
from da_det.methods.teacher_fusion.job import (
    MIN_FUSED_SCORE,
    TeacherDetections,
    build_teacher_result,
)
from da_det.structures import BoxTable

CACHE_DIRECTORY_NAME = "foundation_teacher"
"""The directory, in a run's cache directory, with one file for each teacher that it trained."""
SUPPORTED_IMAGE_FORMATS = ("RGB", "BGR", "L")

_MIN_VALUES = {"STEPS": 0, "TARGET_IMAGES": 0, "MAX_PATCHES": 9, "CACHE_MB": 1, "WEIGHT": 0}
# The keys on which the detections depend, as prefixes.
_INPUT_KEYS = (
    "DA.BATCH_RATIO",
    "DA.CLASSES",
    "DA.COPY_PASTE.",
    "DA.FOUNDATION_TEACHER.BACKBONE",
    "DA.FOUNDATION_TEACHER.CACHE_MB",
    "DA.FOUNDATION_TEACHER.MAX_PATCHES",
    "DA.FOUNDATION_TEACHER.STEPS",
    "DA.FOUNDATION_TEACHER.TARGET_IMAGES",
    "DA.WINDOW",
    "INPUT.MAX_SIZE_TEST",
    "INPUT.MIN_SIZE_TEST",
    "INPUT.RANDOM_FLIP",
    "SOLVER.IMS_PER_BATCH",
    "SOLVER.MAX_ITER",
)


def has_sized_annotations(data: DomainData) -> bool:
    """Return whether the source records of `data` have labels that no mapper must complete."""
    required_keys = {"width", "height", "annotations"}
    return all(record.keys() >= required_keys for record in data.training_source)


class FoundationTeacherJob(Job):
    """Trains the teacher and labels the targets, unless a teacher with the same inputs has."""

    @classmethod
    def check_config(cls, cfg: CfgNode, is_enabled: bool) -> None:
        if not is_enabled:
            return
        for key, min_value in _MIN_VALUES.items():
            value = cfg.DA.FOUNDATION_TEACHER[key]
            if value < min_value:
                raise SetupError(
                    f"DA.FOUNDATION_TEACHER.{key} must be at least {min_value}; got {value}."
                )
        if cfg.INPUT.FORMAT not in SUPPORTED_IMAGE_FORMATS:
            raise SetupError(
                f"foundation_teacher needs an INPUT.FORMAT in {SUPPORTED_IMAGE_FORMATS}; got "
                f"{cfg.INPUT.FORMAT}. Remove it from DA.METHODS (--teacher none)."
            )

    def run(
        self, get_initial_model: Callable[[], Detector], get_survey: Callable[[], Survey]
    ) -> JobResult:
        cfg = self.context.cfg
        data = self.context.data
        if not has_sized_annotations(data):
            raise SetupError(
                'foundation_teacher needs "width", "height" and "annotations" in each record of '
                "DATASETS.TRAIN. Add them, or remove it from DA.METHODS (--teacher none)."
            )
        key = self._hash_inputs()
        directory = self.context.cache_directory / CACHE_DIRECTORY_NAME
        directory.mkdir(parents=True, exist_ok=True)
        cache = JobCache(directory / f"{key[:16]}.pth", key)
        if not TeacherDetections.is_stored(cache):
            TargetLabeller(cfg, data, get_survey()).label_targets().store(cache)
        if "initial" not in cache:
            tables = self._detect_with_initial_model(cache, get_initial_model(), get_survey())
            cache.update(initial=[vars(table) for table in tables])
        _, calibration_sample = split_calibration_sample(data)
        return build_teacher_result(
            cfg.DA.FOUNDATION_TEACHER.BACKBONE,
            self.context,
            cache,
            calibration_sample,
            get_initial_model,
            initial_detections=[BoxTable(**columns) for columns in cache["initial"]],
        )

    def _detect_with_initial_model(
        self, cache: JobCache, detector: Detector, survey: Survey
    ) -> list[BoxTable]:
        """Run `detector` on the teacher's images in each target, at the scale that it learned."""
        mapper = build_mapper(self.context.cfg)
        tables = []
        for domain, indices in enumerate(TeacherDetections.load(cache).target_indices, 1):
            records = self.context.data.targets[domain - 1].records
            images = iter_rank_inputs([records[index] for index in indices], mapper)
            table = detect_at_source_scale(detector, images, survey.get_shift(domain))
            table = table.filter_by_score(MIN_FUSED_SCORE)
            tables.append(replace(table, image=torch.tensor(indices)[table.image]))
        return tables

    def _hash_inputs(self) -> str:
        """Return a digest of the settings, images and annotations behind the teacher."""
        data = self.context.data
        settings = flatten_config(self.context.cfg)
        settings = {key: value for key, value in settings.items() if key.startswith(_INPUT_KEYS)}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for records in (data.training_source, data.labelled_training):
            for column in vars(build_ground_truth_table(records)).values():
                digest.update(column.numpy().tobytes())
        target_records = [target.records for target in data.targets]
        for records in (data.training_source, data.labelled_training, *target_records):
            digest.update(f"{len(records)} {hash_image_files(records)}".encode())
        return digest.hexdigest()
