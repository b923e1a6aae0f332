"""What the tests of `adapt`, `sweep` and `compare` share."""

import json
from pathlib import Path

import torch
from helpers import write_edited_copy
from torch.testing import assert_close

from da_det import DomainAdaptiveTrainer
from da_det.engine import step_timing


def read_weights(path):
    return torch.load(path, weights_only=True)["model"]


def assert_same_weights(first_path, second_path):
    assert_close(read_weights(first_path), read_weights(second_path), atol=0, rtol=0)


def read_json(path):
    return json.loads(Path(path).read_text())


def get_adapted_path(summary):
    """The weights of the adapted model, whether or not it was adopted."""
    return Path(summary["report"]).with_name(summary["models"]["after"]["weights"])


def fix_timings(monkeypatch, step=0.1, image=1.0):
    """Make the plan independent of the speed of this machine."""
    timings = step_timing.Timings(step, image, startup=0.0)
    monkeypatch.setattr(step_timing, "measure_timings", lambda *_: timings)


def call_before_each_step(monkeypatch, callback):
    run_step = DomainAdaptiveTrainer.run_step

    def run_step_after_callback(trainer):
        callback(trainer)
        run_step(trainer)

    monkeypatch.setattr(DomainAdaptiveTrainer, "run_step", run_step_after_callback)


def write_subset(labels, path, start, stop):
    """Write the images `start:stop` of the COCO file `labels` as the dataset `path`."""

    def keep_range(content):
        content["images"] = content["images"][start:stop]
        image_ids = {image["id"] for image in content["images"]}
        content["annotations"] = [x for x in content["annotations"] if x["image_id"] in image_ids]

    return write_edited_copy(labels, path, keep_range)
