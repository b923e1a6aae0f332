"""Create 0.4.0.tar.xz: the docs and examples of release 0.4.0, and runs that its code wrote.

    mkdir /tmp/release && git archive 066dbe6 | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release python tests/released/make_archive.py

This script imports that release, not the working tree. Its version at 066dbe6 created
0.3.0.tar.xz. Runs store absolute paths, so they are created in `WORKING_DIRECTORY`, which
conftest.py replaces when it restores them.
"""

import hashlib
import json
import os
import runpy
import shutil
import signal
import sys
import tarfile
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from detectron2.engine import TrainerBase

import da_det
from da_det.engine.run import load_config

# By name, so that refactoring tools do not rewrite these paths of release 0.4.0.
write_shapes = import_module("da_det.data.images.synthetic").write_shapes
TrainingInterrupted = vars(import_module("da_det.errors"))["Stopped"]

RELEASE_DIRECTORY = Path(da_det.__file__).parents[1]
ARCHIVE_DIRECTORY = Path(__file__).resolve().parent
WORKING_DIRECTORY = Path("/tmp/da_det_release")
COPIED_PATTERNS = ["README.md", "*/README.md", "docs/*.md", "examples/*.py", "tools/train_net.py"]


def copy_release_files():
    for pattern in COPIED_PATTERNS:
        for path in RELEASE_DIRECTORY.glob(pattern):
            destination = path.relative_to(RELEASE_DIRECTORY)
            destination.parent.mkdir(exist_ok=True)
            shutil.copy(path, destination)


def write_initial_model():
    """Reuse the small detector of 0.3.0.tar.xz, with the default methods of 0.4.0."""
    with tarfile.open(ARCHIVE_DIRECTORY / "0.3.0.tar.xz") as archive:
        archive.extractall(members=["your.yaml", "your.pth"], filter="data")
    cfg = load_config("your.yaml", ["DA.SURVEY.IMAGES", 4])
    cfg.defrost()
    default_cfg = load_config()
    cfg.DA.METHODS = default_cfg.DA.METHODS
    cfg.DA.MEAN_TEACHER = default_cfg.DA.MEAN_TEACHER
    Path("your.yaml").write_text(cfg.dump())


def read_coco_file(name, first_image_id):
    """Return data/`name`.json with file names that are relative to data/."""
    dataset = json.loads(Path(f"data/{name}.json").read_text())
    for image in dataset["images"]:
        image["file_name"] = f"{name}/{image['file_name']}"
        image["id"] += first_image_id
    for annotation in dataset["annotations"]:
        annotation["image_id"] += first_image_id
        annotation["id"] += 10 * first_image_id
        del annotation["segmentation"]
    return dataset


def write_datasets():
    image_counts = {"source": 8, "new_site": 18, "labelled": 3}
    # Seeds start at 1 because the initial model was trained on the images of seed 0.
    for seed, (name, image_count) in enumerate(image_counts.items(), start=1):
        write_shapes(Path("data", name), image_count, hazy=name != "source", seed=seed)
    shutil.copy("data/new_site/00001.png", "data/new_site/0.png")
    source = read_coco_file("source", first_image_id=0)
    target = read_coco_file("new_site", first_image_id=100)
    Path("data/new_site.json").unlink()

    # The external teacher predicts the annotations, so that it outscores the initial model.
    extra_image = {"id": 100, "file_name": "new_site/0.png", "width": 64, "height": 64}
    predictions = source | {
        "images": [*source["images"], *target["images"], extra_image],
        "annotations": [x | {"score": 0.95} for x in source["annotations"] + target["annotations"]],
    }
    Path("teacher.json").write_text(json.dumps(predictions))

    # If the source lacks a class, `keep_classes` stores a copy of the initial model.
    source["annotations"] = [x for x in source["annotations"] if x["category_id"] != 3]
    Path("data/two_classes.json").write_text(json.dumps(source))


def run_train_net(output, overrides):
    sys.argv[1:] = ["--config-file", "your.yaml", *overrides, "OUTPUT_DIR", str(output)]
    runpy.run_path("tools/train_net.py", run_name="__main__")


def run_command(command, arguments, output):
    function = run_train_net if command == "train_net" else getattr(da_det, command)
    function(output=output, **arguments)


@contextmanager
def call_before(method_name, callback):
    """Call `callback(trainer)` before the method `method_name` of every trainer."""
    original_method = getattr(TrainerBase, method_name)

    def call_both(trainer):
        callback(trainer)
        original_method(trainer)

    with patch.object(TrainerBase, method_name, call_both):
        yield


def send_sigterm(stage_directory, trainer):
    """Stop the stage in `stage_directory` before its last step."""
    is_stage = Path(trainer.cfg.OUTPUT_DIR).resolve() == stage_directory.resolve()
    if is_stage and trainer.iter == trainer.max_iter - 2:
        signal.raise_signal(signal.SIGTERM)


def zero_large_parameters(trainer):
    """The instance discriminators have megabytes of weights, which compress only as zeros."""
    for parameter in trainer.model.parameters():
        if parameter.numel() > 10_000:
            parameter.data.zero_()


def write_runs():
    """Write the runs, and commands.json, from which the tests repeat their commands."""
    overrides = ["MODEL.WEIGHTS", "your.pth", "DATASETS.TARGET", "['data/new_site']"]
    overrides += ["DATASETS.TRAIN", "['data/source.json']"]
    methods = [*load_config().DA.METHODS, "outside_teacher"]
    teacher_overrides = ["DA.METHODS", str(methods), "DA.OUTSIDE_TEACHER.MODEL", "teacher.json"]
    arguments = {"config": "your.yaml", "weights": "your.pth", "steps": 4}
    arguments |= {"source": "data/source.json", "target": "data/new_site"}
    adapt_arguments = arguments | {
        "source": "data/two_classes.json",
        "classes": ["disc", "square", "triangle"],
        "labelled": "data/labelled.json",
        "teacher": "teacher.json",
    }
    commands = {
        "train_net": {"overrides": overrides + teacher_overrides},
        "adapt": adapt_arguments,
        "sweep": arguments | {"search": {"lambda": [0.25, 1]}},
    }
    Path("commands.json").write_text(json.dumps(commands))
    for command, command_arguments in commands.items():
        run_command(command, command_arguments, f"finished/{command}")

    for name, command, stage in [
        ("train_net", "train_net", "."),
        ("adapt", "adapt", "adaptation"),
        ("fold", "adapt", "folds/2"),
        ("sweep", "sweep", "trials/2"),
    ]:
        callback = partial(send_sigterm, Path("stopped", name, stage))
        with call_before("before_step", callback), suppress(TrainingInterrupted):
            run_command(command, commands[command], f"stopped/{name}")

    with call_before("before_train", zero_large_parameters):
        overrides += ["DA.METHODS", "['da_faster', 'maf', 'translator']"]
        run_train_net("finished/adversarial", overrides)


def write_predictions():
    for run_directory in Path("finished").iterdir():
        da_det.predict(
            run_directory,
            images="data/labelled",
            output=f"predicted/{run_directory.name}",
            draw=False,
            overrides=["DA.BFLOAT16", False],
        )


def write_archive():
    # Logs are excluded because they describe the machine.
    paths = [x for x in Path().rglob("*") if not x.name.startswith(("log.txt", "events.out"))]
    with tarfile.open(ARCHIVE_DIRECTORY / "0.4.0.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(filter(Path.is_file, paths)):
            member = tarfile.TarInfo(str(path))
            member.size = path.stat().st_size
            with path.open("rb") as stream:
                archive.addfile(member, stream)


def main():
    WORKING_DIRECTORY.mkdir()
    os.chdir(WORKING_DIRECTORY)
    copy_release_files()
    write_initial_model()
    write_datasets()
    with patch.object(hashlib, "sha256", wraps=hashlib.sha256) as sha256:
        write_runs()
    # plan.json has digests of texts with absolute paths, which conftest.py must compute again.
    hash_inputs = {call.args[0] for call in sha256.call_args_list if call.args}
    texts = [x.decode() for x in hash_inputs if bytes(WORKING_DIRECTORY) in bytes(x)]
    Path("hashed.json").write_text(json.dumps(sorted(texts)))
    write_predictions()
    write_archive()
    shutil.rmtree(WORKING_DIRECTORY)


if __name__ == "__main__":
    main()
