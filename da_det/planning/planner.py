"""Creating the plan of a new run, or loading that of a stopped one."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec
from detectron2.config import CfgNode

from da_det.config import flatten_config, get_config_value, override_config
from da_det.data.domain_data import DomainData
from da_det.engine import step_timing
from da_det.engine.devices import Devices, count_devices
from da_det.engine.jobs import MethodJobs
from da_det.engine.output_directory import HARDWARE_KEYS
from da_det.engine.step_timing import Timings
from da_det.errors import OutOfMemoryError, SetupError
from da_det.models.model_spec import ModelSpec, Settings
from da_det.planning import hyperparameters
from da_det.planning.budget import CostModel
from da_det.planning.initial_model import load_initial_detector
from da_det.planning.plan import (
    RunDatasets,
    RunIdentity,
    TrainingPlan,
    TrainingStage,
    build_stage_config,
    write_plan,
)
from da_det.planning.request import AdaptationRequest
from da_det.planning.resume import check_same_run, compute_run_identity
from da_det.planning.teacher_choice import FOUNDATION_TEACHER, TeacherChoice, choose_teacher
from da_det.selection.label_checks import check_labels_edited, exclude_training_images
from da_det.selection.scores import score_labelled_images

logger = logging.getLogger(f"detectron2.{__name__}")

_MAX_DEFAULT_SECONDS = 7200  # of one adaptation, if the user gives no budget
_MIN_DEFAULT_STEPS = 200
_PROCESS_SECONDS = 10  # for starting Python and for writing the report
_MAX_TIMING_SECONDS = 10
_MEMORY_HEADROOM = 0.15  # of a GPU's free memory, kept for steps with larger images
_SOURCE_RATE_FACTOR = 2.5  # the source stage trains new heads, for which SGD needs a higher rate
# A round of new labels fine-tunes a model that has adapted, so its folds together get this
# fraction of the steps of that adaptation.
_LABEL_ROUND_FRACTION = 1 / 2
_STAGE_KEYS = (
    "SOLVER.MAX_ITER",
    "SOLVER.IMS_PER_BATCH",
    "SOLVER.BASE_LR",
    "DA.METHODS",
    "DA.OPTIMIZER",
)


def load_or_create_plan(
    request: AdaptationRequest, model: ModelSpec, data: DomainData, trials: Sequence[Settings] = ()
) -> tuple[TrainingPlan, Devices]:
    """Return the plan of the run, which is stored in its directory, and the devices that run it.

    Args:
        request: the resolved arguments of the command. Its output directory must be locked.
        model: the configured initial model.
        data: the records of the run.
        trials: the settings of each trial of a sweep.
    """
    if "DA.SELECTION.PERIOD" in model.user_overrides and model.config.DA.SELECTION.PERIOD < 1:
        raise SetupError("The verdict needs a DA.SELECTION.PERIOD of at least 1.")
    identity = compute_run_identity(request, model, data, trials)
    if request.stored_plan:
        check_same_run(request, model, request.stored_plan.identity, identity)
    devices = _choose_devices(request, model, len(trials))
    if request.stored_plan:
        return _fit_plan_to_devices(request.stored_plan, model, devices, request), devices
    plan = _create_plan(request, model, data, devices, identity)
    write_plan(request.output_directory, plan)
    return plan, devices


def _create_plan(
    request: AdaptationRequest,
    model: ModelSpec,
    data: DomainData,
    devices: Devices,
    identity: RunIdentity,
) -> TrainingPlan:
    is_trained, num_new_labels = _inspect_initial_model(request, model, data)
    skips_adaptation = request.has_only_new_labels
    if skips_adaptation and num_new_labels < 2:
        raise SetupError(
            f"The model has already trained on all but {num_new_labels} of the labelled images, so "
            "nothing could be measured. Give --labelled at least 2 new images, or a new --target."
        )
    if skips_adaptation and request.teacher == FOUNDATION_TEACHER:
        logger.warning("--teacher foundation has no effect: this run trains only on the labels.")
    jobs = MethodJobs(model.config, data, request.output_directory)
    jobs.precompute()  # before the schedule, since it takes part of the time limit

    batch_settings, timings = _fit_batch_to_memory(request, model, data, devices)
    model = model.apply_settings(batch_settings)
    max_seconds = 60 * request.budget.minutes if request.budget.minutes else None
    allows_default = not (request.teacher or request.declines_teacher or identity.trials)
    teacher = TeacherChoice()
    if not skips_adaptation:
        teacher = choose_teacher(model, data, allows_default, max_seconds)
    model = model.apply_settings(teacher.settings)
    num_trials = 0 if skips_adaptation else max(len(identity.trials), 1)
    # Trials on a CPU share its cores, so they take as long as if they ran one after another.
    num_parallel_trials = 1 if model.config.MODEL.DEVICE == "cpu" else devices.count
    costs = CostModel(
        timings,
        devices_per_step=devices.per_step,
        num_trials=num_trials,
        num_rounds=math.ceil(num_trials / num_parallel_trials),
        has_source_stage=not is_trained,
        num_labelled=num_new_labels,
        estimate_teacher_seconds=teacher.estimate_seconds,
    )
    steps, sample_sizes = _choose_steps(request, model, data, costs)
    cfg = model.apply_settings(sample_sizes).config
    schedule = hyperparameters.build_schedule(steps, costs.count_scorings(cfg, steps))
    stage = _build_stage("adaptation", model, schedule | sample_sizes | batch_settings)

    max_fold_steps = steps
    if skips_adaptation and request.previous_run and request.previous_run.plan:
        adaptation_steps = request.previous_run.plan.adaptation_stage.steps
        max_fold_steps = min(steps, math.ceil(_LABEL_ROUND_FRACTION * adaptation_steps))
        stage = stage.derive(stage.directory, {"SOLVER.MAX_ITER": adaptation_steps})
    names = request.datasets
    return TrainingPlan(
        model_settings=_get_changed_settings(request.model.config, identity.config),
        source_stage=None if is_trained else _build_source_stage(model, stage),
        adaptation_stage=stage,
        skips_adaptation=skips_adaptation,
        fold_steps=hyperparameters.choose_fold_steps(
            num_new_labels, max_fold_steps, devices.per_step
        ),
        folds_omit_unlabelled=_can_omit_unlabelled_images(model, data),
        declines_teacher=request.declines_teacher,
        teacher_omission_reason=teacher.omission_reason,
        num_devices=devices.count,
        estimated_seconds=costs.estimate_seconds(cfg, max_fold_steps),
        datasets=RunDatasets(list(names.source), dict(names.targets), dict(names.labelled)),
        previous_run=str(request.previous_run.directory) if request.previous_run else "",
        identity=identity,
    )


def _inspect_initial_model(
    request: AdaptationRequest, model: ModelSpec, data: DomainData
) -> tuple[bool, int]:
    """Return whether `model` is a trained detector, and how many labelled images are new to it.

    It raises `SetupError` if the labels do not fit the model, or are a model's unedited boxes.
    """
    detector = load_initial_detector(model, data)
    if not (detector.is_trained or data.source):
        raise SetupError(
            f"MODEL.WEIGHTS is {model.weights!r}, which is not a complete trained detector. Name "
            "one by --weights, or labelled images to train one on by --source."
        )
    if not data.labelled:
        return detector.is_trained, 0
    detections = []
    if detector.is_trained:
        scores = score_labelled_images(
            detector, data.labelled, detector.mapper(model.config, False)
        )
        detections = [scores.detections] if scores else []
    check_labels_edited(
        data.labelled, data.class_names, list(request.datasets.labelled), detections
    )
    new_records = exclude_training_images(data.labelled, detector.training_fingerprints)
    return detector.is_trained, len(new_records)


def _can_omit_unlabelled_images(model: ModelSpec, data: DomainData) -> bool:
    """Return whether every domain of `data` has labels, so that folds on those forget none."""
    if "DA.LABELLED.SHARE" in model.user_overrides or not data.source:
        return False
    return len({record["domain"] for record in data.labelled}) == len(data.targets)


def _choose_steps(
    request: AdaptationRequest, model: ModelSpec, data: DomainData, costs: CostModel
) -> tuple[int, Settings]:
    """Return the steps of each adaptation, and the sample sizes that a time limit allows."""
    budget = request.budget
    cfg = model.config
    if "SOLVER.MAX_ITER" in model.user_overrides:
        return cfg.SOLVER.MAX_ITER, {}
    if budget.steps:
        return budget.steps, {}
    if not budget.minutes:
        num_images = sum(len(target.records) for target in data.targets)
        steps = hyperparameters.choose_default_steps(cfg, num_images, costs.devices_per_step)
        max_steps = costs.fit_steps(cfg, max(costs.num_rounds, 1) * _MAX_DEFAULT_SECONDS)
        return min(steps, max(max_steps, _MIN_DEFAULT_STEPS)), {}

    elapsed_seconds = time.monotonic() - budget.start_time + _PROCESS_SECONDS
    remaining_seconds = 60 * budget.minutes - elapsed_seconds
    sample_sizes = costs.fit_sample_sizes(cfg, remaining_seconds)
    cfg = model.apply_settings(sample_sizes).config
    steps = costs.fit_steps(cfg, remaining_seconds)
    if not steps:
        raise SetupError(
            f"No step fits in --minutes {budget.minutes:g}: one takes {costs.timings.step:.1f} s "
            f"here, and the work before and after training {costs.estimate_seconds(cfg, 0):.0f} s. "
            "Give more time."
        )
    return steps, sample_sizes


def _build_stage(directory: str, model: ModelSpec, settings: Settings) -> TrainingStage:
    """Return a stage with `settings`, except where the user has overridden them in `model`."""
    values = flatten_config(model.apply_settings(settings).config)
    return TrainingStage(directory, {key: values[key] for key in [*_STAGE_KEYS, *settings]})


def _build_source_stage(model: ModelSpec, adaptation_stage: TrainingStage) -> TrainingStage:
    settings = hyperparameters.build_schedule(adaptation_stage.steps)
    rate_factor = 1 if model.config.DA.OPTIMIZER else _SOURCE_RATE_FACTOR
    settings["SOLVER.BASE_LR"] = rate_factor * adaptation_stage.learning_rate
    settings["DA.ACCUMULATE"] = get_config_value(model.config, "DA.ACCUMULATE")
    stage = _build_stage("source", model, settings)
    return stage.derive("source", {"DA.METHODS": [], "DATASETS.TARGET": []})


def _get_changed_settings(original: CfgNode, values: Settings) -> Settings:
    """Return the flattened `values` that differ from `original`, without hardware settings."""
    original_values = flatten_config(original)
    return {
        key: value
        for key, value in values.items()
        if value != original_values.get(key) and not key.startswith(HARDWARE_KEYS)
    }


def _fit_batch_to_memory(
    request: AdaptationRequest, model: ModelSpec, data: DomainData, devices: Devices
) -> tuple[Settings, Timings]:
    """Return the first batch option with which steps fit in memory, and the timings with it."""
    budget = request.budget
    # About 2% of the run: one second for each minute, or for each 100 steps.
    seconds = min(budget.minutes or (budget.steps or 300) / 100, _MAX_TIMING_SECONDS)
    without_burn_in = hyperparameters.get_settings_without_burn_in(model.config.DA.METHODS)

    def measure_option(option: Settings, headroom: float) -> Timings:
        cfg = override_config(model.config, option | without_burn_in)
        job = partial(step_timing.measure_timings, cfg, data, seconds, headroom, time.time())
        return devices.run(cfg, job)

    *larger_options, smallest_option = hyperparameters.list_batch_options(
        model.config, model.user_overrides, devices.per_step
    )
    for option in larger_options:
        with suppress(OutOfMemoryError):
            return option, measure_option(option, _MEMORY_HEADROOM)
    try:
        return smallest_option, measure_option(smallest_option, headroom=0)
    except OutOfMemoryError as error:
        raise OutOfMemoryError(
            "Out of memory, even with the smallest batch that your settings allow. Lower "
            "INPUT.MIN_SIZE_TRAIN and INPUT.MAX_SIZE_TRAIN, or leave SOLVER.IMS_PER_BATCH and "
            f"DA.ACCUMULATE to the plan. ({error.__cause__ or error})"
        ) from error


def _choose_devices(request: AdaptationRequest, model: ModelSpec, num_trials: int) -> Devices:
    """Return the devices to use. They must divide a batch that the user or a plan has fixed."""
    plan = request.stored_plan
    cfg = model.config
    if plan:
        cfg = build_stage_config(plan.adaptation_stage, model, request.output_directory)
    num_parts = 0  # any number of devices can share a batch that is still to be chosen
    if not num_trials and (plan or "SOLVER.IMS_PER_BATCH" in model.user_overrides):
        num_parts = hyperparameters.count_batch_parts(cfg)
        if not plan or "DA.ACCUMULATE" in model.user_overrides:
            num_parts //= math.gcd(num_parts, cfg.DA.ACCUMULATE) or 1
    count = count_devices(cfg.MODEL.DEVICE, request.num_devices, num_parts)
    if num_trials:
        count = min(count, num_trials)
    return Devices(count, not num_trials, model.imports, request.output_directory / "log.txt")


def _fit_plan_to_devices(
    plan: TrainingPlan, model: ModelSpec, devices: Devices, request: AdaptationRequest
) -> TrainingPlan:
    """Return the stored `plan` for another number of `devices`, with its batch unchanged."""
    if plan.num_devices == devices.count:
        return plan
    logger.warning(
        f"This run was planned for {plan.num_devices} device(s) and resumes with {devices.count}. "
        "It keeps its batch, learning rate and steps, but may not end with the same weights."
    )
    if devices.per_step != devices.count or plan.identity.trials:
        return plan
    # Fewer devices accumulate over more steps, so that none needs more memory than was tested.
    cfg = build_stage_config(plan.adaptation_stage, model, request.output_directory)
    minimum = cfg.DA.ACCUMULATE * plan.num_devices / devices.count
    settings = {
        "DA.ACCUMULATE": hyperparameters.choose_accumulation_steps(cfg, minimum, devices.count)
    }
    return msgspec.structs.replace(
        plan,
        adaptation_stage=plan.adaptation_stage.derive("adaptation", settings),
        source_stage=plan.source_stage and plan.source_stage.derive("source", settings),
    )
