#!/usr/bin/env python
"""Time each da-det command on a small and on a larger input. Use an idle machine."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate


class Case(NamedTuple):
    description: str
    arguments: list[object]


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float  # user and system time, with that of child processes
    peak_megabytes: float


_SMALL_SAMPLES = ["DA.SURVEY.IMAGES", 4, "DA.SELECTION.IMAGES", 10, "DA.DIVERGENCE.IMAGES", 4]
_WIDE_BOX_HEAD = ["MODEL.ROI_BOX_HEAD.FC_DIM", 10_000]  # ten times the model's parameters


def write_repeated_dataset(labels_path: Path, num_images: int) -> str:
    """Write a COCO dataset of `num_images` that repeats the one in `labels_path`.

    Returns:
        Its image directory, in the working directory. The labels are that path plus ".json".
    """
    content = json.loads(labels_path.read_text())
    directory = Path(f"{labels_path.stem}_{num_images}")
    directory.mkdir()
    boxes_by_image = defaultdict(list)
    for box in content["annotations"]:
        boxes_by_image[box["image_id"]].append(box)
    images = []
    annotations = []
    for index in range(num_images):
        image = content["images"][index % len(content["images"])]
        (directory / f"{index}.jpg").symlink_to(labels_path.with_suffix("") / image["file_name"])
        images.append(image | {"id": index, "file_name": f"{index}.jpg"})
        annotations += [box | {"image_id": index} for box in boxes_by_image[image["id"]]]
    content |= {"images": images, "annotations": annotations}
    Path(f"{directory}.json").write_text(json.dumps(content))
    return str(directory)


def write_wide_model(config_path: Path) -> str:
    """Write random weights for `config_path` with `_WIDE_BOX_HEAD`, and return their path."""
    from da_det.engine.run import load_config  # PyTorch must not enlarge the measuring process.
    from da_det.models.builder import build_model
    from da_det.models.checkpoint import save_weights

    save_weights(build_model(load_config(config_path, _WIDE_BOX_HEAD)).detector, Path("wide.pth"))
    return "wide.pth"


def build_export_cases(config_path: Path, weights_path: Path) -> list[Case]:
    """Return the exports of the model, and of one with ten times the parameters."""
    model = ["--config", config_path, "--weights", weights_path]
    wide_model = ["--config", config_path, "--weights", write_wide_model(config_path)]
    cases = []
    for output in ("detectron2", "model.onnx"):
        cases.append(Case(output, ["export", *model, "--output", output]))
        arguments = ["export", *wide_model, "--output", f"wide_{output}", *_WIDE_BOX_HEAD]
        cases.append(Case(f"{output}, 10 times the parameters", arguments))
    return cases


def build_cases(data_directory: Path, overrides: list[object]) -> list[Case]:
    """Write the inputs into the working directory, and return the commands to time.

    Args:
        data_directory: the benchmark's data.
        overrides: for the commands that sample their inputs.
    """
    street = data_directory / "street"
    config_path = data_directory / "yardstick.yaml"
    weights_path = street / "source.pth"
    model = ["--config", config_path, "--weights", weights_path]
    cases = [Case("", ["--help"]), Case("", ["demo"])]
    cases += build_export_cases(config_path, weights_path)
    for num_images in (40, 400):
        images = write_repeated_dataset(street / "fog_test.json", num_images)
        size = f"{num_images} images"
        cases.append(Case(size, ["predict", *model, images, "--output", f"predict{num_images}"]))
        cases.append(Case(size, ["evaluate", *model, f"{images}.json"]))
    for factor in (1, 10):
        source = f"{write_repeated_dataset(street / 'day_train.json', 1000 * factor)}.json"
        target = write_repeated_dataset(street / "fog_train.json", 800 * factor)
        cases.append(Case(f"{1000 * factor:,} images", ["check", source]))
        arguments = ["suggest", *model, "--target", target, "--output", f"suggest{factor}"]
        cases.append(Case(f"{800 * factor:,} images", arguments))
        training = [*model, "--teacher", "none", "--steps", 1]
        for command, options, note in [
            ("survey", model, ""),
            ("compare", [weights_path, weights_path, "--config", config_path], ""),
            ("adapt", training, ", 1 step"),
            ("sweep", [*training, "--trials", 2], ", 2 trials of 1 step"),
        ]:
            arguments = [command, *options, "--source", source, "--target", target]
            arguments += ["--output", f"{command}{factor}", *overrides]
            cases.append(Case(f"{1800 * factor:,} images{note}", arguments))

    arguments = ["survey", *model, "--source", street / "day_train.json", "--output", "survey_all"]
    for index in range(10):  # The sizes differ, and with them the samples.
        labels_path = street / ("night_train.json" if index % 2 else "fog_train.json")
        arguments += ["--target", write_repeated_dataset(labels_path, 500 + index)]
    cases.append(Case("10 shifted targets", [*arguments, *overrides]))
    return sorted(cases, key=lambda case: str(case.arguments[0]))


def measure_command(arguments: list[object]) -> Usage:
    """Run `da-det` with `arguments` and an empty cache directory."""
    command = [sys.executable, "-m", "da_det_launcher", *map(str, arguments)]
    start_time = time.perf_counter()
    with Path("log").open("w") as log, tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"XDG_CACHE_HOME": cache_directory}
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(Path("log").read_text())
    seconds = time.perf_counter() - start_time
    return Usage(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that docs/benchmarks.md describes")
    parser.add_argument(
        "--only", default="", help="a regular expression for the command and its input, as printed"
    )
    parser.add_argument(
        "--small-samples",
        action="store_true",
        help="shrink the fixed samples of images, which hide the costs that grow with the input",
    )
    args = parser.parse_args()
    data_directory = args.data.resolve()
    overrides = _SMALL_SAMPLES if args.small_samples else []
    rows = []
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        # In another process, since a child's peak memory starts from that of its parent.
        with ProcessPoolExecutor(1) as executor:
            cases = executor.submit(build_cases, data_directory, overrides).result()
        for case in cases:
            if re.search(args.only, f"{case.arguments[0]} {case.description}"):
                rows.append([case.arguments[0], case.description, *measure_command(case.arguments)])
                print(*rows[-1], file=sys.stderr)
    headers = ["command", "input", "s", "CPU s", "MB"]
    print(tabulate(rows, headers, "github", ["", "", ".1f", ".1f", ".0f"]))


if __name__ == "__main__":
    main()
