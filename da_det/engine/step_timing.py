"""Timing training steps and inference on this machine, with a model that is then discarded."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

import msgspec
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from da_det.config import override_config
from da_det.data.domain_data import DomainData
from da_det.detectors import build_mapper
from da_det.domain_shift.types import Survey
from da_det.engine.preparation import survey_domains
from da_det.engine.step import translate_out_of_memory
from da_det.engine.trainer import DomainAdaptiveTrainer
from da_det.evaluation.inference import iter_rank_inputs, run_inference
from da_det.models.adaptive_model import use_evaluation_weights

_MAX_CALLS = 40
_SLOW_STEP_SECONDS = 2  # above this, fewer images are timed


@dataclass(frozen=True)
class Timings:
    """In seconds."""

    step: float
    image: float
    """Of inference on one image, on one device."""
    startup: float
    """Of starting the processes and building a trainer."""


def measure_timings(
    cfg: CfgNode, data: DomainData, seconds: float, memory_headroom: float, start_time: float
) -> Timings:
    """Time steps that change no weight and leave no file.

    Args:
        cfg: the config of the stage to time.
        data: the records of the run.
        seconds: about how long to take steps for.
        memory_headroom: the fraction of a GPU's free memory that the steps may not use.
        start_time: the `time.time()` at which the caller began to start this process.
    """
    with tempfile.TemporaryDirectory() as directory, EventStorage():
        cfg = override_config(cfg, {"OUTPUT_DIR": directory, "SOLVER.BASE_LR": 0.0})
        trainer = DomainAdaptiveTrainer(cfg, data=replace(data, labelled=[]))
        trainer.resume_or_load(resume=False)
        trainer.adaptive.prepare(_survey_appearance(trainer))
        startup_seconds = time.time() - start_time

        reserved_memory = _reserve_memory(trainer.detector.device, memory_headroom)
        try:
            step_seconds = _measure_median_seconds(trainer.run_step, seconds)
        finally:
            del reserved_memory
            trainer.stop_loading()

        records = data.targets[0].records[: 4 if step_seconds < _SLOW_STEP_SECONDS else 2]
        all_records = records * comm.get_world_size()  # each process takes the same number
        mapper = build_mapper(cfg)
        with use_evaluation_weights(trainer.adaptive):
            inference_seconds = _measure_median_seconds(
                lambda: run_inference(trainer.detector, iter_rank_inputs(all_records, mapper)),
                seconds / 4,
            )
    return Timings(step_seconds, inference_seconds / len(records), startup_seconds)


def _survey_appearance(trainer: DomainAdaptiveTrainer) -> Survey:
    """Return the part of a survey that needs no inference, which decides the cost of a step."""
    loader = trainer.data_loader
    survey = survey_domains(trainer.adaptive, loader, trainer.cfg.DA.SURVEY.IMAGES, False)
    if not trainer.cfg.DATASETS.TRAIN:
        return survey
    missing_classes = set(range(trainer.detector.layout.classes)) - loader.source_classes
    return msgspec.structs.replace(survey, missing_classes=sorted(missing_classes))


def _reserve_memory(device: torch.device, fraction: float) -> torch.Tensor:
    free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
    with translate_out_of_memory("Another program may be using the GPU."):
        return torch.empty(int(fraction * free_bytes), dtype=torch.uint8, device=device)


def _measure_median_seconds(function: Callable[[], object], total_seconds: float) -> float:
    """Return the median time of the later half of the calls, since the first ones fill caches.

    All processes record the time of the slowest one, so that they make equally many calls.
    """
    durations: list[float] = []
    while len(durations) < 2 or (sum(durations) < total_seconds and len(durations) < _MAX_CALLS):
        start_time = time.perf_counter()
        function()
        durations.append(max(comm.all_gather(time.perf_counter() - start_time)))
    return median(durations[len(durations) // 2 :])
