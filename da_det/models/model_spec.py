"""`ModelSpec`, and resolving one from the ways in which a user names a model."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode

from da_det.config import override_config
from da_det.detectors import find_checkpoint_family
from da_det.errors import SetupError
from da_det.models.checkpoint import read_checkpoint
from da_det.models.class_names import apply_class_names, apply_training_class_names
from da_det.models.config_loading import find_detector_family, load_config
from da_det.models.plugins import get_registered_components
from da_det.utils.paths import PathLike, as_list

Settings = dict[str, Any]
"""Config values by their dotted keys."""

_DEPLOYMENT_KEYS = ("MODEL.DEVICE", "DATASETS.TRAIN", "DATASETS.TEST")
# Keys of `DA` that a delivered checkpoint stores, because an unmodified Detectron2 config cannot.
_PREPROCESSING_KEYS = ("WINDOW", "FITTED_WINDOW", "TILE", "CLASS_MAP")


@dataclass(frozen=True)
class ModelSpec:
    """Everything that is needed to build, load and deploy one model."""

    config: CfgNode
    """Frozen. It has the weights, the class names and the preprocessing."""
    score_thresholds: Mapping[str, float] = field(default_factory=dict)
    """By class name. A class without an entry keeps the threshold of the config."""
    deployment_settings: Settings = field(default_factory=dict)
    """The device and the registered datasets of the user's config file, for exported configs."""
    user_overrides: Settings = field(default_factory=dict)
    """The user's `KEY VALUE` pairs, which take precedence over every planned setting."""
    imports: Sequence[PathLike] = ()
    """The modules that register its components."""

    @property
    def weights(self) -> str:
        """The path, URL or published name of the weights."""
        return self.config.MODEL.WEIGHTS

    @property
    def class_names(self) -> list[str]:
        """The class names in the model's order, or an empty list if they are unknown."""
        return list(self.config.DA.CLASSES)

    def apply_settings(self, settings: Mapping[str, Any]) -> "ModelSpec":
        """Return a copy whose config has `settings`, except where the user has overridden them."""
        allowed = {key: value for key, value in settings.items() if key not in self.user_overrides}
        return replace(self, config=override_config(self.config, allowed))

    def add_overrides(self, overrides: Mapping[str, Any]) -> "ModelSpec":
        """Return a copy with `overrides`, which count as the user's own."""
        user_overrides = self.user_overrides | dict(overrides)
        cfg = override_config(self.config, overrides)
        return replace(self, config=cfg, user_overrides=user_overrides)

    def replace_weights(self, path: PathLike) -> "ModelSpec":
        """Return a copy with the trained weights in `path`, to which no threshold applies yet."""
        settings = {"MODEL.WEIGHTS": str(path), "DA.NEW_CLASS_LAYERS": False}
        return replace(self, config=override_config(self.config, settings), score_thresholds={})

    def read_training_fingerprints(self) -> list[str]:
        """Return the fingerprints of the labelled images on which the weights have trained."""
        return read_checkpoint(self.weights).get("labelled_digests", [])

    def get_checkpoint_metadata(self) -> dict[str, Any]:
        """Return the entries of a delivered checkpoint that `resolve_model` reads back."""
        preprocessing = {key: self.config.DA[key] for key in _PREPROCESSING_KEYS}
        # A pair that renames one of the model's own classes was meant for one dataset only.
        preprocessing["CLASS_MAP"] = [
            list(pair) for pair in self.config.DA.CLASS_MAP if pair[0] not in self.class_names
        ]
        return {
            "remembered": {key: value for key, value in preprocessing.items() if value},
            "score_thresholds": dict(self.score_thresholds),
        }


def resolve_model(
    model: PathLike | None = None,
    *,
    config: PathLike | None = None,
    weights: PathLike | None = None,
    classes: Sequence[str] = (),
    imports: Sequence[PathLike] = (),
    overrides: Sequence[Any] = (),
    tile: int | None = None,
    use_training_classes: bool = True,
) -> ModelSpec:
    """Resolve the model arguments of a command, without building the model.

    Args:
        model: a run directory, a checkpoint in one, or a model that a detector family opens.
        config: any argument of `load_config`. It replaces the config of `model`.
        weights: a checkpoint. It replaces the weights of `model` or `config`.
        classes: the class names in the model's order, for weights that store none.
        imports: modules or .py files that register components and config keys.
        overrides: KEY, VALUE, KEY, VALUE, ...
        tile: the value of `DA.TILE`.
        use_training_classes: if nothing else names the classes, read the config's
            `DATASETS.TRAIN` for them.
    """
    config, weights = _locate_model_files(model, config, weights)
    imports = as_list(imports)
    if tile is not None:
        overrides = [*overrides, "DA.TILE", tile]
    cfg = load_config(config, overrides, imports)
    user_overrides = dict(zip(overrides[::2], overrides[1::2], strict=True))
    deployment_settings = _read_deployment_settings(cfg, config, user_overrides, imports)

    settings: Settings = {}
    weights = weights or _find_run_weights(cfg.MODEL.WEIGHTS, Path(config).expanduser())
    if weights:
        settings |= {"MODEL.WEIGHTS": str(weights), "DA.NEW_CLASS_LAYERS": False}
    if not torch.cuda.is_available() and cfg.MODEL.DEVICE.startswith("cuda"):
        settings["MODEL.DEVICE"] = "cpu"
    spec = ModelSpec(cfg, {}, deployment_settings, user_overrides, imports).apply_settings(settings)
    get_registered_components(spec.config)  # raises if the config names an unregistered one

    spec = _restore_checkpoint_metadata(spec, as_list(classes))
    if use_training_classes:
        spec = replace(spec, config=apply_training_class_names(spec.config))
    return spec


def defines_model(weights: PathLike | None) -> bool:
    """Return whether `weights` needs no config, as is true of an Ultralytics checkpoint."""
    return bool(weights and find_checkpoint_family(os.path.expanduser(weights)))


def _locate_model_files(
    model: PathLike | None, config: PathLike | None, weights: PathLike | None
) -> tuple[PathLike, PathLike | None]:
    """Return the config and the weights that the arguments of `resolve_model` name."""
    if model is None:
        if config is None and defines_model(weights):
            config = weights
        if config is None:
            raise SetupError("Name a model: a run directory by --model, or --config and --weights.")
        return config, weights
    path = Path(model).expanduser()
    if defines_model(path):
        return config or path, weights or (path if config else None)
    if not (path / "config.yaml").is_file() and find_detector_family(str(model)):
        return config or model, weights

    if path.is_file():
        directory = path.parent
        weights = weights or path
    else:
        directory = path
        checkpoints = [path / "model.pth", path / "model_final.pth"]
        weights = weights or next(filter(Path.is_file, checkpoints), None)
    if weights is None:
        raise SetupError(
            f"{model} is not the directory of a finished run: it has no model.pth or "
            "model_final.pth. Finish the run by repeating its command, correct the path, or name "
            "the files by --config and --weights."
        )
    if not config and not (directory / "config.yaml").exists():
        raise SetupError(f"{model} has no config.yaml with it. Name one by --config and --weights.")
    return config or directory / "config.yaml", weights


def _find_run_weights(configured_weights: str, config_path: Path) -> Path | None:
    """Return the model.pth beside `config_path`, if that is the file that the config refers to.

    The config of a run or an export describes the model.pth in its directory, wherever that was
    copied. Any other config keeps the weights that it names, if they exist.
    """
    neighbour = config_path.with_name("model.pth") if config_path.name else None
    if Path(configured_weights).name != "model.pth" or not (neighbour and neighbour.is_file()):
        return None
    is_delivered = config_path.name == "config.yaml" and neighbour.with_name("classes.txt").exists()
    if is_delivered or not ("://" in configured_weights or Path(configured_weights).exists()):
        return neighbour
    return None


def _read_deployment_settings(
    cfg: CfgNode, config: PathLike, user_overrides: Settings, imports: Sequence[PathLike]
) -> Settings:
    """Return the values of `_DEPLOYMENT_KEYS` in the file `config`, without private paths."""
    if user_overrides.keys() & _DEPLOYMENT_KEYS:
        pairs = [pair for pair in user_overrides.items() if pair[0] not in _DEPLOYMENT_KEYS]
        cfg = load_config(config, [token for pair in pairs for token in pair], imports)
    settings = {"MODEL.DEVICE": cfg.MODEL.DEVICE}
    for key in ("TRAIN", "TEST"):
        registered_names = [name for name in cfg.DATASETS[key] if re.fullmatch(r"[\w-]+", name)]
        settings[f"DATASETS.{key}"] = registered_names
    return settings


def _restore_checkpoint_metadata(spec: ModelSpec, class_names: Sequence[str]) -> ModelSpec:
    """Return `spec` with the class names, preprocessing and thresholds that its weights store."""
    checkpoint = {}
    if not spec.config.DA.NEW_CLASS_LAYERS:
        with suppress(SetupError):  # loading the model reports what is wrong with the file
            checkpoint = read_checkpoint(spec.weights)
    cfg = apply_class_names(spec.config, class_names, checkpoint.get("classes", ()))
    spec = replace(spec, config=cfg, score_thresholds=checkpoint.get("score_thresholds", {}))
    preprocessing = {
        f"DA.{key}": value
        for key, value in checkpoint.get("remembered", {}).items()
        if key in _PREPROCESSING_KEYS and cfg.DA[key] in (None, (), [])
    }
    return spec.apply_settings(preprocessing)
