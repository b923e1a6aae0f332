"""`sweep`: a search over settings and the stopping step, ranked without target labels."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from da_det.commands.pipeline.folds import cross_validate
from da_det.commands.pipeline.judging import judge_candidates, rescore_candidates
from da_det.commands.pipeline.results import load_existing_summary, write_results
from da_det.commands.pipeline.run_context import RunContext, open_run
from da_det.commands.pipeline.shift_estimation import prepare_adaptation
from da_det.commands.pipeline.stage import AdaptationResult, train_on_source
from da_det.commands.pipeline.trials import build_trial_stage, run_trials
from da_det.data.domain_data import build_domain_data, read_datasets
from da_det.engine.candidates import read_candidates
from da_det.errors import SetupError, TrainingDivergedError
from da_det.models.model_spec import ModelSpec
from da_det.planning.initial_model import configure_initial_model
from da_det.planning.plan import build_stage_config
from da_det.planning.plan_summary import format_repeat_arguments
from da_det.planning.request import resolve_request
from da_det.planning.search import SearchSpace, list_trials
from da_det.reporting.study import Trial, summarise_study, write_trial_files
from da_det.selection.validation_set import ValidationSet
from da_det.utils.logs import buffer_log
from da_det.utils.paths import PathLike


@buffer_log()
def sweep(
    model: PathLike | None = None,
    *,
    search: SearchSpace | None = None,
    trials: int = 12,
    seeds: Sequence[int] = (),
    **adapt_arguments: Any,
) -> dict[str, Any]:
    """Run `adapt` with each combination of settings, and deliver the best model of all.

    Args:
        model: as for `adapt`.
        search: config keys and their values. "lambda" stands for each method's LAMBDA, or else its
            WEIGHT. By default, lambda and the learning rate at 1, 1/3 and 3 times their values.
        trials: the most combinations to try. If there are more, a fixed random sample is tried.
        seeds: repeats each combination with each seed. Combinations are ranked by their mean
            score, and the best one's first seed is delivered.
        adapt_arguments: those of `adapt`, except `writers`. `steps` applies to each trial, and
            `minutes` to all. Each of the `devices` runs a trial of its own.

    Returns:
        The content of summary.json.
    """
    request = resolve_request(model, **adapt_arguments)
    if request.has_only_new_labels:
        raise SetupError("sweep needs a --target. To train on new labels alone, use adapt.")
    datasets = read_datasets(request.datasets)
    initial_model = configure_initial_model(request, datasets, search or ())
    data = build_domain_data(datasets, initial_model.config)
    trial_settings = list_trials(initial_model.config, search, trials, seeds, request.teacher)
    with open_run(request, initial_model, datasets, data, trial_settings) as run:
        flags = _format_sweep_flags(search, trials, seeds)
        command = f"da-det sweep {flags} {format_repeat_arguments(run.plan, request)}"
        return load_existing_summary(run) or _run_pipeline(run, initial_model, bool(seeds), command)


def _run_pipeline(
    run: RunContext, initial_model: ModelSpec, has_seeds: bool, command: str
) -> dict[str, Any]:
    if run.plan.source_stage:
        initial_model = train_on_source(run, run.plan.source_stage, initial_model)
    run, survey = prepare_adaptation(run, initial_model)
    cfg = run.build_adaptation_config(initial_model)
    validation_set = ValidationSet.from_domain_data(cfg, run.data, survey)

    trials = run_trials(run, initial_model, survey, has_seeds)
    write_trial_files(run.directory, trials, has_seeds)
    result = _read_trial_result(run, initial_model, trials[0])
    # The settings of a trial may have changed what the initial model detects.
    result = rescore_candidates(result, validation_set)
    if run.plan.fold_steps:
        result = cross_validate(run, result, validation_set)

    result, verdict = judge_candidates(run, result)
    extra_keys = {
        "trials": [trial.to_dict() for trial in trials],
        "study": summarise_study(trials, has_seeds),
    }
    return write_results(run, result, verdict, validation_set, command, extra_keys)


def _read_trial_result(run: RunContext, initial_model: ModelSpec, trial: Trial) -> AdaptationResult:
    stage = build_trial_stage(run, initial_model, trial.number)
    cfg = build_stage_config(stage, initial_model, run.directory)
    baseline, adapted = read_candidates(cfg.OUTPUT_DIR, replace(initial_model, config=cfg))
    if baseline is None:
        raise TrainingDivergedError(f"Every trial failed at its first step. {trial.cause}")
    return AdaptationResult(replace(baseline, model=initial_model), adapted, stage)


def _format_sweep_flags(search: SearchSpace | None, trials: int, seeds: Sequence[int]) -> str:
    tokens = ["--seeds", *map(str, seeds)] if seeds else []
    for key, values in (search or {}).items():
        tokens += ["--search", f"{key}={json.dumps(list(values))[1:-1]}"]
    return shlex.join([*tokens, "--trials", str(trials)])
