"""The settings that a sweep tries."""

import itertools
import random
from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode

from da_det.config import flatten_config, is_source_free, override_config
from da_det.data.batches.batch_size import split_batch
from da_det.engine.step import check_accumulation_steps
from da_det.errors import SetupError
from da_det.models.builder import build_model
from da_det.models.model_spec import Settings
from da_det.planning.teacher_choice import get_teacher_settings
from da_det.utils.paths import PathLike

SearchSpace = Mapping[str, Sequence[Any]]
"""The values to try for each config key. "lambda" stands for each method's LAMBDA or WEIGHT."""

_DEFAULT_FACTORS = (1, 1 / 3, 3)
# All trials must be scored in the same way and at the same steps.
_UNSEARCHABLE_KEYS = ("DA.SELECTION", "DATASETS", "SOLVER.MAX_ITER", "MODEL.WEIGHTS", "OUTPUT_DIR")


def list_trials(
    cfg: CfgNode,
    search: SearchSpace | None,
    max_combinations: int,
    seeds: Sequence[int] = (),
    teacher: PathLike | None = None,
) -> list[Settings]:
    """Return the settings of each trial. Each is checked now, so that none fails hours later.

    Args:
        cfg: the config of the initial model.
        search: by default, lambda and the learning rate at 1, 1/3 and 3 times their values.
        max_combinations: if `search` has more combinations, a fixed random sample is tried.
        seeds: if any, each combination is repeated with each as its "SEED".
        teacher: the `--teacher` of every trial.
    """
    if max_combinations < 1:
        raise SetupError(f"--trials must be at least 1; got {max_combinations}.")
    if len(set(seeds)) < len(seeds) or any(seed < 0 for seed in seeds):
        raise SetupError(f"--seeds must be distinct integers of at least 0; got {list(seeds)}.")
    if seeds and "SEED" in (search or ()):
        raise SetupError("Give the seeds either by --seeds or by --search SEED=..., not by both.")

    axes = [_build_axis(*item) for item in search.items()] if search else _build_default_axes(cfg)
    grid = [_merge_settings(parts) for parts in itertools.product(*axes)]
    indices = random.Random(0).sample(range(len(grid)), min(max_combinations, len(grid)))
    combinations = [grid[index] for index in sorted(indices)]
    for combination in combinations:
        try:
            _check_trainable(
                override_config(cfg, resolve_trial_settings(cfg, combination, teacher))
            )
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise SetupError(f"Cannot try {combination}: {error}") from error
    if not seeds:
        return combinations
    return [combination | {"SEED": seed} for combination in combinations for seed in seeds]


def resolve_trial_settings(
    cfg: CfgNode, trial: Settings, teacher: PathLike | None = None
) -> Settings:
    """Return the config values with which one of `list_trials` changes `cfg`."""
    current_values = flatten_config(cfg)
    settings = {key: value for key, value in trial.items() if key != "lambda"}
    for key, value in settings.items():
        if type(value) is int and type(current_values.get(key)) is float:
            settings[key] = float(value)  # yacs rejects an int where the default is a float
    if "DA.METHODS" in settings:
        settings |= get_teacher_settings(override_config(cfg, settings), teacher)
    if "lambda" in trial:
        trial_cfg = override_config(cfg, settings)
        weight_keys = _find_loss_weight_keys(trial_cfg)
        if not weight_keys:
            raise SetupError(f"none of {trial_cfg.DA.METHODS} has a lambda.")
        settings |= dict.fromkeys(weight_keys, float(trial["lambda"]))
    return settings


def _merge_settings(parts: Sequence[Settings]) -> Settings:
    return {key: value for part in parts for key, value in part.items()}


def _build_axis(key: str, values: Sequence[Any]) -> list[Settings]:
    if not values or key.startswith(_UNSEARCHABLE_KEYS):
        raise SetupError(
            f"Cannot search {key}. Give values for a key that changes only the training."
        )
    return [{key: value} for value in values]


def _build_default_axes(cfg: CfgNode) -> list[list[Settings]]:
    current_values = flatten_config(cfg)
    axes = []
    for keys in (_find_loss_weight_keys(cfg), ["SOLVER.BASE_LR"]):
        axis = [
            {key: float(f"{factor * current_values[key]:.3g}") for key in keys}
            for factor in _DEFAULT_FACTORS
        ]
        if keys:
            axes.append(axis)
    return axes


def _find_loss_weight_keys(cfg: CfgNode) -> list[str]:
    """Return the key of each method's LAMBDA, or else of its WEIGHT."""
    keys = []
    for method in cfg.DA.METHODS:
        node = cfg.DA.get(method.upper(), {})
        names = [name for name in ("LAMBDA", "WEIGHT") if name in node]
        if names:
            keys.append(f"DA.{method.upper()}.{names[0]}")
    return keys


def _check_trainable(cfg: CfgNode) -> None:
    build_model(cfg)
    has_source = not is_source_free(cfg)
    batch_sizes = split_batch(cfg.SOLVER.IMS_PER_BATCH, cfg.DA.BATCH_RATIO, has_source, True)
    check_accumulation_steps(cfg.DA.ACCUMULATE, *batch_sizes)
