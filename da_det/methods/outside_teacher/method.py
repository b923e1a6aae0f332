"""Training on the detections of an external, stronger model."""

from typing import Any

from detectron2.config import CfgNode, configurable

from da_det.methods.base import METHODS
from da_det.methods.outside_teacher.job import OutsideTeacherJob
from da_det.methods.teacher_fusion.method import FusedTeacher
from da_det.structures import DetectorOutputSpec


@METHODS.register("outside_teacher")
class OutsideTeacher(FusedTeacher):
    """Takes its precomputed boxes from a model or a file that the user names."""

    needs_source = False
    job = OutsideTeacherJob
    log_name = "outside"

    @configurable
    def __init__(self, **options: Any) -> None:
        """`options` are those of `FusedTeacher`."""
        super().__init__(**options)

    @classmethod
    def from_config(cls, cfg: CfgNode, layout: DetectorOutputSpec) -> dict[str, Any]:
        return {"weight": cfg.DA.OUTSIDE_TEACHER.WEIGHT}
