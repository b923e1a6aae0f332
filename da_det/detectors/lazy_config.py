"""The model of a LazyConfig, with that config's mappers and optimizer."""

import copy
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from detectron2.config import CfgNode, LazyConfig, instantiate
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.solver.build import maybe_add_gradient_clipping
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn

from da_det.config import get_num_classes, get_score_threshold
from da_det.data.batches.mapper import DomainMapper, Mapper
from da_det.detectors.interface import Detector
from da_det.detectors.meta_architecture import MetaArchitecture
from da_det.detectors.registry import DETECTORS, find_detector_class
from da_det.errors import SetupError

# yacs keys, and the LazyConfig paths that have the same meaning.
_EQUIVALENT_KEYS = {
    "MODEL.WEIGHTS": "train.init_checkpoint",
    "MODEL.PIXEL_MEAN": "model.pixel_mean",
    "INPUT.FORMAT": "dataloader.train.mapper.image_format",
    "OUTPUT_DIR": "train.output_dir",
    "SOLVER.MAX_ITER": "train.max_iter",
    "SOLVER.AMP.ENABLED": "train.amp.enabled",
    "SOLVER.BASE_LR": "optimizer.lr",
    "SOLVER.IMS_PER_BATCH": "dataloader.train.total_batch_size",
    "DATALOADER.NUM_WORKERS": "dataloader.train.num_workers",
}
_OPTIONAL_HEADS = ("mask", "keypoint")
_UNLIMITED_SIZE = 100_000


@DETECTORS.register("lazy_config")
class Lazy(Detector):
    """Reads a LazyConfig. Its model is wrapped by the family of that model's class."""

    has_named_classes = False
    runs_code = True
    usage = "Name model.pth as train.init_checkpoint of your LazyConfig."

    @classmethod
    def can_open(cls, name: str) -> bool:
        return name.endswith(".py")

    @classmethod
    def configure(cls, cfg: CfgNode) -> None:
        lazy_config = _load_lazy_config(cfg.DA.DEFINITION)
        if "methods" in lazy_config.model:
            raise SetupError("its model has `methods` already. Name the config without them.")
        values = {
            key: OmegaConf.select(lazy_config, path) for key, path in _EQUIVALENT_KEYS.items()
        }
        values["INPUT.FORMAT"] = values["INPUT.FORMAT"] or lazy_config.model.get("input_format")
        values |= _read_model_settings(lazy_config.model)
        values |= _read_data_settings(lazy_config)
        for key, value in values.items():
            if value is not None:
                cfg.merge_from_list([key, list(value) if isinstance(value, ListConfig) else value])

    @classmethod
    def build(cls, cfg: CfgNode) -> nn.Module:
        model_config = _load_lazy_config(cfg.DA.DEFINITION).model
        _set_num_classes(model_config, get_num_classes(cfg))
        for head in _OPTIONAL_HEADS:
            if not cfg.MODEL[f"{head.upper()}_ON"]:
                _remove_head(model_config, head)
        if OmegaConf.select(model_config, "head.norm") == "GN":
            model_config.head.norm = _build_group_norm
        model = instantiate(model_config)
        for module in model.modules():
            if hasattr(module, "test_score_thresh"):
                module.test_score_thresh = get_score_threshold(cfg)
        return model

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Detector:
        model = cls.build(cfg)
        return find_detector_class(type(model))(model, cfg)

    @classmethod
    def mapper(cls, cfg: CfgNode, is_train: bool) -> Mapper:
        lazy_config = _load_lazy_config(cfg.DA.DEFINITION)
        split = "train" if is_train else "test"
        mapper_config = OmegaConf.select(lazy_config, f"dataloader.{split}.mapper")
        if mapper_config is None:
            return MetaArchitecture.mapper(cfg, is_train)
        resize = _find_resize_node(lazy_config, split)
        if resize is not None:
            min_size = cfg.INPUT[f"MIN_SIZE_{split.upper()}"]
            resize.short_edge_length = min_size[0] if is_train and len(min_size) == 1 else min_size
            resize.max_size = cfg.INPUT[f"MAX_SIZE_{split.upper()}"]
        if mapper_config.get("use_instance_mask") and not cfg.MODEL.MASK_ON:
            mapper_config.update(use_instance_mask=False, recompute_boxes=False)
        return DomainMapper(instantiate(mapper_config))

    @classmethod
    def optimizer(cls, cfg: CfgNode, model: Any) -> torch.optim.Optimizer | None:
        optimizer_config = _load_lazy_config(cfg.DA.DEFINITION).get("optimizer")
        if optimizer_config is None:
            return None
        optimizer_config.params.model = model.detector.model
        optimizer_config.lr = cfg.SOLVER.BASE_LR
        optimizer = instantiate(optimizer_config)
        method_parameters = [
            parameter for parameter in model.methods.parameters() if parameter.requires_grad
        ]
        if method_parameters:
            optimizer.add_param_group({"params": method_parameters})
        return maybe_add_gradient_clipping(cfg, optimizer)

    @classmethod
    def fine_tuning(cls, cfg: CfgNode) -> dict[str, Any]:
        """An optimizer other than SGD fine-tunes at a tenth of its configured learning rate."""
        optimizer_config = _load_lazy_config(cfg.DA.DEFINITION).get("optimizer")
        if optimizer_config is None or "SGD" in str(optimizer_config._target_):
            return {}
        return {"SOLVER.BASE_LR": optimizer_config.lr / 10}


def _read_model_settings(model_config: Any) -> dict[str, Any]:
    """Return the yacs values that describe the heads, with None for those that it lacks."""
    values = {
        "MODEL.ROI_HEADS.NUM_CLASSES": _find_value(model_config, "num_classes"),
        "MODEL.ROI_HEADS.SCORE_THRESH_TEST": _find_value(model_config, "test_score_thresh"),
    }
    for head in _OPTIONAL_HEADS:
        key = f"{head}_head"
        nodes = _iter_nodes_with_key(model_config, key)
        values[f"MODEL.{head.upper()}_ON"] = any(node[key] for node in nodes)
    return values


def _read_data_settings(lazy_config: Any) -> dict[str, Any]:
    """Return the yacs values of the datasets, image sizes and flip, or None where absent."""
    values = {}
    for split in ("train", "test"):
        names = OmegaConf.select(lazy_config, f"dataloader.{split}.dataset.names")
        values[f"DATASETS.{split.upper()}"] = [names] if isinstance(names, str) else names
        resize = _find_resize_node(lazy_config, split)
        if resize is not None:
            min_size = resize.short_edge_length
            if split == "train" and isinstance(min_size, int):
                min_size = [min_size]
            values[f"INPUT.MIN_SIZE_{split.upper()}"] = min_size
            values[f"INPUT.MAX_SIZE_{split.upper()}"] = resize.get("max_size", _UNLIMITED_SIZE)
    mapper_config = OmegaConf.select(lazy_config, "dataloader.train.mapper")
    has_flip = mapper_config is None or "Flip" in repr(mapper_config)
    values["INPUT.RANDOM_FLIP"] = "horizontal" if has_flip else "none"
    return values


def _set_num_classes(model_config: Any, num_classes: int) -> None:
    # A node with another value than the outermost one, such as a class-agnostic mask head, stays.
    configured_count = _find_value(model_config, "num_classes")
    nodes = _iter_nodes_with_key(model_config, "num_classes")
    # Select before assigning, since one node's value may interpolate another's.
    selected_nodes = [node for node in nodes if node.num_classes == configured_count]
    for node in selected_nodes:
        node.num_classes = num_classes


def _remove_head(model_config: Any, head: str) -> None:
    for node in list(_iter_nodes_with_key(model_config, f"{head}_head")):
        for key in list(node):
            if key.startswith(f"{head}_"):
                del node[key]


def _build_group_norm(channels: int) -> nn.Module:
    """Detectron2's "GN", which its one-stage heads also call with 1 channel for 32 groups."""
    return nn.GroupNorm(min(32, channels), channels)


_execute_config_file = cache(LazyConfig.load)


def _load_lazy_config(path: str) -> Any:
    """Return a mutable copy. The file is executed only once, since it may register datasets."""
    lazy_config = _execute_config_file(path)
    if "model" not in lazy_config:
        raise SetupError(f"{path} defines no `model`.")
    return copy.deepcopy(lazy_config)


def _iter_nodes_with_key(node: Any, key: str) -> Iterator[Any]:
    """Yield the nodes at any depth that contain `key`, the outermost first."""
    if isinstance(node, DictConfig):
        if key in node:
            yield node
        children = [node[name] for name in node if not OmegaConf.is_missing(node, name)]
    elif isinstance(node, ListConfig):
        children = list(node)
    else:
        return
    for child in children:
        yield from _iter_nodes_with_key(child, key)


def _find_value(root: Any, key: str) -> Any:
    """Return the value of `key` in the outermost node that has it, or None."""
    return next((node[key] for node in _iter_nodes_with_key(root, key)), None)


def _find_resize_node(lazy_config: Any, split: str) -> Any:
    """Return the mapper's `ResizeShortestEdge` if `INPUT` keys can represent it, or else None."""
    mapper_config = OmegaConf.select(lazy_config, f"dataloader.{split}.mapper")
    nodes = [
        node
        for node in _iter_nodes_with_key(mapper_config, "short_edge_length")
        if node._target_ is ResizeShortestEdge
    ]
    if len(nodes) == 1 and (split == "train" or isinstance(nodes[0].short_edge_length, int)):
        return nodes[0]
    return None
