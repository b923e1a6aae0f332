#!/usr/bin/env python
"""Compare the label-free verdicts and validators with the true AP50, on the pools of pools.py."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from pools import Pool, load_pools
from rich import print_json
from scipy.stats import spearmanr

from da_det.selection.scores import get_selection_score
from da_det.selection.verdict import compute_verdict
from da_det.selection.verdict_types import Decision

MAX_TOLERATED_LOSS = 1
CLEAR_GAIN = 5
CHANGE_GROUPS = ("loss_over_1", "between", "gain_over_5")


def judge_models(pool: Pool) -> list[dict[str, Any]]:
    """Return the verdict on each model of `pool` against its baseline, and its true change."""
    rows = []
    for index in range(1, len(pool.scores)):
        verdict = compute_verdict(pool.scores[0], pool.scores[index])
        row = {
            "model": pool.model_names[index],
            "true_change": round(pool.ap50[index] - pool.ap50[0], 1),
            "verdict": verdict.decision.value,
            "reason": verdict.reasons[0].value,
        }
        rows.append(row)
    return rows


def count_verdicts(rows: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    """Count the verdicts of `judge_models` in each of `CHANGE_GROUPS`."""
    counts: Counter[tuple[str, str]] = Counter()
    for row in rows:
        group = "between"
        if row["true_change"] < -MAX_TOLERATED_LOSS:
            group = "loss_over_1"
        elif row["true_change"] > CLEAR_GAIN:
            group = "gain_over_5"
        counts[group, row["verdict"]] += 1
    return {
        group: {decision.value: counts[group, decision.value] for decision in Decision}
        for group in CHANGE_GROUPS
    }


def get_validator_scores(pool: Pool, validator: str) -> np.ndarray:
    return np.array([get_selection_score(scores[validator]) for scores in pool.validator_scores])


def rank_models(pool: Pool) -> dict[str, dict[str, float]]:
    """Return each validator's Spearman correlation with AP50, and the AP50 that its choice loses.

    The correlation is among the models that have at least half of the baseline's AP50.
    """
    is_healthy = pool.ap50 >= pool.ap50[0] / 2
    results = {}
    for validator in pool.validator_scores[0]:
        scores = get_validator_scores(pool, validator)
        correlation = spearmanr(scores[is_healthy], pool.ap50[is_healthy]).statistic
        regret = pool.ap50.max() - pool.ap50[scores.argmax()]
        results[validator] = {"correlation": round(correlation, 2), "regret": round(regret, 1)}
    return results


def plot_validator(pools: list[Pool], validator: str, path: Path) -> None:
    """Plot the scores of `validator` against the true AP50, with a panel per pool."""
    figure = Figure(figsize=(2.3 * len(pools), 2.3), layout="constrained")
    for pool, axes in zip(pools, figure.subplots(1, len(pools), squeeze=False)[0], strict=True):
        scores = np.nan_to_num(get_validator_scores(pool, validator), neginf=0)
        axes.scatter(pool.ap50[1:], scores[1:], 14)
        axes.plot(pool.ap50[0], scores[0], "k+", markersize=11, label="initial model")
        axes.set(xlabel=f"true AP50, {pool.name}")
    figure.axes[0].set(ylabel=validator)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pools", type=Path, help="the parent of the directories of pools.py")
    parser.add_argument("--plot", type=Path, help="an image of the agreement score against AP50")
    args = parser.parse_args()
    pools = load_pools(args.pools)
    models = {pool.name: judge_models(pool) for pool in pools}
    verdicts = {name: count_verdicts(rows) for name, rows in models.items()}
    verdicts["all"] = count_verdicts([row for rows in models.values() for row in rows])
    validators = {pool.name: rank_models(pool) for pool in pools}
    print_json(data={"models": models, "verdicts": verdicts, "validators": validators})
    if args.plot:
        plot_validator(pools, "agreement", args.plot)


if __name__ == "__main__":
    main()
