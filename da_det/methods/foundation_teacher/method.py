"""The method `foundation_teacher`."""

from typing import Any

from detectron2.config import CfgNode, configurable

from da_det.methods.base import METHODS
from da_det.methods.foundation_teacher.job import FoundationTeacherJob
from da_det.methods.teacher_fusion.method import FusedTeacher
from da_det.structures import DetectorOutputSpec


@METHODS.register("foundation_teacher")
class FoundationTeacher(FusedTeacher):
    """After Lavoie et al. 2025, "Large Self-Supervised Models Bridge the Gap" (DINO Teacher).

    Before the run, a small head on a frozen, pretrained backbone trains on the labelled images and
    labels the target. That backbone has seen far more kinds of image than the student's, so the
    teacher's errors differ from the student's. The student itself does not change.
    """

    job = FoundationTeacherJob
    log_name = "foundation"

    @configurable
    def __init__(self, **options: Any) -> None:
        """`options` are those of `FusedTeacher`."""
        super().__init__(**options)

    @classmethod
    def from_config(cls, cfg: CfgNode, layout: DetectorOutputSpec) -> dict[str, Any]:
        return {"weight": cfg.DA.FOUNDATION_TEACHER.WEIGHT}
