#!/usr/bin/env python
"""Adapt a YOLO that Ultralytics trained, and print the share of the gap closed.

Every model is scored by Ultralytics' validator. Results in the output directory are reused.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from time import process_time
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml
from detectron2.engine.hooks import CallbackHook
from torch.utils._pytree import tree_map

from da_det.config import override_config
from da_det.detectors.optimized.precision import has_fast_bfloat16
from da_det.detectors.optimized.speedups import configure_allocator
from da_det.detectors.yolo import import_ultralytics
from da_det.engine.run import train
from da_det.models.config_loading import load_config

OFFLINE_OPTIONS = {"device": "cpu", "workers": 0, "amp": False, "plots": False, "val": False}
SOURCE_BATCH_SIZE = 8
IMAGES_PER_DOMAIN = 2  # in a step of `adapt` on a CPU


class Shift(NamedTuple):
    source: str
    target: str
    image_size: int
    source_epochs: int
    steps: int


SHIFTS = {
    "blood": Shift("blood/pbc", "blood/raabin", 160, 10, 400),
    "farm": Shift("farm/ground", "farm/drone", 256, 8, 600),
}


def write_dataset(data_directory: Path, domain: str, output_directory: Path) -> Path:
    """Convert the COCO files of `domain` to Ultralytics' layout, and return its data.yaml."""
    root = output_directory / domain.replace("/", "_")
    if (root / "data.yaml").exists():
        return root / "data.yaml"
    for split in ("train", "test"):
        content = json.loads((data_directory / f"{domain}_{split}.json").read_text())
        names = {category["id"]: category["name"] for category in content["categories"]}
        annotations = defaultdict(list)
        for annotation in content["annotations"]:
            if not annotation.get("iscrowd"):
                annotations[annotation["image_id"]].append(annotation)
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True, exist_ok=True)
        for image in content["images"]:
            path = data_directory / f"{domain}_{split}" / Path(image["file_name"]).name
            shutil.copyfile(path, root / "images" / split / path.name)
            rows = []
            for annotation in annotations[image["id"]]:
                x, y, width, height = annotation["bbox"]
                rows.append(
                    f"{list(names).index(annotation['category_id'])} "
                    f"{(x + width / 2) / image['width']} {(y + height / 2) / image['height']} "
                    f"{width / image['width']} {height / image['height']}\n"
                )
            (root / "labels" / split / f"{path.stem}.txt").write_text("".join(rows))
    splits = {"path": str(root), "train": "images/train", "val": "images/test"}
    (root / "data.yaml").write_text(yaml.safe_dump(splits | {"names": list(names.values())}))
    return root / "data.yaml"


def load_model(path: str | Path) -> Any:
    """Return Ultralytics' `YOLO` for `path`. It runs on one thread, which it would override."""
    model = import_ultralytics().YOLO(str(path))
    for event in ("on_train_start", "on_val_start"):
        model.add_callback(event, lambda _: torch.set_num_threads(1))
    return model


def enable_bfloat16(trainer: Any) -> None:
    """Run the layers of the `trainer`'s model in bfloat16, to shorten training on a CPU."""
    model = trainer.model.to(memory_format=torch.channels_last)
    compute_loss = model.loss

    def compute_mixed_precision_loss(batch: dict[str, Any]) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            outputs = model(batch["img"])
        return compute_loss(batch, tree_map(torch.Tensor.float, outputs))

    model.loss = compute_mixed_precision_loss


def train_with_ultralytics(
    start: str | Path, dataset: Path, directory: Path, image_size: int, epochs: int
) -> Path:
    """Run Ultralytics' trainer from the model `start`, and return its final checkpoint."""
    checkpoint = directory / "weights/last.pt"
    if (directory / "finished").exists():
        return checkpoint
    model = load_model(start)
    if has_fast_bfloat16():
        model.add_callback("on_train_start", enable_bfloat16)
    model.train(
        data=str(dataset),
        project=str(directory.parent),
        name=directory.name,
        exist_ok=True,
        imgsz=image_size,
        epochs=epochs,
        batch=SOURCE_BATCH_SIZE,
        nbs=SOURCE_BATCH_SIZE,
        warmup_epochs=1,
        mosaic=0.0,  # it slows the convergence of so short a run
        deterministic=False,
        **OFFLINE_OPTIONS,
    )
    (directory / "finished").touch()
    return checkpoint


def adapt_model(start: Path, source: Path, target: Path, directory: Path, flags: list[str]) -> Path:
    """Run `da-det adapt` without target labels, and return the adapted model's checkpoint."""
    if not (directory / "summary.json").exists():
        command = [sys.executable, "-m", "da_det", "adapt", "--model", str(start)]
        command += ["--source", str(source), "--target", str(target.parent / "images/train")]
        subprocess.run([*command, "--output", str(directory), *flags], check=True)
    summary = json.loads((directory / "summary.json").read_text())
    return directory / (summary["candidate"] or "model.pt")


def compute_ap50(checkpoint: Path, dataset: Path) -> float:
    """Return the AP50 of `checkpoint` on the test split of `dataset`, by Ultralytics' validator."""
    result_path = checkpoint.with_suffix(f".{dataset.parent.name}.json")
    if not result_path.exists():
        metrics = load_model(checkpoint).val(
            data=str(dataset), project=str(checkpoint.parent), device="cpu", plots=False
        )
        result_path.write_text(json.dumps({"AP50": 100 * metrics.box.map50}))
    return json.loads(result_path.read_text())["AP50"]


def measure_step_costs(start: Path, source: Path, run_directory: Path, image_size: int) -> None:
    """Print the median CPU time of a step, with data loading, of Ultralytics and of `adapt`.

    Both train on 4 images a step. Ultralytics has its default settings, and `adapt` those of the
    run in `run_directory`, with pseudo-labels from the first step.
    """
    library_times: list[float] = []
    own_times: list[float] = []
    with tempfile.TemporaryDirectory() as directory:
        model = load_model(start)
        model.add_callback("on_train_batch_end", lambda _: library_times.append(process_time()))
        model.train(
            data=str(source),
            project=directory,
            imgsz=image_size,
            epochs=1,
            fraction=0.3,
            batch=2 * IMAGES_PER_DOMAIN,
            **OFFLINE_OPTIONS,
        )
        settings = {"OUTPUT_DIR": f"{directory}/adaptation", "DA.MEAN_TEACHER.BURN_IN": 0.0}
        settings |= {"SOLVER.MAX_ITER": len(library_times), "SOLVER.STEPS": []}
        settings |= {"DA.SELECTION.PERIOD": 0, "DA.DIVERGENCE.PERIOD": 0}
        cfg = override_config(load_config(run_directory / "adaptation/config.yaml"), settings)
        train(cfg, hooks=[CallbackHook(after_step=lambda _: own_times.append(process_time()))])
    library_cost = np.median(np.diff(library_times))
    own_cost = np.median(np.diff(own_times))
    print(
        f"CPU seconds a step: Ultralytics {library_cost:.3f}, adapt {own_cost:.3f}. "
        f"Ratio: {own_cost / library_cost:.2f}",
        flush=True,
    )


def run_shift(name: str, args: argparse.Namespace) -> None:
    """Print the target's AP50 of the starting, adapted, source-only and oracle models."""
    shift = SHIFTS[name]
    directory = args.output.resolve()
    source = write_dataset(args.data, shift.source, directory)
    target = write_dataset(args.data, shift.target, directory)
    start = train_with_ultralytics(
        args.model, source, directory / f"{name}_start", shift.image_size, shift.source_epochs
    )
    checkpoints = {"start": start}
    flags = ["--steps", str(shift.steps), "--teacher", args.teacher, *args.set]
    adapted_directory = directory / "_".join([name, "adapted", args.teacher, *args.set])
    checkpoints["adapted"] = adapt_model(start, source, target, adapted_directory, flags)
    # Both references train on as many labelled images as `adapt` does.
    for reference, dataset in (("source_only", source), ("oracle", target)):
        num_images = len(list((dataset.parent / "images/train").iterdir()))
        epochs = math.ceil(shift.steps * IMAGES_PER_DOMAIN / num_images)
        checkpoints[reference] = train_with_ultralytics(
            start, dataset, directory / f"{name}_{reference}", shift.image_size, epochs
        )
    scores = {model: compute_ap50(path, target) for model, path in checkpoints.items()}
    gap = scores["oracle"] - scores["source_only"]
    share = (scores["adapted"] - scores["source_only"]) / gap
    columns = ", ".join(f"{model} {score:.1f}" for model, score in scores.items())
    print(f"{name}: AP50 of {columns}. Gap closed: {share:.0%}", flush=True)
    if args.step_cost:
        measure_step_costs(start, source, adapted_directory, shift.image_size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that docs/benchmarks.md describes")
    parser.add_argument("--shifts", nargs="+", default=list(SHIFTS), choices=SHIFTS)
    parser.add_argument("--model", default="yolov8n.yaml", help="a YAML file of Ultralytics")
    parser.add_argument("--teacher", default="foundation", choices=["foundation", "none"])
    parser.add_argument("--output", type=Path, default=Path("output/yolo"))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE", help="overrides")
    parser.add_argument("--step-cost", action="store_true", help="also time a training step")
    arguments = parser.parse_args()
    configure_allocator()
    for shift_name in arguments.shifts:
        run_shift(shift_name, arguments)
