"""`TrainingPlan`, which is the content of plan.json, and its stages."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from detectron2.config import CfgNode

from da_det.config import override_config
from da_det.domain_shift.types import Survey
from da_det.engine.output_directory import HARDWARE_KEYS
from da_det.errors import SetupError
from da_det.migrations import PLAN_VERSION, upgrade_plan
from da_det.models.model_spec import ModelSpec, Settings
from da_det.utils.files import read_versioned_json, write_json

PLAN_FILE = "plan.json"


class TrainingStage(msgspec.Struct, frozen=True):
    """One training run inside a command."""

    directory: str
    """Relative to the output directory of the command."""
    settings: Settings
    """The config values in which the stage differs from its initial model."""

    @property
    def steps(self) -> int:
        return self.settings["SOLVER.MAX_ITER"]

    @property
    def batch_size(self) -> int:
        return self.settings["SOLVER.IMS_PER_BATCH"]

    @property
    def learning_rate(self) -> float:
        return self.settings["SOLVER.BASE_LR"]

    @property
    def methods(self) -> list[str]:
        return self.settings["DA.METHODS"]

    def derive(self, directory: str, settings: Mapping[str, Any]) -> "TrainingStage":
        """Return a stage in `directory` that has `settings` in addition to those of this one."""
        return TrainingStage(directory, self.settings | dict(settings))


class DatasetFingerprint(msgspec.Struct, frozen=True):
    """What a resumed run compares to detect that a dataset has changed.

    A digest that is empty, as in the plan of an earlier release, is not compared.
    """

    num_images: int
    annotations_digest: str
    """Of the file names and the boxes."""
    files_digest: str = ""
    """Of the content of the image files."""


class RunIdentity(msgspec.Struct, frozen=True):
    """The inputs of a run. A command resumes the run only if it has the same ones."""

    budget: dict[str, int | float | None]
    trials: list[Settings]
    weights_digest: str
    overrides: dict[str, str]
    method_inputs: dict[str, str]
    """Digests of the files that methods read, such as an outside teacher."""
    config: Settings
    """The flattened config of the initial model."""
    datasets: dict[str, DatasetFingerprint]


class RunDatasets(msgspec.Struct, frozen=True):
    """The datasets of a run, which a run that continues it takes over."""

    source: list[str]
    targets: dict[str, str]
    """The path or registered name of each target, by the name of the target."""
    labelled: dict[str, str]
    """Each dataset of labelled target images, with the name of its target or ""."""


class TrainingPlan(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that a run decided before it trained, so that a resume decides nothing anew."""

    format_version: int = PLAN_VERSION
    model_settings: Settings
    """The config values that da_det chose for the initial model, such as its optimiser."""
    source_stage: TrainingStage | None
    """Trains a detector on the source, if the initial weights are not a complete one."""
    adaptation_stage: TrainingStage
    skips_adaptation: bool = False
    """Whether only the folds train, with the settings of `adaptation_stage`."""
    fold_steps: int
    """The steps of each fold of the labelled target images, or 0 for no folds."""
    folds_omit_unlabelled: bool = False
    """Whether all target images of a fold are labelled ones."""
    declines_teacher: bool = False
    """Whether `--teacher none` applies, which a run that continues this one takes over."""
    teacher_omission_reason: str = ""
    """Why the run lacks the foundation teacher, if it would have had it by default."""
    num_devices: int
    estimated_seconds: float
    datasets: RunDatasets
    previous_run: str = ""
    """The directory of the run that this one continues."""
    identity: RunIdentity
    survey: Survey | None = None
    """Added once the initial model has been trained and surveyed."""


def read_plan(directory: Path) -> TrainingPlan | None:
    """Return the plan in the run `directory`, in today's format, or None if it has none."""
    path = directory / PLAN_FILE
    content = read_versioned_json(path, PLAN_VERSION)
    if not content:
        return None
    try:
        return msgspec.convert(upgrade_plan(content), TrainingPlan)
    except (msgspec.ValidationError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} is damaged, or not da_det's. Move it away. ({error})") from error


def write_plan(directory: Path, plan: TrainingPlan) -> None:
    """Store `plan` in the run `directory`."""
    write_json(directory / PLAN_FILE, msgspec.to_builtins(plan))


def build_stage_config(stage: TrainingStage, model: ModelSpec, output_directory: Path) -> CfgNode:
    """Return the config with which a trainer runs `stage`, starting from `model`.

    The user's hardware settings come last, since a resumed run may change them.
    """
    hardware_settings = {
        key: value for key, value in model.user_overrides.items() if key.startswith(HARDWARE_KEYS)
    }
    locations = {"OUTPUT_DIR": str(output_directory / stage.directory), "DATASETS.TEST": []}
    return override_config(model.config, stage.settings | hardware_settings | locations)
