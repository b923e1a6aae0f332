"""Reading which models and datasets a finished run or comparison used."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from da_det.data.domain_data import name_targets
from da_det.errors import SetupError
from da_det.migrations import SUMMARY_VERSION, upgrade_summary
from da_det.models.model_spec import ModelSpec, resolve_model
from da_det.planning.plan import RunDatasets, TrainingPlan, read_plan
from da_det.utils.files import read_versioned_json
from da_det.utils.paths import PathLike

SUMMARY_FILE = "summary.json"


class ModelFiles(msgspec.Struct, frozen=True):
    """The files of one model, relative to the directory of the summary that lists them."""

    config: Annotated[str, msgspec.Meta(pattern=r"\.yaml\Z")]
    """Only YAML, since any other config is code, which an untrusted summary must not run."""
    weights: str


@dataclass(frozen=True)
class FinishedRun:
    """The directory of `adapt`, `sweep`, `compare` or train_net.py, once it has a verdict."""

    directory: Path
    models: list[ModelFiles]
    """The initial model, and then the adapted one, as far as their weights still exist."""
    datasets: RunDatasets
    shows_harm: bool
    """Whether the verdict found any evidence against the adapted model."""
    target_models: dict[str, str]
    """By target name, the path of each model to deploy that is not the run's delivered one."""
    plan: TrainingPlan | None
    """Only `adapt` and `sweep` have one."""

    def resolve_models(self, **model_options: Any) -> list[ModelSpec]:
        """Return the `models`. `model_options` are further arguments of `resolve_model`."""
        specs = []
        for files in self.models:
            paths: dict[str, Any] = {
                "config": self.directory / files.config,
                "weights": self.directory / files.weights,
            }
            specs.append(resolve_model(**model_options | paths))
        return specs


def read_finished_run(path: PathLike) -> FinishedRun | None:
    """Return the run in the directory `path`, or None if `path` holds no verdict."""
    directory = Path(path).expanduser().absolute()
    summary = read_versioned_json(directory / SUMMARY_FILE, SUMMARY_VERSION)
    if "verdict" not in summary:
        return None
    summary = upgrade_summary(summary, has_adaptation_stage=(directory / "adaptation").is_dir())
    try:
        listed_models = msgspec.convert(list(summary["models"].values()), list[ModelFiles])
    except msgspec.ValidationError as error:
        raise SetupError(
            f"{directory / SUMMARY_FILE} lists invalid model files: {error}"
        ) from error
    plan = read_plan(directory)
    if plan:
        datasets = plan.datasets
    elif "datasets" in summary:
        datasets = msgspec.convert(summary["datasets"], RunDatasets)
    else:
        labelled = {summary["labelled"]: ""} if summary.get("labelled") else {}
        datasets = RunDatasets([], name_targets(summary.get("target", [])), labelled)
    return FinishedRun(
        directory,
        models=[files for files in listed_models if (directory / files.weights).is_file()],
        datasets=datasets,
        shows_harm=_shows_harm(summary),
        target_models=_get_target_models(summary, directory),
        plan=plan,
    )


def _get_target_models(summary: dict[str, Any], directory: Path) -> dict[str, str]:
    models = {}
    for target in summary.get("targets", ()):
        if "previous_model" in target:
            models[target["name"]] = target["previous_model"]
        elif target["verdict"] == "adopt" and summary.get("candidate"):
            models[target["name"]] = str(directory / summary["candidate"])
    return models


def _shows_harm(summary: dict[str, Any]) -> bool:
    """Return whether the verdict in `summary`, or that of any domain, is against the candidate."""
    verdicts = [summary, *summary.get("targets", ()), summary.get("source")]
    return any(
        verdict["verdict"] == "keep_original" or verdict["evidence"].get("harm")
        for verdict in filter(None, verdicts)
    )
