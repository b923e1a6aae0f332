#!/usr/bin/env python
"""Simulate verdicts and score thresholds from a few labelled images, on the pools of pools.py.

The truth is the AP50 on a pool's whole test set. The labelled images are drawn from that set: at
random, or by the rule of `suggest` from a random half of it. Their labels are the true ones, as
after a complete correction.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from pools import Pool, load_pools
from rich import print_json
from torch import Tensor

from da_det.evaluation.disagreement import compute_relative_disagreement
from da_det.evaluation.matching import CONFIDENT_SCORE_THRESHOLD, Matches
from da_det.evaluation.score_thresholds import choose_score_thresholds
from da_det.selection.active_learning import choose_images
from da_det.selection.near_duplicates import group_near_duplicates
from da_det.selection.scores import LabelledScores
from da_det.selection.verdict import judge_labelled
from da_det.selection.verdict_types import Decision, Verdict
from da_det.structures import BoxTable

NEGLIGIBLE_CHANGE = 1
CLEAR_CHANGE = 3


@dataclass(frozen=True)
class Trial:
    """One simulated verdict, and the change of AP50 on the whole test set."""

    true_change: float
    verdict: Verdict


def draw_images(
    before: LabelledScores,
    after: LabelledScores,
    count: int,
    is_suggested: bool,
    generator: np.random.Generator,
) -> Tensor:
    """Return the indices of `count` test images."""
    order = torch.from_numpy(generator.permutation(before.num_images))
    if not is_suggested:
        return order[:count]
    half = order[: (len(order) + 1) // 2]
    first = before.select_images(half)
    second = after.select_images(half)
    boxes = BoxTable.cat([first.detections, second.detections])
    groups = group_near_duplicates(first.appearance_groups, boxes)
    return half[choose_images(first.detections, second.detections, groups, count)]


def draw_pairs(pool: Pool, max_pairs: int, generator: np.random.Generator) -> list[tuple[int, int]]:
    """Return up to `max_pairs` pairs with a negligible change, and as many with a clear one.

    A clear change is from the baseline. Few models equal the baseline, so a negligible change is
    between any two models.
    """
    pairs = list(combinations(range(len(pool.ap50)), 2))
    changes = {pair: abs(pool.ap50[pair[1]] - pool.ap50[pair[0]]) for pair in pairs}
    negligible = [pair for pair in pairs if changes[pair] <= NEGLIGIBLE_CHANGE]
    clear = [pair for pair in pairs if changes[pair] > CLEAR_CHANGE and pair[0] == 0]
    return [
        group[index]
        for group in (negligible, clear)
        for index in generator.permutation(len(group))[:max_pairs]
    ]


def iter_trials(pool: Pool, is_suggested: bool, args: argparse.Namespace) -> Iterator[Trial]:
    generator = np.random.default_rng(args.seed)
    for first, second in draw_pairs(pool, args.pairs, generator):
        before = pool.test_scores[first]
        after = pool.test_scores[second]
        targets = pool.scores[first].targets[0], pool.scores[second].targets[0]
        disagreement = compute_relative_disagreement(
            targets[0].detections, targets[1].detections, targets[0].num_images
        )
        for _ in range(args.draws):
            indices = draw_images(before, after, args.count, is_suggested, generator)
            verdict = judge_labelled(
                before.select_images(indices),
                after.select_images(indices),
                pool.scores[0].num_classes,
                disagreement,
            )
            yield Trial(pool.ap50[second] - pool.ap50[first], verdict)


def summarize_trials(trials: list[Trial]) -> dict[str, float | None]:
    signs = {Decision.ADOPT: 1, Decision.INCONCLUSIVE: 0, Decision.KEEP_ORIGINAL: -1}
    decisions = np.array([signs[trial.verdict.decision] for trial in trials])
    changes = np.array([trial.true_change for trial in trials])
    low, high = np.reshape([trial.verdict.interval for trial in trials], (-1, 2)).T
    is_clear = abs(changes) > CLEAR_CHANGE
    return {
        "negligible_trials": int((~is_clear).sum()),
        "negligible_decisive_percent": compute_percentage(decisions[~is_clear] != 0),
        "clear_trials": int(is_clear.sum()),
        "clear_decisive_percent": compute_percentage(decisions[is_clear] != 0),
        "clear_wrong_percent": compute_percentage((decisions * changes)[is_clear] < 0),
        "interval_coverage_percent": compute_percentage((low <= changes) & (changes <= high)),
    }


def compute_percentage(flags: np.ndarray) -> float | None:
    return round(100 * flags.mean().item(), 1) if len(flags) else None


def simulate_thresholds(pool: Pool, args: argparse.Namespace) -> dict[str, float]:
    """Return the thresholds' spread between draws, and their F1 on the whole test set."""
    generator = np.random.default_rng(args.seed)
    rows = []
    for scores in pool.test_scores[: args.pairs]:
        all_matches = scores.match()
        names = [str(class_id) for class_id in range(all_matches.gt_class_id.max() + 1)]
        draws = []
        for _ in range(args.draws):
            sample = scores.select_images(draw_images(scores, scores, args.count, False, generator))
            draws.append(choose_score_thresholds(sample.match(), sample.num_images, names))
        for class_id in np.unique(all_matches.gt_class_id):
            default = {"threshold": CONFIDENT_SCORE_THRESHOLD}
            thresholds = [points.get(names[class_id], default)["threshold"] for points in draws]
            f1 = compute_f1(all_matches, class_id, thresholds).mean()
            (default_f1,) = compute_f1(all_matches, class_id, [CONFIDENT_SCORE_THRESHOLD])
            best_f1 = compute_f1(all_matches, class_id, np.linspace(0, 1, 101)).max()
            rows.append([np.std(thresholds), f1, default_f1, best_f1])
    keys = ["threshold_std", "f1", "default_f1", "best_f1"]
    return dict(zip(keys, np.mean(rows, axis=0).round(2).tolist(), strict=True))


def compute_f1(matches: Matches, class_id: int, thresholds: list[float] | np.ndarray) -> np.ndarray:
    """Return the F1 in percent of the class `class_id` at each of `thresholds`."""
    is_kept = (matches.class_id == class_id) & (matches.score >= np.array(thresholds)[:, None])
    num_objects = (matches.gt_class_id == class_id).sum()
    return 200 * (is_kept & matches.is_true_positive).sum(1) / (is_kept.sum(1) + num_objects)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pools", type=Path, help="the parent of the directories of pools.py")
    parser.add_argument("--count", type=int, default=20, help="labelled images")
    parser.add_argument("--pairs", type=int, default=8, help="per pool and size of change")
    parser.add_argument("--draws", type=int, default=10, help="of labelled images, per pair")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    pools = load_pools(args.pools)
    results = {"settings": {key: vars(args)[key] for key in ("count", "pairs", "draws", "seed")}}
    for name, is_suggested in (("random", False), ("suggested", True)):
        trials = {pool.name: list(iter_trials(pool, is_suggested, args)) for pool in pools}
        trials["all"] = [trial for pool_trials in trials.values() for trial in pool_trials]
        results[name] = {shift: summarize_trials(group) for shift, group in trials.items()}
    results["thresholds"] = {pool.name: simulate_thresholds(pool, args) for pool in pools}
    print_json(data=results)


if __name__ == "__main__":
    main()
