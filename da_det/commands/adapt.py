"""`adapt`: from a detector and unlabelled images to a detector for those images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from detectron2.utils.events import EventWriter

from da_det.commands.pipeline.folds import cross_validate
from da_det.commands.pipeline.judging import is_scored_on, judge_candidates, rescore_candidates
from da_det.commands.pipeline.results import load_existing_summary, write_results
from da_det.commands.pipeline.run_context import RunContext, open_run
from da_det.commands.pipeline.scoring import score_candidate
from da_det.commands.pipeline.shift_estimation import prepare_adaptation
from da_det.commands.pipeline.stage import (
    AdaptationResult,
    add_learned_labels,
    run_adaptation_stage,
    train_on_source,
)
from da_det.data.domain_data import build_domain_data, read_datasets
from da_det.errors import TrainingDivergedError
from da_det.models.model_spec import ModelSpec
from da_det.planning.initial_model import configure_initial_model
from da_det.planning.plan_summary import format_repeat_arguments
from da_det.planning.request import DatasetArgument, resolve_request
from da_det.selection.validation_set import ValidationSet
from da_det.utils.logs import buffer_log
from da_det.utils.paths import PathLike


@buffer_log()
def adapt(
    model: PathLike | None = None,
    *,
    output: PathLike,
    target: DatasetArgument = (),
    source: DatasetArgument = (),
    labelled: DatasetArgument = (),
    teacher: PathLike | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    devices: int | None = None,
    writers: Sequence[EventWriter] = (),
    **model_options: Any,
) -> dict[str, Any]:
    """Adapt a detector, judge the result, and write both into `output`.

    The same call resumes a run that was stopped.

    Args:
        model: the initial model, as for `resolve_model`. The directory of a finished `adapt` or
            `sweep` is continued: its source, targets and labels are taken over. Without `model`
            and `config`, a ResNet-FPN is first trained on `source`.
        output: the run directory.
        target: unlabelled images, one dataset for each domain, as PATH or NAME=PATH.
        source: labelled images. Without them, it adapts from the target alone.
        labelled: a few labelled target images, which train the model and decide the verdict.
        teacher: a stronger model, a COCO file of its predictions, "foundation" for a detector on
            a pretrained backbone, or "none". The default methods get "foundation" if it is usable.
        steps: the length of the adaptation. By default, the amount of data decides.
        minutes: a time limit for the whole command, in place of `steps`.
        devices: how many GPUs share each step (by default all), or how many processes on a CPU.
        writers: Detectron2 event writers that get the metrics of the adaptation stage.
        model_options: `config`, `weights`, `classes`, `imports`, `overrides` and `tile`, as for
            `resolve_model`.

    Returns:
        The content of summary.json.

    Raises:
        TrainingDivergedError: after writing the results from what was scored until then.
    """
    request = resolve_request(
        model,
        output=output,
        target=target,
        source=source,
        labelled=labelled,
        teacher=teacher,
        steps=steps,
        minutes=minutes,
        devices=devices,
        **model_options,
    )
    datasets = read_datasets(request.datasets)
    initial_model = configure_initial_model(request, datasets)
    data = build_domain_data(datasets, initial_model.config)
    with open_run(request, initial_model, datasets, data) as run:
        summary = load_existing_summary(run) or _run_pipeline(run, initial_model, writers)
        if "divergence" in summary:
            raise TrainingDivergedError(
                f"{summary['divergence']} {summary['model']} is the best model scored until then."
            )
    return summary


def _run_pipeline(
    run: RunContext, initial_model: ModelSpec, writers: Sequence[EventWriter]
) -> dict[str, Any]:
    plan = run.plan
    if plan.source_stage:
        initial_model = train_on_source(run, plan.source_stage, initial_model)
    if plan.previous_run:
        run = replace(run, data=add_learned_labels(run.data, initial_model))
    run, survey = prepare_adaptation(run, initial_model)
    cfg = run.build_adaptation_config(initial_model)
    validation_set = ValidationSet.from_domain_data(cfg, run.data, survey)

    if plan.skips_adaptation:
        baseline = score_candidate(initial_model, validation_set)
        result = AdaptationResult(baseline, None, plan.adaptation_stage)
    else:
        result = run_adaptation_stage(run, initial_model, survey, writers)
    if not is_scored_on(result.baseline, validation_set):  # an earlier release began the run
        result = rescore_candidates(result, validation_set)
    if plan.fold_steps and not result.divergence:
        result = cross_validate(run, result, validation_set)

    result, verdict = judge_candidates(run, result)
    command = f"da-det adapt {format_repeat_arguments(plan, run.request)}"
    return write_results(run, result, verdict, validation_set, command)
