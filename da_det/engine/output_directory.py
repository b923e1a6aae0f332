"""A run's output directory: its lock, and the config changes that a resume permits."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from da_det.config import flatten_config
from da_det.engine.jobs import get_local_path_keys
from da_det.errors import SetupError
from da_det.utils.directory_lock import lock_directory
from da_det.utils.files import write_file

HARDWARE_KEYS = (
    "MODEL.DEVICE",
    "SOLVER.AMP.",
    "DATALOADER.NUM_WORKERS",
    "CUDNN_BENCHMARK",
    "DA.ACCUMULATE",
    "DA.SPEEDUPS",
    "DA.BFLOAT16",
)
"""The prefixes of the config keys that adapt a run to its hardware."""

RESUME_MUTABLE_KEYS = (
    *HARDWARE_KEYS,
    # The length of the run.
    "SOLVER.MAX_ITER",
    "SOLVER.STEPS",
    "SOLVER.CHECKPOINT_PERIOD",
    # Its location and initial weights.
    "OUTPUT_DIR",
    "MODEL.WEIGHTS",
    "DA.NEW_CLASS_LAYERS",
    "DA.RELABELLED",
    "DA.DEFINITION",
    # What it measures.
    "DATASETS.TEST",
    "TEST.",
    "VIS_PERIOD",
    "DA.PROTOCOLS",
    "DA.DIVERGENCE.",
    "DA.SELECTION.PERIOD",
)
"""The prefixes of the config keys that may change when a run resumes."""

_CHECKPOINT_NAME = re.compile(r"model_(\d{7}|final|best|start|adapted|before_divergence)\.pth")


@contextmanager
def lock_output_directory(output_directory: str | Path, resume: bool = True) -> Iterator[None]:
    """Exclude other runs from a directory. Calls nest, and all processes of a run make them.

    Args:
        output_directory: the directory, which the main process locks.
        resume: if False, raise `SetupError` if the directory holds checkpoints.
    """
    with ExitStack() as stack:
        message = ""
        if comm.is_main_process():
            try:
                stack.enter_context(lock_directory(output_directory))
            except SetupError as error:
                message = str(error)
            else:
                if not resume and Path(output_directory, "last_checkpoint").exists():
                    message = (
                        f"{output_directory} holds the checkpoints of an earlier run. Pass "
                        "--resume to continue it, or choose another OUTPUT_DIR."
                    )
        message = comm.all_gather(message)[0]
        if message:
            raise SetupError(message)
        yield


def check_initial_weights_not_overwritten(cfg: CfgNode) -> None:
    """Raise `SetupError` if the run of `cfg` would write a checkpoint over its `MODEL.WEIGHTS`."""
    path = Path(cfg.MODEL.WEIGHTS).resolve()
    if path.parent == Path(cfg.OUTPUT_DIR).resolve() and _CHECKPOINT_NAME.fullmatch(path.name):
        raise SetupError(
            f"This run would replace its own MODEL.WEIGHTS, {path}. Choose another OUTPUT_DIR."
        )


def write_run_config(cfg: CfgNode) -> None:
    """Write `cfg` to config.yaml in its `OUTPUT_DIR`."""
    write_file(Path(cfg.OUTPUT_DIR, "config.yaml"), cfg.dump())


def truncate_metrics(output_directory: str | Path, start_iter: int) -> None:
    """Remove the lines from iteration `start_iter` on from metrics.json in `output_directory`."""
    path = Path(output_directory, "metrics.json")
    if not path.exists():
        return
    num_bytes = 0
    with path.open("rb") as lines, suppress(ValueError):
        for line in lines:
            if not line.endswith(b"\n") or json.loads(line)["iteration"] >= start_iter:
                break
            num_bytes += len(line)
    os.truncate(path, num_bytes)  # in place, since the JSON writer has it open


def find_config_differences(cfg: CfgNode, saved_settings: dict[str, Any]) -> list[str]:
    """Describe each config change that a resume does not permit.

    Args:
        cfg: the current config.
        saved_settings: the run's `flatten_config`. Keys that only one of the two has are ignored.
    """
    mutable_keys = (*RESUME_MUTABLE_KEYS, *get_local_path_keys(excluded_methods=cfg.DA.METHODS))
    return [
        f"{key} was {_format_value(saved_settings[key])} and is {_format_value(value)}"
        for key, value in flatten_config(cfg).items()
        if saved_settings.get(key, value) != value and not key.startswith(mutable_keys)
    ]


def _format_value(value: Any) -> str:
    return "empty" if value == "" else str(value)


def check_resume_config(cfg: CfgNode, saved_settings: dict[str, Any]) -> None:
    """Raise `SetupError` if `find_config_differences(cfg, saved_settings)` finds any."""
    differences = find_config_differences(cfg, saved_settings)
    if differences:
        raise SetupError(
            f"Cannot resume the run in {cfg.OUTPUT_DIR}: {'; '.join(differences)}. Resume with its "
            "config.yaml, or name its checkpoint in MODEL.WEIGHTS of a new OUTPUT_DIR."
        )
