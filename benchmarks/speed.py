#!/usr/bin/env python
"""Time da_det and unmodified ("stock") Detectron2, with one process per case.

Run it on an idle machine.
"""

import argparse
import functools
import logging
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import steps
import torch
from detectron2.config import CfgNode
from detectron2.data import build_detection_train_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.utils.events import EventStorage
from steps import HAS_GPU, STOCK
from tabulate import tabulate

from da_det import DomainAdaptiveTrainer, Predictor, soft_neighborhood_density
from da_det.detectors.optimized.precision import has_fast_bfloat16

BENCHMARK_MODEL = "yardstick"  # the name of its config in the data directory
MAIN_DETECTORS = [BENCHMARK_MODEL, "r50_fpn"]
DETECTORS = [*MAIN_DETECTORS, "vgg16", "r50_c4"]
TASKS = ["step", "inference", "scale"]


class Case(NamedTuple):
    task: str  # "step" or "inference"
    detector: str
    method: str
    bfloat16: bool = False  # on a CPU
    batch_size: int = 2  # the benchmark model keeps its own


class Workload(NamedTuple):
    run: Callable[[], object]
    num_items: int  # the steps or images of one call of `run`


def build_config(data_directory: Path, case: Case, *overrides: Any) -> CfgNode:
    """Return a config on the street images, at 600x1200 for all but the benchmark model."""
    street = data_directory / "street"
    options = ["DATASETS.TRAIN", [str(street / "day_train.json")], "DA.BFLOAT16", case.bfloat16]
    options += ["DATASETS.TARGET", [str(street / "fog_train")]]
    options += ["DATALOADER.NUM_WORKERS", 4 if HAS_GPU else 0]
    if case.detector == BENCHMARK_MODEL:
        path = data_directory / f"{BENCHMARK_MODEL}.yaml"
        options += ["MODEL.WEIGHTS", str(street / "source.pth")]
    else:
        path = steps.ROOT / "configs" / f"base_{case.detector}.yaml"
        options += ["MODEL.WEIGHTS", f"{case.detector}.pth"]
        options += ["SOLVER.IMS_PER_BATCH", case.batch_size]
    return steps.build_config(path, case.method, *options, *overrides)


def apply_autocast(model: Any, enabled: bool) -> None:
    """Run a stock `model` in bfloat16, to separate the gain from precision alone."""
    model.forward = torch.autocast("cpu", torch.bfloat16, enabled)(model.forward)


def build_step_workload(data_directory: Path, case: Case) -> Workload:
    cfg = build_config(data_directory, case)
    if case.method == STOCK:
        json_path = cfg.DATASETS.TRAIN[0]
        register_coco_instances(json_path, {}, json_path, json_path.removesuffix(".json"))
        trainer = steps.build_stock_trainer(cfg, build_detection_train_loader(cfg))
        apply_autocast(trainer.model, case.bfloat16)
    else:
        trainer = steps.build_adaptive_trainer(cfg)
    return Workload(steps.make_step_function(trainer), num_items=1)


def build_inference_workload(data_directory: Path, case: Case) -> Workload:
    cfg = build_config(data_directory, case)
    paths = cycle(map(str, sorted((data_directory / "street" / "fog_test").iterdir())))
    if case.method == STOCK:
        predictor = DefaultPredictor(cfg)
        apply_autocast(predictor.model, case.bfloat16)
        results: Iterator[Any] = (predictor(read_image(path, "BGR")) for path in paths)
    else:
        results = Predictor(cfg)(paths)
    # 36 is a multiple of the predictor's batch size.
    num_images = 36 if case.detector == BENCHMARK_MODEL or HAS_GPU else 1
    return Workload(lambda: list(islice(results, num_images)), num_images)


@functools.cache
def get_warm_workload(data_directory: Path, case: Case) -> Workload:
    build_workload = build_step_workload if case.task == "step" else build_inference_workload
    workload = build_workload(data_directory, case)
    for _ in range(10 if HAS_GPU else 1):
        workload.run()
    return workload


def time_case(data_directory: Path, case: Case, min_seconds: float) -> list[float]:
    """Run `case` until `min_seconds` have passed, and return each call's seconds per item."""
    workload = get_warm_workload(data_directory, case)
    durations: list[float] = []
    while sum(durations) < min_seconds:
        start_time = time.perf_counter()
        workload.run()
        if HAS_GPU:
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return [duration / workload.num_items for duration in durations]


def time_snd() -> float:
    probabilities = (3 * torch.randn(50_000, 9)).softmax(1)
    start_time = time.perf_counter()
    soft_neighborhood_density(probabilities)
    return time.perf_counter() - start_time


def run_first_step(data_directory: Path, target_directory: Path) -> float:
    """Train for one step, and return the wall-clock time at its end."""
    case = Case("step", BENCHMARK_MODEL, "")
    cfg = build_config(data_directory, case, "DATASETS.TARGET", [str(target_directory)])
    trainer = DomainAdaptiveTrainer(cfg)
    trainer.resume_or_load(resume=False)
    with EventStorage() as trainer.storage:
        trainer.before_train()
        trainer.run_step()
    return time.time()


def call_with_peak_memory(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return the result, and the peak memory in MB: of the process, or of the GPU's tensors."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    result = function(*arguments)
    if HAS_GPU:
        return result, torch.cuda.max_memory_reserved() / 2**20
    # `ru_maxrss` would start from the parent's value.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return result, int(kilobytes) / 1024


def create_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def call_in_new_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    with create_worker() as worker:
        return worker.submit(call_with_peak_memory, function, *arguments).result()


def compare_cases(cases: list[Case], args: argparse.Namespace) -> Iterator[list[Any]]:
    """Yield a row that compares each case with the first. Cases alternate, against drift."""
    durations: dict[Case, list[float]] = {case: [] for case in cases}
    memory = {}
    with ExitStack() as stack:
        workers = {case: stack.enter_context(create_worker()) for case in cases}

        def submit(case: Case, seconds: float) -> Any:
            return workers[case].submit(call_with_peak_memory, time_case, args.data, case, seconds)

        for warm_up in [submit(case, 0) for case in cases]:
            warm_up.result()
        for case in cases * args.turns:
            new_durations, memory[case] = submit(case, args.seconds).result()
            durations[case] += new_durations
    stock_case, *other_cases = cases
    stock_seconds = median(durations[stock_case])
    for case in other_cases:
        name = f"{case.method} {case.task}".strip()
        if case.bfloat16:
            name += ", bfloat16"
        if case.batch_size != 2:
            name += f", {case.batch_size} images"
        seconds = median(durations[case])
        timings = [stock_seconds, seconds, stock_seconds / seconds]
        yield [name, case.detector, *timings, memory[stock_case], memory[case]]


def iter_case_groups(args: argparse.Namespace) -> Iterator[list[Case]]:
    """Yield lists of cases, each starting with stock in float32, or on a GPU with AMP."""
    for task, detector in product(args.work, args.detectors):
        is_main = detector in MAIN_DETECTORS
        if task == "step":
            methods = ["da_faster", "maf", "default"] if is_main else ["da_faster", "maf"]
        elif task == "inference" and is_main:
            methods = [""]
        else:
            continue
        if args.bfloat16:
            methods.insert(0, STOCK)
        batch_sizes = args.images if task == "step" and detector != BENCHMARK_MODEL else [2]
        for batch_size in batch_sizes:
            cases = [Case(task, detector, name, args.bfloat16, batch_size) for name in methods]
            yield [Case(task, detector, STOCK, batch_size=batch_size), *cases]


def measure_scaling(data_directory: Path) -> None:
    seconds, memory = call_in_new_process(time_snd)
    print(f"\nSND on 50,000 RoIs: {seconds:.1f} s, {memory:.0f} MB for the whole process")
    target_directory = Path("target").absolute()
    target_directory.mkdir()
    image_path = data_directory / "street" / "fog_train" / "0001.jpg"
    for index in range(100_000):
        (target_directory / f"{index}.jpg").symlink_to(image_path)
    start_time = time.time()
    end_time, _ = call_in_new_process(run_first_step, data_directory, target_directory)
    seconds = end_time - start_time
    print(f"Start to the end of the first step with 100,000 target images: {seconds:.1f} s")


def main(args: argparse.Namespace) -> None:
    device = f"{torch.cuda.get_device_name()} with AMP" if HAS_GPU else "CPU"
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {device}\n")
    for detector in set(args.detectors) - {BENCHMARK_MODEL}:
        steps.write_random_weights(build_config(args.data, Case("", detector, STOCK)))
    rows: list[list[Any]] = []
    for cases in iter_case_groups(args):
        rows += compare_cases(cases, args)
    headers = ["work", "detector", "stock s", "s", "ratio", "stock MB", "MB"]
    print(tabulate(rows, headers, "github", floatfmt=("", "", ".3g", ".3g", ".2f", ".0f", ".0f")))
    if "scale" in args.work:
        measure_scaling(args.data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds street/")
    parser.add_argument("--detectors", nargs="+", default=DETECTORS, choices=DETECTORS)
    parser.add_argument("--work", nargs="+", default=TASKS, choices=TASKS)
    parser.add_argument("--images", nargs="+", type=int, default=[2, 16] if HAS_GPU else [2])
    parser.add_argument("--turns", type=int, default=3, help="how often to time each case")
    parser.add_argument("--seconds", type=float, default=2, help="the minimum duration of a turn")
    parser.add_argument(
        "--bfloat16",
        action=argparse.BooleanOptionalAction,
        default=has_fast_bfloat16() and not HAS_GPU,
        help="on a CPU; by default as da_det would choose",
    )
    args = parser.parse_args()
    args.data = args.data.resolve()
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        main(args)
