"""The trials of a sweep: their ranking, and each setting's mean and spread over seeds."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import msgspec

from da_det.reporting.plots import plot_score_curves
from da_det.selection.scores import get_selection_score
from da_det.utils.files import write_file

_METRICS = ("AP50", "AP")


class Trial(msgspec.Struct, frozen=True, kw_only=True, rename={"number": "trial"}):
    """One training run of a sweep, as its trial.json stores it."""

    number: int
    settings: dict[str, Any]
    seed: int | None = None
    status: str = "finished"
    cause: str = ""
    """Why the trial did not finish."""
    history: list[dict[str, Any]] = []
    step: int | None = None
    """The step with the best `selection_score`."""
    selection_score: float | None = None
    snd: float | None = None
    test: dict[str, dict[str, float]] = {}
    """The AP50 and AP of that step on each of `DATASETS.TEST`. They select nothing."""

    def add_history(self, history: list[dict[str, Any]]) -> "Trial":
        """Return a copy with `history`, and with the scores of its best step."""
        entries = [entry for entry in history if entry["step"]]
        best = max(entries, key=lambda x: get_selection_score(x["selection_score"]), default={})
        return msgspec.structs.replace(self, history=history, **best)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored keys, without those that have no value."""
        return {key: x for key, x in msgspec.to_builtins(self).items() if x not in (None, "")}


def rank_trials(trials: Sequence[Trial], has_seeds: bool) -> list[Trial]:
    """Return `trials` with the best settings first.

    With `has_seeds`, the trials of one setting are ranked together by their mean score and keep
    their order, so that no seed is chosen for its score.
    """
    groups = _group_repeats(trials, has_seeds)
    groups.sort(key=lambda x: (_compute_mean_score(x), len(x[0].history)), reverse=True)
    return [trial for group in groups for trial in group]


def summarise_study(trials: Sequence[Trial], has_seeds: bool) -> list[dict[str, Any]]:
    """Return, for each setting of the ranked `trials`, its seeds and its means and spreads."""
    return [_summarise_repeats(group, has_seeds) for group in _group_repeats(trials, has_seeds)]


def write_trial_files(directory: Path, trials: Sequence[Trial], has_seeds: bool) -> None:
    """Write trials.csv and trials.png for the ranked `trials` into `directory`."""
    rows = []
    for group in _group_repeats(trials, has_seeds):
        summary = _summarise_repeats(group, has_seeds)
        rows += [_build_row(trial, summary) for trial in group]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow(map(_escape_formula, columns))
    for row in rows:
        writer.writerow(_escape_formula(row.get(column)) for column in columns)
    write_file(directory / "trials.csv", stream.getvalue())
    if trials[0].history:
        write_file(directory / "trials.png", plot_score_curves([x.to_dict() for x in trials]))


def _get_shared_settings(trial: Trial, has_seeds: bool) -> dict[str, Any]:
    return {key: x for key, x in trial.settings.items() if not (has_seeds and key == "SEED")}


def _group_repeats(trials: Sequence[Trial], has_seeds: bool) -> list[list[Trial]]:
    groups: dict[object, list[Trial]] = {}
    for trial in trials:
        key = json.dumps(_get_shared_settings(trial, has_seeds)) if has_seeds else trial.number
        groups.setdefault(key, []).append(trial)
    return list(groups.values())


def _compute_mean_score(repeats: Sequence[Trial]) -> float:
    """Return the mean selection score, which is -inf if any repeat collapsed or failed."""
    return sum(get_selection_score(trial.selection_score) for trial in repeats) / len(repeats)


def _summarise_repeats(repeats: Sequence[Trial], has_seeds: bool) -> dict[str, Any]:
    values: dict[str, dict[str, list[float]]] = {}
    for trial in repeats:
        for dataset, metrics in trial.test.items():
            for metric, value in metrics.items():
                values.setdefault(dataset, {}).setdefault(metric, []).append(value)
    return {
        "settings": _get_shared_settings(repeats[0], has_seeds),
        "seeds": [trial.seed for trial in repeats],
        "selection_score": fmean(trial.selection_score or 0 for trial in repeats),
        "test": {
            dataset: {metric: _summarise_values(scores) for metric, scores in metrics.items()}
            for dataset, metrics in values.items()
        },
    }


def _summarise_values(values: list[float]) -> dict[str, float | None]:
    return {"mean": fmean(values), "std": stdev(values) if len(values) > 1 else None}


def _build_row(trial: Trial, summary: dict[str, Any]) -> dict[str, Any]:
    row = {"trial": trial.number, **summary["settings"], "seed": trial.seed, "status": trial.status}
    row |= {"step": trial.step, "selection_score": trial.selection_score, "snd": trial.snd}
    for dataset, metrics in summary["test"].items():
        for metric in filter(metrics.__contains__, _METRICS):
            row[f"{metric} {dataset}"] = trial.test.get(dataset, {}).get(metric)
            row[f"{metric} mean {dataset}"] = metrics[metric]["mean"]
            row[f"{metric} std {dataset}"] = metrics[metric]["std"]
    return row


def _escape_formula(cell: object) -> object:
    """Quote text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell
