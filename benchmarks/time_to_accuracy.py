#!/usr/bin/env python
"""Time how much sooner `da-det adapt` reaches the final AP50 of tuned ALDI++ on stock modules.

Both are whole processes on one thread. The peer only trains, whereas `adapt` also surveys, scores,
judges and reports. `adapt` runs anew with twice the steps until its adapted model is as accurate.
"""

import argparse
import json
import logging
import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

from protocol import MAIN_SHIFTS, SHIFTS, build_recipe_overrides, format_overrides
from runs import ROOT
from shifts import Benchmark
from tabulate import tabulate

import da_det
from da_det.engine.run import load_config

PEER_RECIPE = "aldi_fast"
_STOCK_MODULES = {"DA.SPEEDUPS": False, "DA.BFLOAT16": False}


def measure_cpu_seconds(*arguments: object) -> float:
    """Run Python with `arguments` on one thread, and return its user and system time."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare_times(shift_name: str, args: argparse.Namespace) -> dict[str, Any]:
    """Return a row with the time and AP50 of the peer, and of the last run of `adapt`."""
    shift = SHIFTS[shift_name]
    config_path = args.data / shift.config
    weights = Benchmark(args.data, args.output, args.set, 1).get_initial_weights(shift_name)
    settings = shift.build_overrides(args.data) | {"MODEL.WEIGHTS": weights, "SEED": 0}
    test_set = shift.get_test_sets(args.data)[shift.targets[0]]
    cfg = load_config(config_path, [*format_overrides(settings), *args.set])
    model_keys = ("MODEL.ROI_HEADS.NUM_CLASSES", "DA.CLASS_MAP")
    model_overrides = format_overrides(
        {key: settings[key] for key in model_keys if key in settings}
    )

    def evaluate_model(directory: Path, weights_name: str) -> float:
        model: dict[str, Any] = {
            "config": directory / "config.yaml",
            "weights": directory / weights_name,
        }
        return da_det.evaluate(dataset=test_set, **model)["bbox"]["AP50"]

    directory = args.output / f"{shift_name}_peer"
    settings |= build_recipe_overrides(PEER_RECIPE, shift, args.data, cfg.SOLVER.MAX_ITER)
    settings |= _STOCK_MODULES | {"DATASETS.TEST": [], "OUTPUT_DIR": directory}
    arguments = ["--config-file", config_path, *format_overrides(settings), *args.set]
    peer_seconds = measure_cpu_seconds(ROOT / "tools/train_net.py", *arguments)
    peer_ap50 = evaluate_model(directory, "model_final.pth")
    row = {"shift": shift_name, "peer s": peer_seconds, "peer AP50": peer_ap50}
    print(row, file=sys.stderr)

    for divisor in args.divisors:
        num_steps = max(cfg.SOLVER.MAX_ITER // divisor, 1)
        directory = args.output / f"{shift_name}_{num_steps}_steps"
        seconds = measure_cpu_seconds(
            *("-m", "da_det_launcher", "adapt", "--config", config_path, "--weights", weights),
            *("--source", cfg.DATASETS.TRAIN[0], "--target", cfg.DATASETS.TARGET[0]),
            *("--teacher", args.teacher, "--steps", num_steps, "--output", directory),
            *model_overrides,
            *args.set,
        )
        summary = json.loads((directory / "summary.json").read_text())
        ap50 = evaluate_model(directory, summary["models"]["after"]["weights"])
        row |= {"steps": num_steps, "s": seconds, "AP50": ap50, "verdict": summary["verdict"]}
        print(row, file=sys.stderr)
        if ap50 >= peer_ap50:
            return row | {"times sooner": peer_seconds / seconds}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that docs/benchmarks.md describes")
    parser.add_argument("--shifts", nargs="+", default=MAIN_SHIFTS, choices=SHIFTS)
    parser.add_argument("--teacher", default="none", choices=["none", "foundation"])
    parser.add_argument(
        "--divisors",
        nargs="+",
        type=int,
        default=[16, 8, 4, 2, 1],
        help="of the peer's steps, which give the lengths that `adapt` tries",
    )
    parser.add_argument("--output", type=Path, default=Path("output/time_to_accuracy"))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE", help="overrides")
    args = parser.parse_args()
    args.data = args.data.resolve()
    args.output = args.output.resolve()
    if any(path for name in args.shifts for path in args.output.glob(f"{name}_*")):
        parser.error(f"{args.output} holds earlier runs, which would not be timed. Remove them.")
    logging.disable(logging.WARNING)
    rows = [compare_times(name, args) for name in args.shifts]
    print(tabulate(rows, "keys", "github", floatfmt=".1f", missingval="not reached"))


if __name__ == "__main__":
    main()
