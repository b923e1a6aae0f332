"""What `--teacher` adds to the methods, and whether a run gets the foundation teacher unasked."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from detectron2.config import CfgNode

from da_det.config import get_default_methods
from da_det.data.domain_data import DomainData
from da_det.domain_shift.types import Survey
from da_det.errors import SetupError
from da_det.methods.foundation_teacher import (
    check_foundation_teacher,
    measure_foundation_teacher_cost,
)
from da_det.methods.outside_teacher import get_teacher_overrides
from da_det.models.model_spec import ModelSpec, Settings
from da_det.utils.paths import PathLike
from da_det.utils.terminal import print_status

NO_TEACHER = "none"
FOUNDATION_TEACHER = "foundation"
FOUNDATION_METHOD = "foundation_teacher"

_MAX_TIME_FRACTION = 0.4  # of a time limit, for the least work of a teacher that was not requested


@dataclass(frozen=True)
class TeacherChoice:
    """The part of the foundation teacher in a run. By default, it has none."""

    settings: Settings = field(default_factory=dict)
    estimate_seconds: Callable[[int], float] = lambda steps: 0.0
    """The teacher's time as a function of a stage's steps."""
    omission_reason: str = ""
    """Why a run that would have the teacher by default goes on without it."""


def get_teacher_settings(cfg: CfgNode, teacher: PathLike | None) -> Settings:
    """Return the config values that `--teacher` stands for, given the methods of `cfg`."""
    if not teacher:
        return {}
    if teacher == FOUNDATION_TEACHER:
        return {"DA.METHODS": list(dict.fromkeys([*cfg.DA.METHODS, FOUNDATION_METHOD]))}
    if teacher != NO_TEACHER:
        return get_teacher_overrides(cfg, teacher)
    if FOUNDATION_METHOD in cfg.DA.METHODS:
        return {"DA.METHODS": [name for name in cfg.DA.METHODS if name != FOUNDATION_METHOD]}
    return {}


def remove_default_teacher(model: ModelSpec) -> ModelSpec:
    """Undo an earlier run's `choose_teacher` in the config of `model`, so that it is made anew."""
    if list(model.config.DA.METHODS) == [*get_default_methods(), FOUNDATION_METHOD]:
        return model.apply_settings({"DA.METHODS": get_default_methods()})
    return model


def choose_teacher(
    model: ModelSpec, data: DomainData, allows_default: bool, max_seconds: float | None = None
) -> TeacherChoice:
    """Add the foundation teacher to the default methods if it is usable, and measure its cost.

    This may download its backbone.

    Args:
        model: the configured initial model.
        data: the records of the run.
        allows_default: whether the teacher may be added, if the methods of `model` are the default.
        max_seconds: the time limit of the run, if it has one.

    Raises:
        SetupError: if the user named the teacher or its backbone, and it is not usable.
    """
    cfg = model.config
    if FOUNDATION_METHOD in cfg.DA.METHODS:
        try:
            return TeacherChoice(estimate_seconds=_measure_cost(cfg, data))
        except SetupError as error:
            raise SetupError(f"{error} Pass --teacher {NO_TEACHER} to go on without it.") from error

    has_default_methods = list(cfg.DA.METHODS) == get_default_methods()
    if not (allows_default and has_default_methods) or "DA.METHODS" in model.user_overrides:
        return TeacherChoice()
    try:
        estimate_seconds = _measure_cost(cfg, data)
    except SetupError as error:
        if "DA.FOUNDATION_TEACHER.BACKBONE" in model.user_overrides:
            raise
        return TeacherChoice(omission_reason=str(error))
    if max_seconds is not None and estimate_seconds(1) > _MAX_TIME_FRACTION * max_seconds:
        minutes = estimate_seconds(1) / _MAX_TIME_FRACTION / 60
        reason = f"The foundation teacher needs --minutes of at least {math.ceil(minutes)} here."
        return TeacherChoice(omission_reason=reason)
    return TeacherChoice(get_teacher_settings(cfg, FOUNDATION_TEACHER), estimate_seconds)


def _measure_cost(cfg: CfgNode, data: DomainData) -> Callable[[int], float]:
    download_note = check_foundation_teacher(cfg, data)
    if download_note:
        print_status(download_note)
    return measure_foundation_teacher_cost(cfg, data, Survey())
