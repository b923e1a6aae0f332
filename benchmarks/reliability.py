"""Kill runs at random moments and compare what they resume to, then watch a long run's memory."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from tabulate import tabulate

from da_det.data.images.synthetic import write_shapes

ROOT = Path(__file__).resolve().parents[1]
SMALL_MODEL = {
    "MODEL.DEVICE": "cpu",
    "MODEL.RESNETS.DEPTH": 50,  # whose blocks, unlike ResNet-18's, may be narrow
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RESNETS.OUT_FEATURES": ["res2"],
    "MODEL.RPN.IN_FEATURES": ["res2"],
    "MODEL.ROI_HEADS.IN_FEATURES": ["res2"],
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "SOLVER.IMS_PER_BATCH": 2,
    "DATALOADER.NUM_WORKERS": 1,
    "DA.SELECTION.IMAGES": 4,
    "DA.DIVERGENCE.IMAGES": 4,
}
FREQUENT_SAVES = {  # so that many kills land in a save or a score
    "DA.METHODS": ["restyle", "translator", "mean_teacher", "da_faster"],
    "DA.SELECTION.VALIDATOR": "snd",
    "DA.SELECTION.PERIOD": 3,
    "SOLVER.CHECKPOINT_PERIOD": 2,
}
SHORT_SCHEDULE = {"SOLVER.MAX_ITER": 60, "SOLVER.STEPS": [40]}


def build_train_net_arguments(
    data: Path, output: Path, options: dict[str, Any] = FREQUENT_SAVES | SHORT_SCHEDULE
) -> list[Any]:
    datasets = {
        "DATASETS.TRAIN": [str(data / "clear.json")],
        "DATASETS.TARGET": [str(data / "hazy")],
        "DATASETS.TEST": [str(data / "hazy.json")],
    }
    overrides = SMALL_MODEL | datasets | options | {"OUTPUT_DIR": output}
    flags = ["--resume", "--config-path", ROOT / "configs" / "demo.yaml"]
    return [
        ROOT / "tools" / "train_net.py",
        *flags,
        *(x for pair in overrides.items() for x in pair),
    ]


def build_command_arguments(command: list[Any], data: Path, output: Path) -> list[Any]:
    """Return arguments with random weights, so that the command trains on the source first."""
    datasets = ["--source", data / "clear.json", "--target", data / "hazy", "--output", output]
    overrides = (x for pair in (SMALL_MODEL | FREQUENT_SAVES).items() for x in pair)
    return ["-m", "da_det", *command, "--config", "demo.yaml", *datasets, *overrides]


COMMANDS: dict[str, Callable[[Path, Path], list[Any]]] = {
    "train_net": build_train_net_arguments,
    "adapt": partial(build_command_arguments, ["adapt", "--steps", 40]),
    "sweep": partial(build_command_arguments, ["sweep", "--steps", 18, "--trials", 4]),
}
"""Python's arguments, given a data and an output directory. Repeating them must resume."""


def start_process(arguments: list[Any]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-W", "ignore", *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def wait_for_success(process: subprocess.Popen[bytes]) -> None:
    if process.wait():
        sys.exit(f"This run failed: {process.args!r}")


def start_run(arguments: list[Any], output: Path) -> subprocess.Popen[bytes]:
    """Start a run and wait for its imports, in which a kill would show nothing."""
    process = start_process(arguments)
    while process.poll() is None and not output.exists():
        time.sleep(0.01)
    return process


def read_results(output: Path) -> dict[Any, Any]:
    """Return the bytes of every model, the scores of each logged step, and the summaries."""
    results: dict[Any, Any] = {}
    names = "model.pth", "original.pth", "candidate.pth", "model_final.pth", "model_best.pth"
    for path in (path for name in names for path in output.rglob(name)):
        saved = torch.load(path, weights_only=True)
        for part in ("model", "training"):
            for key, value in saved.get(part, {}).items():
                results[path.relative_to(output), part, key] = value.numpy().tobytes()
    for path in output.rglob("metrics.json"):
        lines = map(json.loads, path.read_text().splitlines())
        scores = [(x["iteration"], x.get("snd"), x.get("bbox/AP50")) for x in lines]
        results[path.relative_to(output)] = repr(scores)  # in which NaN equals NaN
    for path in [*output.rglob("summary.json"), *output.glob("trials.csv")]:
        results[path.relative_to(output)] = path.read_text().replace(str(output), "")
    return results


def iter_kill_results(name: str, data: Path, count: int) -> Iterator[list[Any]]:
    uninterrupted = data / name / "uninterrupted"
    process = start_run(COMMANDS[name](data, uninterrupted), uninterrupted)
    start_time = time.time()
    wait_for_success(process)
    duration = max(path.stat().st_mtime for path in uninterrupted.rglob("*")) - start_time
    for index in range(count):
        output, killed = data / name / str(index), False
        while not killed:  # or the run was over before its moment came
            output = output.with_name(f"{output.name}_")
            process, delay = (
                start_run(COMMANDS[name](data, output), output),
                random.uniform(0, duration),
            )
            time.sleep(delay)
            if killed := process.poll() is None:
                # Every other time the workers are left behind, as the kernel's OOM killer does.
                (os.kill if index % 2 else os.killpg)(process.pid, signal.SIGKILL)
            process.wait()
        tag_files = sorted(output.rglob("last_checkpoint"), key=os.path.getmtime)[-1:]
        last = [str(x.with_name(x.read_text()).relative_to(output)) for x in tag_files]
        wait_for_success(start_process(COMMANDS[name](data, output)))
        yield [
            name,
            f"{delay / duration:.0%}",
            " ".join(last),
            read_results(output) == read_results(uninterrupted),
        ]


def iter_memory_usage(data: Path, steps: int) -> Iterator[list[Any]]:
    """Yield the resident MB of the trainer and its worker, at each tenth of a default run."""
    output = data / "long"
    options = {"SOLVER.MAX_ITER": steps, "SOLVER.STEPS": [], "SOLVER.BASE_LR": 0.001}
    process = start_process(build_train_net_arguments(data, output, options))
    trainer, next_step = psutil.Process(process.pid), steps // 10
    while process.poll() is None:
        time.sleep(0.1)
        with suppress(OSError, IndexError, ValueError, psutil.Error):  # not begun, or just over
            iteration = json.loads((output / "metrics.json").read_text().splitlines()[-1])[
                "iteration"
            ]
            if iteration + 21 >= next_step:  # the last line but one, while the worker still lives
                workers = sum(child.memory_info().rss for child in trainer.children())
                yield [iteration + 1, trainer.memory_info().rss / 2**20, workers / 2**20]
                next_step += steps // 10
    wait_for_success(process)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", nargs="*", default=list(COMMANDS), choices=list(COMMANDS))
    parser.add_argument("--kills", type=int, default=7, help="for each command")
    parser.add_argument("--steps", type=int, default=5000, help="of the long run; 0 skips it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_shapes(directory / "clear", 20, hazy=False, seed=0)
        write_shapes(directory / "hazy", 20, hazy=True, seed=1)
        rows = [
            row for name in args.commands for row in iter_kill_results(name, directory, args.kills)
        ]
        print(tabulate(rows, ["command", "killed at", "resumed from", "identical"], "github"))
        if args.steps:
            headers = ["step", "trainer MB", "worker MB"]
            print(
                "",
                tabulate(iter_memory_usage(directory, args.steps), headers, "github", ".1f"),
                sep="\n",
            )
    sys.exit(not all(row[-1] for row in rows))
