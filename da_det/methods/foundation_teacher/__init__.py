"""The method `foundation_teacher`: labels from a detector on a frozen, pretrained backbone."""

from collections.abc import Callable

from detectron2.config import CfgNode

from da_det.data.domain_data import DomainData
from da_det.domain_shift.types import Survey
from da_det.errors import SetupError
from da_det.methods.foundation_teacher.backbone import get_download_size
from da_det.methods.foundation_teacher.job import (
    CACHE_DIRECTORY_NAME,
    SUPPORTED_IMAGE_FORMATS,
    has_sized_annotations,
)
from da_det.methods.foundation_teacher.labeling import TargetLabeller
from da_det.methods.foundation_teacher.method import FoundationTeacher

__all__ = [
    "CACHE_DIRECTORY_NAME",
    "FoundationTeacher",
    "check_foundation_teacher",
    "measure_foundation_teacher_cost",
]


def check_foundation_teacher(cfg: CfgNode, data: DomainData) -> str:
    """Return a sentence that says what the teacher will download, or "" if that is nothing.

    Args:
        cfg: the student's config.
        data: the run's records.

    Raises:
        SetupError: if the teacher cannot be used with `data`, or cannot be downloaded.
    """
    if not data.training_source:
        raise SetupError("The foundation teacher needs a labelled source.")
    if not has_sized_annotations(data):
        raise SetupError("The foundation teacher needs each source image's size and boxes.")
    if cfg.INPUT.FORMAT not in SUPPORTED_IMAGE_FORMATS:
        raise SetupError(f"The foundation teacher cannot read {cfg.INPUT.FORMAT} images.")
    name = cfg.DA.FOUNDATION_TEACHER.BACKBONE
    num_bytes = get_download_size(name)
    if not num_bytes:
        return ""
    return (
        f"Downloading the foundation teacher's backbone, {name} ({num_bytes / 1e6:.0f} MB), from "
        "huggingface.co. --teacher none avoids that."
    )


def measure_foundation_teacher_cost(
    cfg: CfgNode, data: DomainData, survey: Survey
) -> Callable[[int], float]:
    """Return the teacher's seconds as a function of a stage's `SOLVER.MAX_ITER`.

    Args:
        cfg: the config of the stage, with its batch size and device.
        data: the stage's records.
        survey: the domain-shift estimate.
    """
    return TargetLabeller(cfg, data, survey).measure_cost()
