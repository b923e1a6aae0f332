"""`AdaptationRequest`: the arguments of `adapt` and `sweep`, resolved and validated."""

import logging
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from detectron2.data import DatasetCatalog

from da_det.config import get_default_methods
from da_det.data.datasets import resolve_dataset_name
from da_det.data.domain_data import DatasetNames, name_targets
from da_det.errors import SetupError
from da_det.methods import METHODS
from da_det.models.model_spec import ModelSpec, defines_model, resolve_model
from da_det.planning.finished_run import FinishedRun, read_finished_run
from da_det.planning.hyperparameters import get_hardware_settings
from da_det.planning.plan import RunDatasets, TrainingPlan, read_plan
from da_det.planning.teacher_choice import (
    NO_TEACHER,
    get_teacher_settings,
    remove_default_teacher,
)
from da_det.utils.paths import PathLike, as_list

logger = logging.getLogger(f"detectron2.{__name__}")

DatasetArgument = PathLike | Sequence[PathLike] | None
"""One path or registered name, or several."""

_NEW_DETECTOR_CONFIG = "base_r50_fpn.yaml"


@dataclass(frozen=True)
class Budget:
    """How long to train. With neither limit, the amount of data decides."""

    steps: int | None = None
    minutes: float | None = None
    start_time: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.steps, self.minutes) if limit is not None]
        if len(limits) > 1 or not all(0 < limit < math.inf for limit in limits):
            raise SetupError("Give either --steps or --minutes, as a number above 0.")


@dataclass(frozen=True)
class AdaptationRequest:
    """What the user asked for."""

    model: ModelSpec
    """With the datasets, the methods and the hardware settings in its config."""
    is_new_detector: bool
    """Whether the user named no model, so that one is trained on the source."""
    datasets: DatasetNames
    output_directory: Path
    budget: Budget
    num_devices: int | None
    teacher: PathLike | None
    stored_plan: TrainingPlan | None
    """The plan in `output_directory`, if the command resumes a run."""
    previous_run: FinishedRun | None
    """The run that this one continues."""
    retained_targets: list[str]
    """The targets of `previous_run` that the user did not name again. They must not get worse."""
    arguments: dict[str, Any]
    """The arguments as given, from which the command is repeated."""

    @property
    def has_only_new_labels(self) -> bool:
        """Whether the run continues another without a new target."""
        return len(self.retained_targets) == len(self.datasets.targets)

    @property
    def declines_teacher(self) -> bool:
        """Whether `--teacher none` applies, from this command or from the run that it continues."""
        if self.teacher or not (self.previous_run and self.previous_run.plan):
            return self.teacher == NO_TEACHER
        return self.previous_run.plan.declines_teacher


def resolve_request(
    model: PathLike | None,
    *,
    output: PathLike,
    target: DatasetArgument = (),
    source: DatasetArgument = (),
    labelled: DatasetArgument = (),
    teacher: PathLike | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    devices: int | None = None,
    **model_options: Any,
) -> AdaptationRequest:
    """Resolve the arguments of `adapt`, without reading a dataset or building a model."""
    budget = Budget(steps, minutes)
    output_directory = Path(output).expanduser().resolve()
    stored_plan = read_plan(output_directory)
    previous_run = _find_previous_run(model, model_options, output_directory, stored_plan)

    datasets = parse_dataset_arguments(source, target, labelled, previous_run)
    new_targets = parse_dataset_arguments((), target, ()).targets.values()
    retained_targets = [name for name, path in datasets.targets.items() if path not in new_targets]
    if not datasets.targets:
        raise SetupError("Name the unlabelled images to adapt to by --target.")
    if not (target or labelled):
        raise SetupError(f"To continue {model}, give what is new: --labelled, --target or both.")

    arguments: dict[str, Any] = {
        "model": model,
        "source": source,
        "target": target,
        "labelled": labelled,
    }
    arguments |= {"teacher": teacher, "devices": devices, **model_options}
    has_definition = model_options.get("config") or defines_model(model_options.get("weights"))
    is_new_detector = model is None and not has_definition
    if is_new_detector:
        model_options = _get_new_detector_options(model_options, datasets)
    spec = resolve_model(model, **model_options, use_training_classes=not datasets.source)
    spec = _select_methods(bind_datasets(spec, datasets), teacher)
    return AdaptationRequest(
        model=spec,
        is_new_detector=is_new_detector,
        datasets=get_dataset_names(spec, datasets),
        output_directory=output_directory,
        budget=budget,
        num_devices=devices,
        teacher=teacher,
        stored_plan=stored_plan,
        previous_run=previous_run,
        retained_targets=retained_targets,
        arguments=arguments,
    )


def parse_dataset_arguments(
    source: DatasetArgument,
    target: DatasetArgument,
    labelled: DatasetArgument,
    previous_run: FinishedRun | None = None,
) -> RunDatasets:
    """Return the datasets that a command names, after those of the run that it continues.

    Args:
        source: labelled source datasets. They replace those of `previous_run`.
        target: unlabelled datasets, each as PATH or NAME=PATH.
        labelled: labelled target datasets, each as PATH or as TARGET_NAME=PATH.
        previous_run: the run whose datasets are taken over, as far as they still exist.
    """
    previous = _get_existing_datasets(previous_run)
    named_paths = list(previous.targets.items())
    for name, path in map(_split_dataset_argument, as_list(target or ())):
        if path not in [known_path for _, known_path in named_paths]:
            named_paths.append((name, path))
    default_names = name_targets([path for _, path in named_paths])
    targets: dict[str, str] = {}
    for (name, path), default_name in zip(named_paths, default_names, strict=True):
        name = name or default_name
        if name in targets:
            raise SetupError(
                f"The targets {targets[name]} and {path} are both named {name}. Give one another "
                "name, as in --target NAME=PATH."
            )
        targets[name] = path

    labelled_targets = dict(previous.labelled)
    for target_name, path in map(_split_dataset_argument, as_list(labelled or ())):
        if target_name and target_name not in targets:
            raise SetupError(
                f"--labelled {target_name}={path} names no target. The targets are: "
                f"{', '.join(targets)}."
            )
        labelled_targets[path] = target_name
    sources = [resolve_dataset_name(name) for name in as_list(source or ())]
    return RunDatasets(sources or previous.source, targets, labelled_targets)


def bind_datasets(model: ModelSpec, datasets: RunDatasets) -> ModelSpec:
    """Return `model` with `datasets` and the settings for this machine in its config."""
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    device = model.user_overrides.get("MODEL.DEVICE", default_device)
    settings = {
        "DATASETS.TRAIN": datasets.source,
        "DATASETS.TARGET": list(datasets.targets.values()),
        "DATASETS.TEST": [],
        "DA.SELECTION.LABELLED": "",
    }
    return model.apply_settings(settings | get_hardware_settings(model.config, device))


def get_dataset_names(model: ModelSpec, datasets: RunDatasets) -> DatasetNames:
    """Return `datasets`, and any that the user's overrides of the config of `model` name."""
    names = DatasetNames.from_config(model.config)
    if list(names.targets.values()) == list(datasets.targets.values()):
        names = replace(names, targets=datasets.targets)
    return replace(names, labelled={**names.labelled, **datasets.labelled})


def _split_dataset_argument(argument: PathLike) -> tuple[str, str]:
    """Return the name in NAME=PATH, or "" if there is none, and the resolved dataset."""
    name, separator, path = str(argument).partition("=")
    is_named = separator and name and os.sep not in name and not _dataset_exists(str(argument))
    if is_named:
        return name, resolve_dataset_name(path)
    return "", resolve_dataset_name(argument)


def _dataset_exists(name: str) -> bool:
    return name in DatasetCatalog or os.path.exists(os.path.expanduser(name))


def _find_previous_run(
    model: PathLike | None,
    model_options: dict[str, Any],
    output_directory: Path,
    stored_plan: TrainingPlan | None,
) -> FinishedRun | None:
    """Return the finished run of `adapt` or `sweep` that `model` names, if it names one."""
    if model is None or model_options.get("weights"):
        return None
    if Path(model).expanduser().resolve() == output_directory:
        raise SetupError(f"--model and --output are both {model}. Give a new --output.")
    if stored_plan and not stored_plan.previous_run:
        return None
    run = read_finished_run(model)
    return run if run and run.plan else None


def _get_existing_datasets(run: FinishedRun | None) -> RunDatasets:
    """Return the datasets of `run`, and warn of each one that no longer exists."""
    if run is None:
        return RunDatasets([], {}, {})
    datasets = run.datasets
    paths = [*datasets.source, *datasets.targets.values(), *datasets.labelled]
    missing = [path for path in paths if not _dataset_exists(path)]
    for path in missing:
        logger.warning(
            f"{run.directory} used {path}, which no longer exists, so it neither trains nor counts "
            "in the verdict. If it has moved, name it again by --source, --target or --labelled."
        )
    targets = {name: path for name, path in datasets.targets.items() if path not in missing}
    labelled = {
        path: target_name
        for path, target_name in datasets.labelled.items()
        if path not in missing and (not target_name or target_name in targets)
    }
    return RunDatasets([path for path in datasets.source if path not in missing], targets, labelled)


def _get_new_detector_options(
    model_options: dict[str, Any], datasets: RunDatasets
) -> dict[str, Any]:
    if model_options.get("weights") or not datasets.source:
        raise SetupError(
            "Name a detector by --config and --weights, or labelled images to train one on by "
            "--source."
        )
    overrides = ["DA.NEW_CLASS_LAYERS", True, *model_options.get("overrides", ())]
    return model_options | {"config": _NEW_DETECTOR_CONFIG, "overrides": overrides}


def _select_methods(model: ModelSpec, teacher: PathLike | None) -> ModelSpec:
    """Add the default methods to a config that has none for training, and then the `teacher`."""
    model = remove_default_teacher(model)
    methods = model.config.DA.METHODS
    if not any(METHODS[name].training_only for name in methods):
        model = model.apply_settings({"DA.METHODS": [*get_default_methods(), *methods]})
    return model.add_overrides(get_teacher_settings(model.config, teacher))
