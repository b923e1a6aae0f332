"""The survey of a run, and the jobs that its methods run before training."""

from dataclasses import replace
from functools import cache

import msgspec
from detectron2.config import CfgNode

from da_det.commands.pipeline.run_context import RunContext
from da_det.commands.pipeline.scoring import load_calibrated_detector
from da_det.config import override_config
from da_det.data.domain_data import DomainData
from da_det.detectors import Detector
from da_det.domain_shift.description import describe_survey
from da_det.domain_shift.estimation import estimate_domain_shift
from da_det.domain_shift.types import Survey
from da_det.engine.jobs import MethodJobs, merge_summaries
from da_det.engine.loaders import build_domain_train_loader
from da_det.engine.step import translate_out_of_memory
from da_det.models.model_spec import ModelSpec
from da_det.planning.plan import write_plan
from da_det.planning.plan_summary import print_plan_lines


def survey_targets(detector: Detector, cfg: CfgNode, data: DomainData) -> Survey:
    """Estimate how each target in `data` differs from its source.

    Args:
        detector: the initial model, in evaluation mode.
        cfg: gives the training mapper and `DA.SURVEY.IMAGES`.
        data: the records of the run.
    """
    if cfg.DA.SURVEY.IMAGES < 1:
        return Survey()
    cfg = override_config(cfg, {"MODEL.MASK_ON": False, "MODEL.KEYPOINT_ON": False})
    loader = build_domain_train_loader(cfg, data=data)
    with translate_out_of_memory("Lower INPUT.MIN_SIZE_TRAIN, or set DA.SURVEY.IMAGES 0."):
        return estimate_domain_shift(detector, loader, cfg.DA.SURVEY.IMAGES, detector.is_trained)


def prepare_adaptation(run: RunContext, model: ModelSpec) -> tuple[RunContext, Survey]:
    """Survey the targets with `model`, run the methods' jobs, and show what both found.

    Both are stored in the run directory, so a resumed run repeats neither.

    Returns:
        `run` with the findings among its plan lines, and the survey.
    """
    cfg = run.build_adaptation_config(model)
    get_detector = cache(lambda: load_calibrated_detector(cfg, run.data.source_holdout))
    survey = run.plan.survey
    if survey is None:
        survey = _estimate_or_inherit_survey(run, cfg, get_detector())
        stored_plan = run.request.stored_plan or run.plan
        write_plan(run.directory, msgspec.structs.replace(stored_plan, survey=survey))
    target_names = [target.name for target in run.data.targets]
    findings = describe_survey(survey, model.class_names, target_names)
    if not run.plan.skips_adaptation:
        jobs = MethodJobs(cfg, replace(run.data, labelled=[]), run.directory)
        findings |= merge_summaries(jobs.run(get_detector, lambda: survey))
    print_plan_lines(findings)
    return replace(run, plan_lines=run.plan_lines | findings), survey


def _estimate_or_inherit_survey(run: RunContext, cfg: CfgNode, detector: Detector) -> Survey:
    """Return a survey in which each target of a continued run keeps its earlier estimate.

    A model that has adapted to a target no longer shows how it differs from the source, but
    training must go on imitating that difference, or the model would forget the target.
    """
    previous_plan = run.request.previous_run.plan if run.request.previous_run else None
    if previous_plan is None or previous_plan.survey is None:
        return survey_targets(detector, cfg, run.data)
    previous_shifts = {
        # The counts were those of the earlier model.
        path: msgspec.structs.replace(
            previous_plan.survey.get_shift(domain), detections_per_image=[]
        )
        for domain, path in enumerate(previous_plan.datasets.targets.values(), 1)
    }
    new_targets = [target for target in run.data.targets if target.path not in previous_shifts]
    survey = previous_plan.survey
    if new_targets:
        survey = survey_targets(detector, cfg, replace(run.data, targets=new_targets))
    new_shifts = {x.path: survey.get_shift(domain) for domain, x in enumerate(new_targets, 1)}
    shifts = [(previous_shifts | new_shifts)[target.path] for target in run.data.targets]
    return msgspec.structs.replace(survey, shifts=shifts)
