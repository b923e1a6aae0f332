"""Detectron2's training keys, for the families that build their own mapper and optimizer."""

from typing import Any

import detectron2.data.transforms as T
import torch
from detectron2.config import CfgNode
from torch import nn


def build_flip_augmentations(cfg: CfgNode) -> list[T.Augmentation]:
    """Return the flip that `cfg.INPUT.RANDOM_FLIP` names, or an empty list for "none"."""
    if cfg.INPUT.RANDOM_FLIP == "none":
        return []
    is_vertical = cfg.INPUT.RANDOM_FLIP == "vertical"
    return [T.RandomFlip(horizontal=not is_vertical, vertical=is_vertical)]


def register_gradient_clipping(optimizer: torch.optim.Optimizer, cfg: CfgNode) -> None:
    """Apply `cfg.SOLVER.CLIP_GRADIENTS` before each step of `optimizer`.

    It limits the norm of all gradients together, where Detectron2 limits that of each parameter.
    """
    options = cfg.SOLVER.CLIP_GRADIENTS
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def clip_gradients(*_: Any) -> None:
        nn.utils.clip_grad_norm_(parameters, options.CLIP_VALUE)

    if options.ENABLED:
        optimizer.register_step_pre_hook(clip_gradients)
