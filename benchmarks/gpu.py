#!/usr/bin/env python
"""Run the CUDA tests, and time R50-FPN steps with AMP on generated data.

"steps" compares da_det, with and without DA.SPEEDUPS, to unmodified ("stock") Detectron2.
"modules" measures the gain of each replacement module, alone and on top of all the others.
Without a GPU, --toy checks that the script works.
"""

import argparse
import gc
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import steps
import torch
from detectron2.config import CfgNode
from steps import HAS_GPU, STOCK
from tabulate import tabulate

from da_det.detectors.optimized.speedups import REPLACEMENTS
from da_det.errors import OutOfMemoryError
from da_det.structures import Batch

PARTS = ["tests", "steps", "modules"]
TEST_FILES = ["tests/test_gpu.py", "tests/detectors/test_gpu_paths.py"]
METHODS = ["da_faster", "default"]
MODULE_GROUPS = [name for name in REPLACEMENTS if name != "float32"]  # an R50-FPN has none of those
VARIED_HEIGHTS = range(480, 801, 32)  # as in multi-scale training
NUM_BATCHES = 8
TOY_OVERRIDES = [
    *steps.NARROW_OVERRIDES,
    *("MODEL.RPN.POST_NMS_TOPK_TRAIN", 8, "MODEL.RPN.POST_NMS_TOPK_TEST", 8),
    *("DA.BFLOAT16", False),
]


class Case(NamedTuple):
    method: str
    images: int  # per step
    sizes: str = "600x1200"  # or "varied"
    speedups: bool = False
    replacements: tuple[str, ...] = ()  # applied although `speedups` is False


class Benchmark:
    """Times cases, and keeps the generated batches that several of them share."""

    def __init__(self, is_toy: bool, num_rounds: int) -> None:
        self.is_toy = is_toy
        self.num_rounds = num_rounds
        self.batch_cache: dict[tuple[Any, ...], list[Batch]] = {}

    def write_initial_weights(self) -> None:
        """Train briefly: random weights give scattered proposals, and no pseudo-labels."""
        case = Case("", images=8)
        cfg = self.build_config(case, "SOLVER.WARMUP_ITERS", 0, "SOLVER.BASE_LR", 0.005)
        steps.write_random_weights(self.build_config(Case(STOCK, images=8)))
        trainer = steps.build_in_memory_trainer(cfg, self.get_batches(case, cfg))
        run_step = steps.make_step_function(trainer)
        for _ in range(1 if self.is_toy else 100):
            run_step()
        torch.save({"model": trainer.model.state_dict()}, cfg.MODEL.WEIGHTS)

    def build_config(self, case: Case, *overrides: Any) -> CfgNode:
        options = ["MODEL.WEIGHTS", "weights.pth", "SOLVER.IMS_PER_BATCH", case.images]
        options += ["DA.SPEEDUPS", case.speedups]
        if self.is_toy:
            options += TOY_OVERRIDES
        return steps.build_config(steps.R50_FPN, case.method, *options, *overrides)

    def get_batches(self, case: Case, cfg: CfgNode) -> list[Batch]:
        key = (case.method == STOCK, case.images, case.sizes)
        if key not in self.batch_cache:
            heights = list(VARIED_HEIGHTS) if case.sizes == "varied" else [600]
            if self.is_toy:
                heights = [height // 16 for height in heights]
            self.batch_cache[key] = steps.generate_batches(cfg, heights, NUM_BATCHES)
        return self.batch_cache[key]

    def measure(self, case: Case) -> dict[str, Any]:
        """Return the time per step in rounds over all batches, after one round of warm-up."""
        if HAS_GPU:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        cfg = self.build_config(case)
        trainer = steps.build_in_memory_trainer(cfg, self.get_batches(case, cfg), case.replacements)
        run_step = steps.make_step_function(trainer)
        steps_per_round = 1 if self.is_toy else NUM_BATCHES
        num_warm_up_rounds = 0 if self.is_toy else 1
        milliseconds = []
        for _ in range(num_warm_up_rounds + self.num_rounds):
            start_time = time.perf_counter()
            for _ in range(steps_per_round):
                run_step()
            if HAS_GPU:
                torch.cuda.synchronize()
            milliseconds.append(1000 * (time.perf_counter() - start_time) / steps_per_round)
        del milliseconds[:num_warm_up_rounds]
        scalars = trainer.storage.latest().items()
        counts = [value for name, (value, _) in scalars if name.startswith("pseudo_labels/")]
        return {
            "ms": median(milliseconds),
            "fastest": min(milliseconds),
            "slowest": max(milliseconds),
            "MB": torch.cuda.max_memory_reserved() / 2**20 if HAS_GPU else None,
            "pseudo-labels": sum(counts),
        }


def iter_step_rows(benchmark: Benchmark, batch_sizes: list[int]) -> Iterator[dict[str, Any]]:
    """Yield each method's time, and its "ratio": stock's time on as many images, over its own."""
    stock_cases = [Case(STOCK, batch_size) for batch_size in batch_sizes]
    for stock_case in [*stock_cases, Case(STOCK, 2 * batch_sizes[0], "varied")]:
        cases = [stock_case]
        for method in METHODS:
            cases.append(stock_case._replace(method=method))
            cases.append(stock_case._replace(method=method, speedups=True))
        stock_time = float("nan")
        for case in cases:
            try:
                result = benchmark.measure(case)
            except (torch.OutOfMemoryError, OutOfMemoryError):
                print(f"{case}: out of memory", flush=True)
                continue
            if case.method == STOCK:
                stock_time = result["ms"]
            row = case._asdict() | result | {"ratio": stock_time / result["ms"]}
            del row["replacements"]
            yield row


def iter_module_rows(
    benchmark: Benchmark, batch_sizes: list[int], groups: list[str]
) -> Iterator[dict[str, Any]]:
    """Yield the factor by which each of `groups` speeds up a default step.

    "alone" compares it with no replacement, and "last" compares all replacements with all others.
    The row "none" repeats both baselines at the end, so its factors show the measurement's noise.
    """
    for batch_size in batch_sizes:

        def measure(replacements: list[str], batch_size: int = batch_size) -> float:
            case = Case("default", batch_size, replacements=tuple(replacements))
            return benchmark.measure(case)["ms"]

        time_with_none = measure([])
        time_with_all = measure(MODULE_GROUPS)
        for group in [*groups, "none"]:
            time_alone = measure([name for name in MODULE_GROUPS if name == group])
            time_without = measure([name for name in MODULE_GROUPS if name != group])
            yield {
                "module": group,
                "images": batch_size,
                "ms with none": time_with_none,
                "ms with all": time_with_all,
                "alone": time_with_none / time_alone,
                "last": time_without / time_with_all,
            }


def main(args: argparse.Namespace) -> int:
    args.output.mkdir(parents=True, exist_ok=True)
    device = torch.cuda.get_device_name() if HAS_GPU else "CPU"
    print(f"PyTorch {torch.__version__}, {device}", flush=True)
    results: dict[str, Any] = {"device": device, "torch": torch.__version__}
    exit_code = 0
    if HAS_GPU and "tests" in args.parts:
        command = [sys.executable, "-m", "pytest", "-q", *TEST_FILES]
        exit_code = subprocess.run(command, cwd=steps.ROOT).returncode
        results["tests_failed"] = bool(exit_code)

    benchmark = Benchmark(args.toy, args.rounds)
    benchmark.write_initial_weights()
    tables = {
        "steps": iter_step_rows(benchmark, args.images),
        "modules": iter_module_rows(benchmark, args.images, args.modules),
    }
    for part, rows in tables.items():
        if part in args.parts:
            results[part] = []
            for row in rows:
                print(row, flush=True)
                results[part].append(row)
                (args.output / "gpu.json").write_text(json.dumps(results, indent=1))
            print(tabulate(results[part], "keys", "github", floatfmt=".2f"), flush=True)
    return exit_code


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--modules", nargs="+", default=MODULE_GROUPS, choices=MODULE_GROUPS)
    parser.add_argument("--output", type=Path, default=".", help="the directory of gpu.json")
    parser.add_argument("--images", nargs="+", type=int, default=[2, 8], help="per step")
    parser.add_argument("--rounds", type=int, default=3, help=f"of {NUM_BATCHES} steps per case")
    parser.add_argument("--toy", action="store_true", help="a tiny model on tiny images")
    args = parser.parse_args()
    if not (HAS_GPU or args.toy):
        parser.error("PyTorch finds no GPU. Pass --toy to try the script on a CPU.")
    args.output = args.output.resolve()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        sys.exit(main(args))
