"""Running one `TrainingStage`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.engine.hooks import CallbackHook
from detectron2.utils import comm
from detectron2.utils.events import EventWriter

from da_det.commands.pipeline.run_context import RunContext
from da_det.commands.pipeline.scoring import select_unseen_images
from da_det.data.domain_data import DomainData, remove_targets
from da_det.domain_shift.types import Survey
from da_det.engine import run as training
from da_det.engine.candidates import read_candidates
from da_det.errors import TrainingDivergedError
from da_det.models.model_spec import ModelSpec
from da_det.planning.plan import TrainingStage, build_stage_config
from da_det.selection.candidate import Candidate
from da_det.utils.progress import create_progress_hook

_FINAL_CHECKPOINT = "model_final.pth"
_KEPT_CHECKPOINTS = 2  # the earlier one serves if the last one is truncated


@dataclass(frozen=True)
class AdaptationResult:
    """The models that a run compares in the end."""

    baseline: Candidate
    adapted: Candidate | None
    """None if every adapted model had collapsed, or training stopped before one was scored."""
    stage: TrainingStage
    """The stage that trained `adapted`."""
    divergence: str = ""
    """The error message, if training diverged."""


def train_on_source(run: RunContext, stage: TrainingStage, model: ModelSpec) -> ModelSpec:
    """Train `model` on the whole source, unless that was done before. Return the result."""
    return run_stage(run, stage, model, remove_targets(run.data), "Training")


def run_adaptation_stage(
    run: RunContext, model: ModelSpec, survey: Survey, writers: Sequence[EventWriter] = ()
) -> AdaptationResult:
    """Adapt `model` without new target labels, and return it beside the best model of the stage.

    If training diverges after the initial model was scored, the result has the error message.
    """
    stage = run.plan.adaptation_stage
    cfg = build_stage_config(stage, model, run.directory)
    job = partial(train_in_process, cfg, run.data, run.directory, "Adapting", survey, (), writers)
    divergence = None
    try:
        run.devices.run(cfg, job)
    except TrainingDivergedError as error:
        divergence = error
    baseline, adapted = read_candidates(cfg.OUTPUT_DIR, replace(model, config=cfg))
    if baseline is None:
        raise divergence or FileNotFoundError(f"{cfg.OUTPUT_DIR} has lost its checkpoints.")
    baseline = replace(baseline, model=model)
    return AdaptationResult(baseline, adapted, stage, str(divergence or ""))


def add_learned_labels(data: DomainData, model: ModelSpec) -> DomainData:
    """Return `data` with the labelled images that `model` has trained on as training images.

    They can score no later model, and what they taught would otherwise be forgotten.
    """
    unseen_ids = set(map(id, select_unseen_images(data.labelled, [model])))
    learned = [record for record in data.labelled if id(record) not in unseen_ids]
    return replace(data, labelled_training=[*data.labelled_training, *learned])


def run_stage(
    run: RunContext,
    stage: TrainingStage,
    model: ModelSpec,
    data: DomainData,
    title: str,
    survey: Survey | None = None,
) -> ModelSpec:
    """Start or resume `stage` from `model` on `data`, and return the model with its final weights.

    `title` labels the progress bar, and `survey` is given to the methods.
    """
    cfg = build_stage_config(stage, model, run.directory)
    final_weights = Path(cfg.OUTPUT_DIR, _FINAL_CHECKPOINT)
    if not final_weights.exists():
        run.devices.run(cfg, partial(train_in_process, cfg, data, run.directory, title, survey))
    return model.replace_weights(final_weights)


def train_in_process(
    cfg: CfgNode,
    data: DomainData,
    cache_directory: Path,
    title: str,
    survey: Survey | None,
    hooks: Sequence[HookBase] = (),
    writers: Sequence[EventWriter] = (),
    show_bar: bool = True,
) -> None:
    """Do this process's part in a stage, which never sees the labels that judge the run.

    Args:
        cfg: the config of the stage.
        data: the records to train on.
        cache_directory: where the jobs of the methods keep their results for all stages.
        title: labels the progress.
        survey: for the methods.
        hooks: added to the trainer's.
        writers: added to the trainer's, in the main process.
        show_bar: False if other processes print beside this one.
    """
    train = partial(
        training.train,
        cfg,
        resume=True,
        data=replace(data, labelled=[], test_sets={}),
        survey=survey,
        cache_directory=cache_directory,
        write_verdict=False,
    )
    if not comm.is_main_process():
        train(hooks=hooks)
        return
    directory = Path(cfg.OUTPUT_DIR)
    cleanup = CallbackHook(after_step=lambda _: _remove_checkpoints(directory, _KEPT_CHECKPOINTS))
    with create_progress_hook(title, show_bar) as progress:
        train(hooks=[progress, cleanup, *hooks], writers=writers)
    _remove_checkpoints(directory, num_kept=0)


def _remove_checkpoints(directory: Path, num_kept: int) -> None:
    """Delete the numbered checkpoints in `directory`, except the last `num_kept`."""
    for path in sorted(directory.glob("model_[0-9]*.pth"), reverse=True)[num_kept:]:
        path.unlink()
