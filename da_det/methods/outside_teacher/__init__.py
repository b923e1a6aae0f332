"""The method `outside_teacher`: training on the detections of an external, stronger model."""

import os
from typing import Any

from detectron2.config import CfgNode

from da_det.methods.outside_teacher.method import OutsideTeacher
from da_det.utils.paths import PathLike

__all__ = ["OutsideTeacher", "get_teacher_overrides"]


def get_teacher_overrides(cfg: CfgNode, teacher: PathLike) -> dict[str, Any]:
    """Return the config overrides that `--teacher` stands for.

    Args:
        cfg: the config whose `DA.METHODS` are extended.
        teacher: as `DA.OUTSIDE_TEACHER.MODEL`. An existing path is made absolute.
    """
    name = os.path.expanduser(teacher)
    return {
        "DA.OUTSIDE_TEACHER.MODEL": os.path.abspath(name) if os.path.exists(name) else name,
        "DA.METHODS": list(dict.fromkeys([*cfg.DA.METHODS, "outside_teacher"])),
    }
