"""Running the trials of a sweep, and pruning poor ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
from detectron2.engine import HookBase

from da_det.commands.pipeline.results import remove_stage_checkpoints
from da_det.commands.pipeline.run_context import RunContext
from da_det.commands.pipeline.scoring import compute_test_metrics
from da_det.commands.pipeline.stage import train_in_process
from da_det.config import override_config
from da_det.data.domain_data import DomainData
from da_det.domain_shift.types import Survey
from da_det.engine.candidates import read_candidates, read_history
from da_det.engine.snd_hook import SNDHook
from da_det.errors import OutOfMemoryError, TrainingDivergedError
from da_det.migrations import SUMMARY_VERSION
from da_det.models.builder import load_detector
from da_det.models.model_spec import ModelSpec
from da_det.planning.hyperparameters import choose_accumulation_steps
from da_det.planning.plan import TrainingStage, build_stage_config
from da_det.planning.search import resolve_trial_settings
from da_det.reporting.study import Trial, rank_trials
from da_det.selection.scores import get_selection_score
from da_det.utils.files import read_versioned_json, write_json
from da_det.utils.terminal import print_status

History = list[dict[str, Any]]
"""The "step" and the "selection_score" of each scoring of a trial. Step 0 is the initial model."""

_TRIAL_FILE = "trial.json"


class TrialPruned(Exception):
    """A trial scores too poorly to go on."""


_STATUSES = {
    TrainingDivergedError: "diverged",
    OutOfMemoryError: "ran out of memory",
    TrialPruned: "stopped early",
}


def run_trials(run: RunContext, model: ModelSpec, survey: Survey, has_seeds: bool) -> list[Trial]:
    """Run every trial of the plan that has not ended yet, and return all, the best first.

    Trials run in rounds of one for each device. Only earlier rounds can prune a trial, so the
    result does not depend on timing.

    Args:
        run: the open run.
        model: the initial model.
        survey: for the methods.
        has_seeds: whether trials repeat settings with several seeds. None is then pruned, so that
            every setting has all its repeats.
    """
    numbers = range(1, len(run.plan.identity.trials) + 1)
    trials: list[Trial] = []
    for start in range(0, len(numbers), run.devices.count):
        round_numbers = numbers[start : start + run.devices.count]
        earlier_histories = None if has_seeds else [trial.history for trial in trials]
        trials += _run_round(run, model, survey, round_numbers, earlier_histories)
        if not has_seeds:
            for trial in rank_trials(trials, has_seeds)[1:]:
                remove_stage_checkpoints(_get_trial_directory(run, trial.number))
    return rank_trials(trials, has_seeds)


def build_trial_stage(run: RunContext, model: ModelSpec, number: int) -> TrainingStage:
    """Return the stage of the trial `number`, which counts from 1, for the initial `model`."""
    cfg = run.build_adaptation_config(model)
    settings = resolve_trial_settings(
        cfg, run.plan.identity.trials[number - 1], run.request.teacher
    )
    cfg = override_config(cfg, settings)
    settings["DA.ACCUMULATE"] = choose_accumulation_steps(cfg, cfg.DA.ACCUMULATE)  # for its batch
    return run.plan.adaptation_stage.derive(f"trials/{number}", settings)


def get_pruning_reason(
    history: History, earlier_histories: Sequence[History], max_steps: int
) -> str:
    """Return why a trial with `history` should stop early, or "" if it should go on.

    This is the median rule of Golovin et al. 2017, "Google Vizier", among `earlier_histories`. In
    the first half of its `max_steps`, a trial that is better than the initial model is not
    pruned, since it may just learn slowly.
    """
    step = history[-1]["step"]
    initial_score, *scores = [get_selection_score(x["selection_score"]) for x in history]
    if scores[-1] == -math.inf < initial_score:
        return "It has collapsed."
    earlier_scores = [
        max(get_selection_score(x["selection_score"]) for x in earlier if 0 < x["step"] <= step)
        for earlier in earlier_histories
        if any(entry["step"] == step for entry in earlier)
    ]
    is_below_median = len(earlier_scores) >= 2 and max(scores) < median(earlier_scores)
    if is_below_median and (2 * step >= max_steps or max(scores) < initial_score):
        return f"After {step} steps it scores below most earlier trials."
    return ""


class MedianPruningHook(HookBase):
    """Raises `TrialPruned` before the step that follows a poor score.

    A run that resumes from the checkpoint of that scoring then stops at the same point.
    """

    def __init__(self, earlier_histories: Sequence[History]) -> None:
        self.earlier_histories = earlier_histories

    def before_step(self) -> None:
        history = next(x for x in self.trainer._hooks if isinstance(x, SNDHook)).history
        if self.trainer.iter and history and history[-1]["step"] == self.trainer.iter:
            reason = get_pruning_reason(history, self.earlier_histories, self.trainer.max_iter)
            if reason:
                raise TrialPruned(reason)


def _run_round(
    run: RunContext,
    model: ModelSpec,
    survey: Survey,
    numbers: Sequence[int],
    earlier_histories: list[History] | None,
) -> list[Trial]:
    is_parallel = run.devices.count > 1
    paths = [_get_trial_directory(run, number) / _TRIAL_FILE for number in numbers]
    jobs = []
    for number, path in zip(numbers, paths, strict=True):
        if path.exists():
            continue
        cfg = build_stage_config(build_trial_stage(run, model, number), model, run.directory)
        title = f"Trial {number} of {len(run.plan.identity.trials)}"
        hooks = [] if earlier_histories is None else [MedianPruningHook(earlier_histories)]
        train = partial(
            train_in_process,
            *(cfg, run.data, run.directory, title, survey, hooks),
            show_bar=not is_parallel,
        )
        trial = Trial(number=number, settings=run.plan.identity.trials[number - 1], seed=cfg.SEED)
        jobs.append((cfg, partial(_run_trial, train, trial, replace(model, config=cfg), run.data)))
    if is_parallel and jobs:
        run.devices.run_independently(jobs)
    elif jobs:
        jobs[0][1]()
    return [msgspec.convert(read_versioned_json(path, SUMMARY_VERSION), Trial) for path in paths]


def _run_trial(train: Callable[[], None], trial: Trial, model: ModelSpec, data: DomainData) -> None:
    """Call `train`, and write `trial` with its status and its scores to its directory."""
    try:
        train()
    except (TrainingDivergedError, OutOfMemoryError, TrialPruned) as error:
        trial = msgspec.structs.replace(trial, status=_STATUSES[type(error)], cause=str(error))
        print_status(f"Trial {trial.number} {trial.status}. {error}")
    directory = Path(model.config.OUTPUT_DIR)
    trial = trial.add_history(read_history(directory))
    if data.test_sets and trial.status == "finished":
        trial = msgspec.structs.replace(trial, test=_evaluate_trial(model, data))
    write_json(directory / _TRIAL_FILE, {"format_version": SUMMARY_VERSION} | trial.to_dict())


def _evaluate_trial(model: ModelSpec, data: DomainData) -> dict[str, dict[str, float]]:
    """Return the AP50 and AP on each test set of the checkpoint that the trial would deliver."""
    directory = Path(model.config.OUTPUT_DIR)
    _, best = read_candidates(directory, model)
    model = best.model if best else model.replace_weights(directory / "model_final.pth")
    metrics = compute_test_metrics(load_detector(model.config), data)
    return {
        name: {key: values[key] for key in ("AP50", "AP") if key in values}
        for name, values in metrics.items()
    }


def _get_trial_directory(run: RunContext, number: int) -> Path:
    return run.directory / "trials" / str(number)
