"""Adaptation methods: one file or package each, registered by name."""

# Importing a method registers it.
from da_det.methods import (  # noqa: F401
    copy_paste,
    da_faster,
    foundation_teacher,
    keep_classes,
    maf,
    mean_teacher,
    outside_teacher,
    rescale,
    restyle,
    translator,
)
from da_det.methods.base import METHODS, Method
from da_det.methods.job import Job, JobCache, JobContext, JobResult

__all__ = ["METHODS", "Job", "JobCache", "JobContext", "JobResult", "Method"]
