"""Checkpoints that unmodified Detectron2 loads, written atomically."""

import logging
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils.file_io import PathManager
from detectron2.utils.logger import log_first_n
from torch.utils._pytree import tree_map_only

from da_det.config import get_head_key
from da_det.detectors import Detector, find_checkpoint_family, get_detector
from da_det.domain_shift.types import Survey
from da_det.errors import SetupError
from da_det.methods import METHODS
from da_det.models.adaptation import (
    METHODS_PREFIX,
    TrainingState,
    get_adaptation,
    restore_extra_state,
)
from da_det.models.adaptive_model import get_evaluation_state_dict
from da_det.utils.files import atomic_write, write_file
from da_det.utils.unpickle import read_weights_file

FORMAT_VERSION = 1


def find_last_checkpoint(output_directory: str) -> str:
    """Return the checkpoint from which the run in `output_directory` resumes, or "".

    If the last checkpoint is missing or truncated, return the latest complete one.
    """
    tag_path = Path(output_directory, "last_checkpoint")
    if not tag_path.exists():
        return ""
    last_path = Path(output_directory, tag_path.read_text().strip())
    earlier_paths = sorted(Path(output_directory).glob("model_[0-9]*.pth"), reverse=True)
    path = next(filter(zipfile.is_zipfile, [last_path, *earlier_paths]), last_path)
    if path != last_path:
        message = f"{last_path} is missing or truncated. Using {path.name}."
        log_first_n(logging.WARNING, message, name=f"detectron2.{__name__}", key="message")
    return str(path)


def read_checkpoint(path: str) -> dict[str, Any]:
    """Return the content of the weights file or URL `path`, or {} if there is no such file."""
    if "://" in path:
        path = PathManager.get_local_path(path.split("?")[0])
    if not os.path.isfile(path):
        return {}
    family = find_checkpoint_family(path)
    content = family.read_library_checkpoint(path) if family else read_weights_file(path)
    version = content.get("format_version", FORMAT_VERSION)
    if version not in range(FORMAT_VERSION + 1):
        raise SetupError(
            f"{path} has format version {version}, and this da_det reads up to version "
            f"{FORMAT_VERSION}. Upgrade da_det."
        )
    return content


def save_weights(
    detector: Detector, path: Path, weights: dict[str, Any] | None = None, **extra: Any
) -> None:
    """Write a checkpoint with a detector's weights, class names and training fingerprints.

    Args:
        detector: the model to save.
        path: the file to write.
        weights: the state dict. By default, the evaluation weights of `detector.model`.
        extra: further entries of the checkpoint.
    """
    if weights is None:
        weights = get_evaluation_state_dict(detector.model)
    weights.update({key: value.contiguous() for key, value in weights.items()})
    content = {
        "model": weights,
        "format_version": FORMAT_VERSION,
        "classes": detector.classes,
        "labelled_digests": detector.training_fingerprints,
    }
    calibration = detector.calibration.state_dict()
    if calibration:
        content["score_calibration"] = calibration
    # torch.load(weights_only=True) rejects NumPy scalars.
    content.update(tree_map_only(np.generic, lambda value: value.item(), extra))
    try:
        with atomic_write(path) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:  # PyTorch raises RuntimeError for a short write
        raise SetupError(
            f"Cannot write {path}. If the disk is full, free some space and resume: the earlier "
            f"checkpoints are complete. ({error})"
        ) from error


class Checkpointer(DetectionCheckpointer):
    """Saves and loads a detector, and raises `SetupError` for incompatible weights.

    In a checkpoint, "model" holds the evaluation weights under Detectron2's keys. "training" holds
    what a resume also needs: the methods' state, and the student's weights where they differ.
    "labelled_digests" holds the fingerprints of all labelled images that the weights trained on,
    which therefore cannot evaluate them.

    Attributes:
        unloaded_keys: the detector's state-dict keys that the last load did not provide.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        save_dir: str = "",
        *,
        classes: Sequence[str] = (),
        new_class_layers: bool = False,
        **checkpointables: Any,
    ) -> None:
        """
        Args:
            model: a model of da_det or of Detectron2.
            save_dir: the directory of the checkpoints.
            classes: the model's class names. If empty, they are taken from a loaded file.
            new_class_layers: do not load the class-specific layers of initial weights.
            checkpointables: other objects with a `state_dict`, such as `optimizer=`.
        """
        super().__init__(model, save_dir, **checkpointables)
        self.detector = get_detector(self.model)
        self.detector.classes = list(classes) or self.detector.classes
        self.new_class_layers = new_class_layers
        self.unloaded_keys: list[str] = list(get_evaluation_state_dict(self.model))
        self._adaptation = get_adaptation(self.model)
        self._path = ""
        self._is_resuming = False
        self._may_resume = False

    def save(self, name: str, **extra: Any) -> None:
        """Write the complete training state and `extra` to `<name>.pth`, as the last checkpoint."""
        states = {key: part.state_dict() for key, part in self.checkpointables.items()}
        if self._adaptation is not None:
            self._adaptation.restore_deferred_state()
            states["survey"] = self._adaptation.survey.to_dict()
        states["extra_state"] = self.detector.extra_state()
        evaluation_weights = get_evaluation_state_dict(self.model)
        states["training"] = {
            key: value
            for key, value in self.model.state_dict().items()
            if key not in evaluation_weights
            or evaluation_weights[key].data_ptr() != value.data_ptr()
        }
        if self.save_weights(name, **states, **extra):
            self.tag_last_checkpoint(f"{name}.pth")

    def save_weights(self, name: str, **extra: Any) -> bool:
        """Write the evaluation weights and `extra` to `<name>.pth`.

        Returns whether this process wrote the file.
        """
        if not (self.save_dir and self.save_to_disk):
            return False
        path = Path(self.save_dir, f"{name}.pth")
        self.logger.info(f"Saving checkpoint to {path}")
        save_weights(self.detector, path, get_evaluation_state_dict(self.model), **extra)
        return True

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        write_file(Path(self.save_dir, "last_checkpoint"), last_filename_basename)

    def get_checkpoint_file(self) -> str:
        return find_last_checkpoint(self.save_dir)

    def check_fully_loaded(self) -> None:
        """Raise `SetupError` unless the last load provided all of the detector's weights."""
        if self.unloaded_keys:
            raise SetupError(
                f"MODEL.WEIGHTS is {self._path!r}, which has nothing for {self.unloaded_keys[0]}. "
                "Name a detector that was trained with this config."
            )

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        """Load a checkpoint, and return its unused entries.

        Args:
            path: a file, a URL or `timm/<model>`.
            checkpointables: with `[]`, only the evaluation weights are loaded. With None, the run
                resumes: at once if this object has checkpointables, and otherwise if training
                starts without `model.prepare()`.
        """
        self._path = path
        self._may_resume = checkpointables is None
        self._is_resuming = self._may_resume and bool(self.checkpointables)
        if not path or "://" in path or os.path.isfile(path):
            return super().load(path, checkpointables)
        weights = self.detector.published_weights(path)
        if weights is None:
            raise SetupError(f"The weights {path} do not exist. Correct MODEL.WEIGHTS.")
        self.logger.info(f"Loading {path} ...")
        self._log_incompatible_keys(self._load_model({"model": weights}))
        return {}

    def _load_file(self, filename: str) -> dict[str, Any]:
        content = read_checkpoint(filename)  # rejects what would run code in Detectron2's reader
        if find_checkpoint_family(filename):
            return content
        content = super()._load_file(filename)
        teacher_weights = _extract_teacher_weights(content)
        if not teacher_weights:
            return content
        self.logger.info(f"{filename} holds a teacher and a student. Loading the teacher.")
        return content | {"model": teacher_weights}

    def _load_model(self, checkpoint: dict[str, Any]) -> Any:
        detector = self.detector
        resets_class_layers = self.new_class_layers and not self._is_resuming
        if self._is_resuming:
            self._restore_training_state(checkpoint)
        elif self._may_resume and not resets_class_layers:
            self._defer_training_state(checkpoint)
        if resets_class_layers:
            for key in list(filter(detector.is_class_layer, checkpoint["model"])):
                del checkpoint["model"][key]
        else:
            detector.calibration.load_state_dict(checkpoint.pop("score_calibration", {}))
        detector.training_fingerprints = list(checkpoint.pop("labelled_digests", []))

        report = super()._load_model(checkpoint)
        self._check_compatibility(report)
        if not resets_class_layers:
            self._adopt_class_names(list(checkpoint.get("classes", [])))
        mismatched_keys = [*report.missing_keys, *report.unexpected_keys]
        if self._is_resuming and mismatched_keys:
            raise SetupError(
                f"Cannot resume from {self._path}: it and this config differ in "
                f"{mismatched_keys[0]}. Resume with the run's config.yaml, or name the checkpoint "
                "in MODEL.WEIGHTS of a new OUTPUT_DIR."
            )
        self.unloaded_keys = [
            key for key in report.missing_keys if not key.startswith(METHODS_PREFIX)
        ]
        # A preprocessor that the file lacks is initialised to the identity.
        unloaded_modules = {key.split(".")[0] for key in self.unloaded_keys}
        detector.is_trained = unloaded_modules <= detector.preprocessors.keys()
        report.missing_keys[:] = self.unloaded_keys
        return report

    def _restore_training_state(self, checkpoint: dict[str, Any]) -> None:
        if "training" not in checkpoint:
            raise SetupError(
                f"Cannot resume from {self._path}, which another trainer wrote. To start from it, "
                "name it in MODEL.WEIGHTS and choose a new OUTPUT_DIR."
            )
        state = _pop_training_state(checkpoint)
        checkpoint["model"].update(state.weights)
        restore_extra_state(self.detector, state.extra_state)
        if self._adaptation is not None:
            self._adaptation.set_survey(state.survey)

    def _defer_training_state(self, checkpoint: dict[str, Any]) -> None:
        """Let the model resume later, if it has the methods whose state `checkpoint` holds."""
        if self._adaptation is None or "training" not in checkpoint:
            return
        state = _pop_training_state(checkpoint)
        names = {key.split(".")[1] for key in state.weights if key.startswith(METHODS_PREFIX)}
        if self._adaptation.methods and names <= set(self._adaptation.methods):
            self._adaptation.defer_restore(state)

    def _adopt_class_names(self, stored_names: list[str]) -> None:
        names = self.detector.classes
        if stored_names and names and stored_names != names:
            raise SetupError(
                f"{self._path} detects {stored_names}, but this run's classes are {names}. If only "
                "the order differs, set DA.CLASSES (--classes) to the former. To train for other "
                "classes, set DA.NEW_CLASS_LAYERS True."
            )
        self.detector.classes = names or stored_names

    def _check_compatibility(self, report: Any) -> None:
        if report.incorrect_shapes:
            key, stored_shape, expected_shape = report.incorrect_shapes[0]
            suggestion = "Use the config that these weights were trained with."
            if all(self.detector.is_class_layer(entry[0]) for entry in report.incorrect_shapes):
                cfg = self.detector.cfg
                setting = get_head_key(cfg, "NUM_CLASSES") if cfg else "the model's"
                suggestion = (
                    f"It is for another number of classes. Correct {setting}, or set "
                    "DA.NEW_CLASS_LAYERS True to re-initialise the class layers."
                )
            elif key.startswith(METHODS_PREFIX):
                suggestion = "Use the run's config. If it pooled domains, set DA.POOL_DOMAINS True."
            raise SetupError(
                f"{self._path} does not fit the model: {key} has shape {stored_shape} in the file "
                f"and {expected_shape} in the model. {suggestion}"
            )
        # A method that adds a submodule to the model gives it the method's name.
        missing_methods = {key.split(".")[0] for key in report.unexpected_keys} & METHODS.keys()
        if missing_methods:
            name = min(missing_methods)
            raise SetupError(
                f'Checkpoint {self._path} contains weights under "{name}.", but the model lacks '
                f"that method. Add {name} to DA.METHODS."
            )
        self.detector.check_weights(self._path, report.missing_keys, report.unexpected_keys)


def _pop_training_state(checkpoint: dict[str, Any]) -> TrainingState:
    return TrainingState(
        weights=checkpoint.pop("training"),
        survey=Survey.from_dict(checkpoint.pop("survey", {})),
        extra_state=checkpoint.pop("extra_state", {}),
    )


def _extract_teacher_weights(content: dict[str, Any]) -> dict[str, Any]:
    """Return the teacher in a checkpoint of ALDI, Unbiased Teacher or Adaptive Teacher, or {}."""
    for weights, prefix in ((content.get("ema"), "model."), (content["model"], "modelTeacher.")):
        if isinstance(weights, dict) and any(key.startswith(prefix) for key in weights):
            return {
                key.removeprefix(prefix): value
                for key, value in weights.items()
                if key.startswith(prefix)
            }
    return {}
