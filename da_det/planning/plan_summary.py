"""A plan as text: the lines that the user is shown, and the command that repeats it."""

import logging
import shlex
from collections import Counter

import numpy as np
from detectron2.config import CfgNode

from da_det.data.datasets import get_intensity_range
from da_det.data.domain_data import DatasetCollection, DomainData, TargetDomain
from da_det.data.images import find_unreadable_images
from da_det.data.reading.records import Dataset
from da_det.data.reading.unused import format_unused_counts
from da_det.data.unused_counts import count_unused
from da_det.engine.devices import Devices
from da_det.models.adaptive_model import get_usable_methods
from da_det.models.model_spec import ModelSpec
from da_det.planning.hyperparameters import NUM_FOLDS
from da_det.planning.plan import TrainingPlan, build_stage_config
from da_det.planning.request import AdaptationRequest
from da_det.planning.teacher_choice import FOUNDATION_METHOD, FOUNDATION_TEACHER, NO_TEACHER
from da_det.structures import Record
from da_det.utils.flags import format_flags
from da_det.utils.terminal import describe_preprocessing, print_status

logger = logging.getLogger(f"detectron2.{__name__}")

# The planner fits these to the speed and the memory of the machine.
_MACHINE_FITTED_KEYS = ("DA.", "SOLVER.IMS_PER_BATCH", "SOLVER.BASE_LR")


def describe_plan(
    plan: TrainingPlan,
    request: AdaptationRequest,
    model: ModelSpec,
    datasets: DatasetCollection,
    data: DomainData,
    devices: Devices,
) -> dict[str, str]:
    """Return one line of text for each topic of `plan`, and warn of unreadable target images."""
    cfg = build_stage_config(plan.adaptation_stage, model, request.output_directory)
    lines = {"Model": model.weights or "random weights"}
    if plan.previous_run:
        lines["Continues"] = plan.previous_run
    lines["Classes"] = ", ".join(model.class_names) or "unnamed (give them by --classes)"
    lines["Input"] = _describe_input(cfg)
    lines["Source"] = _describe_source(datasets, data)
    lines["Target"] = "; ".join(
        _describe_target(target, datasets.targets[target.name]) for target in data.targets
    )
    lines |= describe_preprocessing(get_intensity_range(cfg), cfg.DA.TILE)
    if plan.fold_steps or (data.labelled and not plan.previous_run):
        lines["Verdict"] = f"by AP50 on {', '.join(datasets.names.labelled)}"
        if len({record["domain"] for record in data.labelled}) < len(data.targets):
            lines["Verdict"] += ", and by a label-free score on a target without labels"
    if plan.source_stage:
        lines["Train"] = f"{plan.source_stage.steps:,} steps on the source, to make a detector"
    if not plan.skips_adaptation:
        lines["Adapt"] = (
            f"{cfg.SOLVER.MAX_ITER:,} steps of {cfg.SOLVER.IMS_PER_BATCH} images at "
            f"{'AdamW ' if cfg.DA.OPTIMIZER else ''}rate {cfg.SOLVER.BASE_LR:g} with seed "
            f"{cfg.SEED}, by {', '.join(get_usable_methods(cfg)) or 'none'}"
        )
    if plan.teacher_omission_reason:
        lines["Teacher"] = f"none, so the run goes on without. {plan.teacher_omission_reason}"
    if plan.fold_steps:
        lines["Labels"] = _describe_folds(plan, data)
    if plan.identity.trials:
        lines["Trials"] = f"{len(plan.identity.trials)}"
    lines["Devices"] = _describe_devices(cfg, devices)
    lines["Time"] = f"about {max(plan.estimated_seconds / 60, 1):.0f} min"
    return lines


def print_plan_lines(lines: dict[str, str]) -> None:
    """Print `lines` by topic, as a table of two columns."""
    if lines:
        width = max(9, *map(len, lines))
        print_status("".join(f"{topic:<{width}} {text}\n" for topic, text in lines.items()))


def format_repeat_arguments(plan: TrainingPlan, request: AdaptationRequest) -> str:
    """Return the command-line arguments, except `--output`, that repeat the run on any machine."""
    arguments = dict(request.arguments)
    overrides = arguments.pop("overrides", ())
    arguments["steps"] = plan.adaptation_stage.steps
    if plan.skips_adaptation:
        arguments["steps"] = NUM_FOLDS * plan.fold_steps
    if plan.teacher_omission_reason:
        arguments["teacher"] = NO_TEACHER
    elif FOUNDATION_METHOD in plan.adaptation_stage.methods:
        arguments["teacher"] = FOUNDATION_TEACHER
    if plan.num_devices > 1:
        arguments["devices"] = plan.num_devices
    tokens = format_flags(arguments)

    fitted_settings = {
        key: value
        for key, value in plan.adaptation_stage.settings.items()
        if key.startswith(_MACHINE_FITTED_KEYS) and key != "DA.METHODS"
    }
    user_overrides = dict(zip(overrides[::2], overrides[1::2], strict=True))
    for pair in (fitted_settings | user_overrides).items():
        tokens += pair
    return shlex.join(map(str, tokens))


def _describe_input(cfg: CfgNode) -> str:
    text = f"shorter side {cfg.INPUT.MIN_SIZE_TEST}, longer at most {cfg.INPUT.MAX_SIZE_TEST}"
    if cfg.DA.DETECTOR:
        return text
    anchor_sizes = np.hstack(cfg.MODEL.ANCHOR_GENERATOR.SIZES)
    return f"{text}; anchors from {anchor_sizes.min():g} to {anchor_sizes.max():g} pixels"


def _describe_source(datasets: DatasetCollection, data: DomainData) -> str:
    if not data.source:
        return "none"
    num_boxes = sum(not box.get("iscrowd") for x in data.source for box in x["annotations"])
    text = f"{', '.join(datasets.source)}: {_describe_size(data.source)}, {num_boxes:,} boxes"
    num_held_out = len(data.source) - len(data.training_source)
    if num_held_out:
        text += f"; {num_held_out} images are kept out of adaptation, to judge it"
    return text + _describe_unused(list(datasets.source.values()))


def _describe_target(target: TargetDomain, dataset: Dataset) -> str:
    issues = find_unreadable_images(target.records)
    for issue in issues:
        logger.warning("Skipping %s: %s", issue.file, issue.cause)
    unreadable_paths = {issue.file for issue in issues}
    readable = [x for x in target.records if x.get("file_name") not in unreadable_paths]
    text = f"{target.name} ({target.path}): {_describe_size(readable)}"
    if dataset.clips:
        text += f", with frames of {len(dataset.clips):,} video or multi-page TIFF file(s)"
    if issues:
        text += f", and {len(issues):,} that cannot be read"
    return text + _describe_unused([dataset])


def _describe_size(records: list[Record]) -> str:
    if not any("crop" in record for record in records):
        return f"{len(records):,} images"
    num_images = len({record["file_name"] for record in records})
    return f"{num_images:,} images in {len(records):,} tiles"


def _describe_unused(datasets: list[Dataset]) -> str:
    counts: Counter[str] = Counter()
    for dataset in datasets:
        counts.update(count_unused(dataset))
    return f"; not used: {format_unused_counts(counts)}" if counts else ""


def _describe_folds(plan: TrainingPlan, data: DomainData) -> str:
    text = f"{len(data.labelled):,} target images"
    if len(data.targets) > 1:
        counts = Counter(data.targets[record["domain"] - 1].name for record in data.labelled)
        text += f" ({', '.join(f'{count} of {name}' for name, count in counts.items())})"
    return (
        f"{text} train in {NUM_FOLDS} folds of {plan.fold_steps:,} steps, and each scores only a "
        "model that has not trained on it"
    )


def _describe_devices(cfg: CfgNode, devices: Devices) -> str:
    text = f"{devices.count} x {cfg.MODEL.DEVICE}"
    if devices.per_step > 1:
        text += f", each with {cfg.SOLVER.IMS_PER_BATCH // devices.count} images a step"
    elif devices.count > 1:
        text += ", each with a trial"
    if cfg.DA.ACCUMULATE > 1:
        text += f"; gradients are accumulated over {cfg.DA.ACCUMULATE} parts of each batch"
    return text
