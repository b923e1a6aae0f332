"""A complete run, from a config to results. Training scripts import these functions."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase, default_setup
from detectron2.utils import comm
from detectron2.utils.collect_env import collect_env_info
from detectron2.utils.events import EventWriter
from detectron2.utils.logger import setup_logger

from da_det.config import override_config
from da_det.data.domain_data import DomainData
from da_det.domain_shift.types import Survey
from da_det.engine.output_directory import lock_output_directory
from da_det.engine.trainer import DomainAdaptiveTrainer
from da_det.errors import SetupError
from da_det.models.builder import load_detector, tune_allocator
from da_det.models.config_loading import load_config as load_config
from da_det.utils.paths import PathLike


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of `train`. The scored models and the verdict are in `output_directory`."""

    output_directory: Path
    test: dict[str, Any] = field(default_factory=dict)  # of the final weights on `DATASETS.TEST`


def set_up(cfg: CfgNode, args: Namespace) -> None:
    """Start logging. Unlike `default_setup`, this does not overwrite a run's config.yaml.

    Args:
        cfg: the run's config.
        args: the result of Detectron2's `default_argument_parser`.
    """
    if args.eval_only:
        log_directory = str(Path(cfg.OUTPUT_DIR, "evaluation"))
        default_setup(override_config(cfg, {"OUTPUT_DIR": log_directory}), args)
        return
    with lock_output_directory(cfg.OUTPUT_DIR, args.resume):
        setup_logger(cfg.OUTPUT_DIR, comm.get_rank(), name="fvcore")
        logger = setup_logger(cfg.OUTPUT_DIR, comm.get_rank())
    logger.info("Rank: %d. World size: %d", comm.get_rank(), comm.get_world_size())
    logger.info("Environment:\n%s\nArguments: %s\nConfig:\n%s", collect_env_info(), args, cfg)


def train(
    cfg: CfgNode,
    resume: bool = False,
    hooks: Sequence[HookBase] = (),
    *,
    data: DomainData | None = None,
    survey: Survey | None = None,
    writers: Sequence[EventWriter] = (),
    cache_directory: PathLike | None = None,
    write_verdict: bool = True,
) -> TrainingResult:
    """Train with a `DomainAdaptiveTrainer`.

    Args:
        cfg: the run's config.
        resume: continue from the last checkpoint in `OUTPUT_DIR`, if there is one.
        hooks: additional hooks, which run after the trainer's.
        data, survey, writers, cache_directory, write_verdict: as for `DomainAdaptiveTrainer`.
    """
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    with lock_output_directory(cfg.OUTPUT_DIR, resume):
        trainer = DomainAdaptiveTrainer(
            cfg,
            data=data,
            survey=survey,
            writers=writers,
            cache_directory=cache_directory,
            write_verdict=write_verdict,
        )
        trainer.register_hooks(hooks)
        trainer.resume_or_load(resume)
        trainer.train()
    return TrainingResult(Path(cfg.OUTPUT_DIR), trainer._last_eval_results)


def test(cfg: CfgNode, resume: bool = False) -> dict[str, Any]:
    """Return the results on `DATASETS.TEST`.

    Args:
        cfg: the model's config, with its weights in `MODEL.WEIGHTS`.
        resume: evaluate the last checkpoint in `OUTPUT_DIR` instead, if there is one.
    """
    if not cfg.DATASETS.TEST:
        raise SetupError("DATASETS.TEST is empty. Name the labelled images to evaluate there.")
    tune_allocator(cfg)
    detector = load_detector(cfg, resume)
    cfg = override_config(cfg, {"DA.CLASSES": detector.classes})
    return DomainAdaptiveTrainer.test_detector(cfg, detector)
