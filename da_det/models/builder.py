"""Building a model that can adapt, or a trained detector, from a config."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN

from da_det.config import override_config
from da_det.detectors import Detector, get_detector_class, resolve_speedups
from da_det.detectors.optimized.speedups import configure_allocator
from da_det.errors import SetupError
from da_det.models.adaptive_model import (
    AdaptiveModel,
    get_adaptation_options,
    get_inference_methods,
)
from da_det.models.checkpoint import Checkpointer
from da_det.models.meta_arch import DomainAdaptiveRCNN


def build_model(cfg: CfgNode) -> AdaptiveModel | DomainAdaptiveRCNN:
    """Build the model of `cfg` with its methods, on `MODEL.DEVICE` and without loading weights.

    A `GeneralizedRCNN` is built as a `DomainAdaptiveRCNN`, so that scripts find its submodules.
    """
    detector_class = get_detector_class(cfg)
    if cfg.MODEL.DEVICE.startswith("cuda") and not torch.cuda.is_available():
        raise SetupError("MODEL.DEVICE is cuda, but PyTorch finds no GPU. Set it to cpu.")
    architecture: Any = None
    if not cfg.DA.DETECTOR:
        architecture = META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE)
    if architecture is GeneralizedRCNN:
        architecture = DomainAdaptiveRCNN
    if isinstance(architecture, type) and issubclass(architecture, DomainAdaptiveRCNN):
        return architecture(cfg).to(cfg.MODEL.DEVICE)
    model = AdaptiveModel(detector_class.from_config(cfg), **get_adaptation_options(cfg))
    return model.to(cfg.MODEL.DEVICE)


def load_detector(cfg: CfgNode, resume: bool = False, strict: bool = True) -> Detector:
    """Return a detector with its evaluation weights, in evaluation mode.

    Args:
        cfg: describes the model, and names its weights in `MODEL.WEIGHTS`.
        resume: load the last checkpoint in `OUTPUT_DIR` instead, if there is one.
        strict: raise `SetupError` if the weights leave a part of the model uninitialised.
    """
    model = build_model(override_config(cfg, {"DA.METHODS": get_inference_methods(cfg)})).eval()
    checkpointer = Checkpointer(
        model, cfg.OUTPUT_DIR, new_class_layers=cfg.DA.NEW_CLASS_LAYERS and not strict
    )
    last_checkpoint = checkpointer.get_checkpoint_file() if resume else ""
    checkpointer.load(last_checkpoint or cfg.MODEL.WEIGHTS, checkpointables=[])
    if strict:
        checkpointer.check_fully_loaded()
    detector = model.detector
    detector.cfg = cfg  # with all of DA.METHODS
    return detector


def tune_allocator(cfg: CfgNode) -> None:
    """Configure glibc's allocator, if `cfg` runs on a CPU with `DA.SPEEDUPS`.

    It affects the whole process, so only the commands and the trainer call it.
    """
    if cfg.MODEL.DEVICE == "cpu" and resolve_speedups(cfg.DA.SPEEDUPS, cfg.MODEL.DEVICE):
        configure_allocator()
