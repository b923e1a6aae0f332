#!/usr/bin/env python
"""Adapt a detector to the benchmark's shifts, and print AP50 and the fraction of the gap closed."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from protocol import (
    ADAMW,
    DEFAULT_MODEL,
    INITIAL_MODEL,
    MAIN_SHIFTS,
    MODELS,
    ORACLE,
    SHIFTS,
    SOURCE_ONLY,
    SOURCE_TRAINING,
    Overrides,
    build_recipe_overrides,
    format_overrides,
)
from runs import train_and_read_metrics
from tabulate import tabulate

from da_det.config import flatten_config
from da_det.engine.run import load_config

Metrics = dict[str, float]


class Case(NamedTuple):
    recipe: str
    shift_name: str
    seed: int


class Benchmark:
    """Trains each case in a directory of its own. A finished run is not repeated."""

    def __init__(
        self,
        data_directory: Path,
        output_directory: Path,
        overrides: list[str],
        num_threads: int,
        model_name: str = DEFAULT_MODEL,
    ) -> None:
        """
        Args:
            data_directory: the benchmark data.
            output_directory: the parent of the runs' directories.
            overrides: KEY VALUE arguments for every run.
            num_threads: for each run, or 0 for PyTorch's default.
            model_name: a key of `MODELS`.
        """
        self.data_directory = data_directory.resolve()
        self.output_directory = output_directory.resolve()
        self.overrides = overrides
        self.num_threads = num_threads
        self.model = MODELS[model_name]
        self.is_default_model = model_name == DEFAULT_MODEL
        if not self.is_default_model:
            self.output_directory /= model_name

    def get_initial_weights(self, shift_name: str) -> str:
        """Return the initial model of a shift, which is trained if there is none."""
        shift = SHIFTS[shift_name]
        if self.model.initial_weights:
            return self.model.initial_weights
        stored_path = shift.get_stored_model_path(self.data_directory)
        if self.is_default_model and stored_path.exists():
            return str(stored_path)
        directory = self.output_directory / f"start_{shift.source.replace('/', '_')}"
        overrides = shift.build_overrides(self.data_directory) | SOURCE_TRAINING
        self._train_model(directory, shift_name, overrides)
        return str(directory / "model_final.pth")

    def run_case(self, case: Case) -> Metrics:
        """Return the last line of the metrics.json of `case`."""
        shift = SHIFTS[case.shift_name]
        shift_overrides = [*format_overrides(shift.overrides), *self.overrides]
        num_steps = load_config(self.data_directory / shift.config, shift_overrides).SOLVER.MAX_ITER
        overrides = shift.build_overrides(self.data_directory)
        overrides |= build_recipe_overrides(case.recipe, shift, self.data_directory, num_steps)
        if self.model.has_own_optimizer and "DA.OPTIMIZER" in overrides:
            overrides = {key: value for key, value in overrides.items() if key not in ADAMW}
        overrides |= {"MODEL.WEIGHTS": self.get_initial_weights(case.shift_name), "SEED": case.seed}
        name = f"{case.shift_name}_{Path(case.recipe).name}_seed{case.seed}"
        return self._train_model(self.output_directory / name, case.shift_name, overrides)

    def _train_model(self, directory: Path, shift_name: str, overrides: Overrides) -> Metrics:
        shift = SHIFTS[shift_name]
        config_path = str(self.data_directory / shift.config)
        shared_overrides = {
            key: value
            for key, value in flatten_config(load_config(config_path)).items()
            if key.startswith(self.model.shared_key_prefixes)
        }
        model_overrides = self.model.overrides | {self.model.num_classes_key: shift.num_classes}
        arguments = ["--config-file", self.model.config or config_path]
        arguments += format_overrides(shared_overrides | model_overrides | overrides)
        return train_and_read_metrics(directory, [*arguments, *self.overrides], self.num_threads)


def print_tables(results: dict[Case, Metrics], data_directory: Path) -> None:
    """Print tables with a row for each recipe of `results`, and a column for each domain."""
    recipes = list(dict.fromkeys(case.recipe for case in results))
    shift_names = list(dict.fromkeys(case.shift_name for case in results))

    def get_scores(recipe: str, shift_name: str, domain: str, metric: str = "AP50") -> list[float]:
        key = SHIFTS[shift_name].get_metric_key(data_directory, domain, metric)
        cases = [case for case in results if (case.recipe, case.shift_name) == (recipe, shift_name)]
        return [results[case][key] for case in cases]

    def format_ap(recipe: str, shift_name: str, domain: str) -> str:
        scores = get_scores(recipe, shift_name, domain)
        text = f"{mean(scores):.1f} ({mean(get_scores(recipe, shift_name, domain, 'AP')):.1f})"
        if len(scores) > 1:
            text += f" [{', '.join(f'{score:.1f}' for score in scores)}]"
        return text

    def format_gap_fraction(recipe: str, shift_name: str, domain: str) -> str:
        baseline = mean(get_scores(SOURCE_ONLY, shift_name, domain))
        gap = mean(get_scores(ORACLE, shift_name, domain)) - baseline
        gain = mean(get_scores(recipe, shift_name, domain)) - baseline
        return f"{gain / gap:.0%}" if gap else "no gap"

    targets = [(name, target) for name in shift_names for target in SHIFTS[name].targets]
    sources = [
        (name, SHIFTS[name].source)
        for name in shift_names
        if SHIFTS[name].source in SHIFTS[name].get_test_sets(data_directory)
    ]
    tables = [
        ("COCO AP50 (AP) [each seed] of the final weights on the target", format_ap, targets),
        ("The same on the source", format_ap, sources),
    ]
    if SOURCE_ONLY in recipes and ORACLE in recipes:
        title = "Fraction of the gap from source_only to oracle that is closed"
        tables.append((title, format_gap_fraction, targets))
    for title, format_cell, columns in tables:
        rows = [[name, *(format_cell(name, *column) for column in columns)] for name in recipes]
        headers = ["", *(f"{name}: {Path(domain).name}" for name, domain in columns)]
        print(f"\n{title}\n\n{tabulate(rows, headers, tablefmt='github')}")


def main(args: argparse.Namespace) -> None:
    num_threads = 1 if args.jobs > 1 else 0
    benchmark = Benchmark(args.data, args.output, args.set, num_threads, args.model)
    cases = [
        Case(recipe, shift_name, seed)
        for seed, recipe, shift_name in product(args.seeds, args.methods, args.shifts)
        if recipe != INITIAL_MODEL or seed == args.seeds[0]
    ]
    shift_by_source = {SHIFTS[name].source: name for name in args.shifts}
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(benchmark.get_initial_weights, shift_by_source.values()))
        results = dict(zip(cases, pool.map(benchmark.run_case, cases), strict=True))
    print_tables(results, benchmark.data_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the data directory that docs/benchmarks.md describes"
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        default=[INITIAL_MODEL, SOURCE_ONLY, "default", "foundation", ORACLE],
        help="recipes of protocol.py, methods joined by +, or a teacher's COCO file. "
        "NAME@0.25 takes a quarter of the steps",
    )
    parser.add_argument("--shifts", nargs="+", default=MAIN_SHIFTS, choices=SHIFTS)
    parser.add_argument("--model", default=DEFAULT_MODEL, choices=MODELS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--jobs", type=int, default=1, help="parallel runs, on one core each")
    parser.add_argument("--output", type=Path, default=Path("output/shifts"))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE", help="overrides")
    main(parser.parse_args())
