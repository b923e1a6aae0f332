"""Labelling the targets once with an external teacher."""

from collections.abc import Callable
from functools import cached_property

from detectron2.config import CfgNode

from da_det.config import flatten_config
from da_det.data.holdout import split_holdout
from da_det.data.images.hashing import get_file_name, hash_file, hash_image_files
from da_det.detectors import Detector
from da_det.domain_shift.types import Survey
from da_det.errors import SetupError
from da_det.methods.job import Job, JobCache, JobResult
from da_det.methods.outside_teacher.labeling import (
    compute_teacher_detections,
    read_teacher_detections,
)
from da_det.methods.teacher_fusion.job import TeacherDetections, build_teacher_result
from da_det.migrations import compute_legacy_checksum
from da_det.structures import Record

_CACHE_FILE_NAME = "teacher_boxes.pth"
_NUM_SOURCE_IMAGES = 100  # on which the teacher is calibrated and evaluated


class OutsideTeacherJob(Job):
    """Runs the teacher or reads its file, unless the cache has its detections."""

    local_path_keys = ("DA.OUTSIDE_TEACHER.MODEL",)

    @classmethod
    def check_config(cls, cfg: CfgNode, is_enabled: bool) -> None:
        name = cfg.DA.OUTSIDE_TEACHER.MODEL
        if is_enabled and not name:
            raise SetupError(
                "DA.METHODS has outside_teacher, but DA.OUTSIDE_TEACHER.MODEL (--teacher) is "
                "empty. Name a teacher, or remove the method."
            )
        if name and cfg.DA.METHODS and not is_enabled:
            raise SetupError(
                f"DA.OUTSIDE_TEACHER.MODEL is {name}, but DA.METHODS is {list(cfg.DA.METHODS)}. "
                "Add outside_teacher to DA.METHODS."
            )

    def get_input_digests(self) -> dict[str, str]:
        return {"teacher": self._teacher_digest}

    def precompute(self) -> None:
        """Cache the teacher's detections in every target image and in the source sample."""
        if TeacherDetections.is_stored(self._cache):
            return
        if self._teacher_cfg is None:
            detections = read_teacher_detections(self._name, self.context, self._source_sample)
        else:
            detections = compute_teacher_detections(
                self._teacher_cfg, self.context, self._source_sample
            )
        detections.store(self._cache)

    def run(
        self, get_initial_model: Callable[[], Detector], get_survey: Callable[[], Survey]
    ) -> JobResult:
        self.precompute()
        return build_teacher_result(
            self._name, self.context, self._cache, self._source_sample, get_initial_model
        )

    @property
    def _name(self) -> str:
        return self.context.cfg.DA.OUTSIDE_TEACHER.MODEL

    @cached_property
    def _teacher_cfg(self) -> CfgNode | None:
        """The teacher's config, or None for a file of predictions."""
        if self._name.lower().endswith(".json"):
            return None
        try:
            return self.context.load_model_config(self._name)
        except SetupError as error:
            raise SetupError(
                f"Cannot open the teacher {self._name}. Name a run directory, a config that names "
                f"its weights, hf/OWNER/NAME or a COCO .json file. ({error})"
            ) from error

    @cached_property
    def _teacher_digest(self) -> str:
        if self._teacher_cfg is None:
            return hash_file(self._name)
        return hash_file(self._teacher_cfg.MODEL.WEIGHTS)

    @cached_property
    def _source_sample(self) -> list[Record]:
        """Not `data.source_holdout`, which differs between the stages that share the cache."""
        return split_holdout(self.context.data.source, _NUM_SOURCE_IMAGES, max_fraction=0)[1]

    @cached_property
    def _cache(self) -> JobCache:
        cfg = self.context.cfg
        if not cfg.DA.CLASSES:
            raise SetupError(
                "A teacher's classes are matched by name, but the student has no class names. "
                "Set DA.CLASSES (--classes)."
            )
        records = [record for target in self.context.data.targets for record in target.records]
        settings = [
            self._name,
            self._teacher_digest,
            list(cfg.DA.CLASSES),
            flatten_config(cfg.DA)["CLASS_MAP"],
            len(records),
        ]
        records += self._source_sample

        def get_legacy_key() -> str:
            return repr([*settings, compute_legacy_checksum(map(get_file_name, records))])

        key = repr([*settings, hash_image_files(records)])
        return JobCache(self.context.cache_directory / _CACHE_FILE_NAME, key, get_legacy_key)
