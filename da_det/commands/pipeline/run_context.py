"""Opening the output directory of `adapt` or `sweep`, with its plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode

from da_det.data.domain_data import DatasetCollection, DomainData
from da_det.engine.devices import Devices
from da_det.errors import TrainingDivergedError
from da_det.models.builder import tune_allocator
from da_det.models.model_spec import ModelSpec, Settings
from da_det.planning.plan import PLAN_FILE, TrainingPlan, build_stage_config
from da_det.planning.plan_summary import describe_plan, print_plan_lines
from da_det.planning.planner import load_or_create_plan
from da_det.planning.request import AdaptationRequest
from da_det.reporting.model_files import get_model_file_names, get_weights_file_names
from da_det.utils.logs import log_to_file
from da_det.utils.output_guard import guard_output_directory

STAGE_DIRECTORIES = ("source", "adaptation", "folds", "trials")
_RESULT_FILES = ("summary.json", "report.html")
_OTHER_WEIGHTS_FILES = ("original.pth", "candidate.pth")
_SWEEP_FILES = ("trials.csv", "trials.png")


@dataclass(frozen=True)
class RunContext:
    """What all stages of one run share."""

    request: AdaptationRequest
    plan: TrainingPlan
    data: DomainData
    devices: Devices
    plan_lines: dict[str, str]
    """The plan as it was shown, by topic."""

    @property
    def directory(self) -> Path:
        return self.request.output_directory

    def build_adaptation_config(self, model: ModelSpec) -> CfgNode:
        """Return the config of `model` with the planned batch, schedule and sample sizes."""
        return build_stage_config(self.plan.adaptation_stage, model, self.directory)


@contextmanager
def open_run(
    request: AdaptationRequest,
    model: ModelSpec,
    datasets: DatasetCollection,
    data: DomainData,
    trials: Sequence[Settings] = (),
) -> Iterator[RunContext]:
    """Lock the output directory, send the log there, and load or create the plan and show it.

    Args:
        request: the resolved arguments of the command.
        model: the configured initial model.
        datasets: the datasets as they were read.
        data: the records of the run.
        trials: the settings of each trial of a sweep.
    """
    names = [*get_model_file_names(model.config), *_RESULT_FILES, *STAGE_DIRECTORIES]
    for name in _OTHER_WEIGHTS_FILES:
        names += get_weights_file_names(model.config, name)
    guard = guard_output_directory(
        request.output_directory,
        [*names, *_SWEEP_FILES] if trials else names,
        inputs=datasets.list_paths(),
        records=datasets.iter_records(),
        resume_marker=PLAN_FILE,
    )
    with guard as directory, log_to_file(directory / "log.txt"):
        tune_allocator(model.config)
        plan, devices = load_or_create_plan(request, model, data, trials)
        plan_lines = describe_plan(plan, request, model, datasets, data, devices)
        print_plan_lines(plan_lines)
        try:
            yield RunContext(request, plan, data, devices, plan_lines)
        except TrainingDivergedError as error:
            raise TrainingDivergedError(f"{error} Other settings need another --output.") from error
