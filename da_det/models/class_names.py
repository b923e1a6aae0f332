"""Finding the class names of a model.

The first of these that has any names counts: `--classes`, the config, the checkpoint, and a
labelled dataset.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from da_det.config import get_head_key, get_num_classes, override_config
from da_det.data.class_mapping import map_classes, merge_class_names
from da_det.data.datasets import read_dataset
from da_det.data.reading.class_names import normalize_class_name
from da_det.data.reading.records import Dataset
from da_det.detectors import get_detector_class
from da_det.errors import SetupError

logger = logging.getLogger(f"detectron2.{__name__}")


def apply_class_names(
    cfg: CfgNode, class_names: Sequence[str], checkpoint_class_names: Sequence[str]
) -> CfgNode:
    """Return `cfg` with `DA.CLASSES` set, and with a matching number of classes if it may change.

    Args:
        cfg: the config of the model.
        class_names: the names that the user gave, which replace those of `cfg`.
        checkpoint_class_names: the names to use if neither the user nor `cfg` has any.
    """
    count_key = get_head_key(cfg, "NUM_CLASSES")
    names = tuple(class_names or cfg.DA.CLASSES)
    if names and not _accepts_any_class_count(cfg) and len(names) != get_num_classes(cfg):
        raise SetupError(
            f"{count_key} is {get_num_classes(cfg)}, but {len(names)} classes are named: "
            f"{', '.join(names)}. Name each of the model's classes, in its order."
        )
    names = tuple(normalize_class_name(str(name)) for name in names or checkpoint_class_names)
    if names and _accepts_any_class_count(cfg):
        return override_config(cfg, {"DA.CLASSES": names, count_key: len(names)})
    return override_config(cfg, {"DA.CLASSES": names})


def apply_training_class_names(cfg: CfgNode) -> CfgNode:
    """Return `cfg` with the class names of its `DATASETS.TRAIN`, if it has none and those fit."""
    if cfg.DA.CLASSES or not cfg.DATASETS.TRAIN:
        return cfg
    # A built-in dataset has class names even if its files are absent.
    names = MetadataCatalog.get(cfg.DATASETS.TRAIN[0]).get("thing_classes", ())
    if not names:
        with suppress(SetupError):
            datasets = [read_dataset(name, labels=True) for name in cfg.DATASETS.TRAIN]
            names = merge_class_names([map_classes(x, cfg.DA.CLASS_MAP) for x in datasets])
    if len(names) != get_num_classes(cfg):
        return cfg
    return override_config(cfg, {"DA.CLASSES": tuple(names)})


def apply_dataset_class_names(cfg: CfgNode, datasets: Mapping[str, Dataset]) -> CfgNode:
    """Return `cfg` with the class names of the labelled `datasets`, if it has none of its own."""
    if cfg.DA.CLASSES or not datasets:
        return cfg
    count_key = get_head_key(cfg, "NUM_CLASSES")
    num_classes = get_num_classes(cfg)
    names = merge_class_names([map_classes(x, cfg.DA.CLASS_MAP) for x in datasets.values()])
    if not names:
        return cfg
    if len(names) != num_classes and not _accepts_any_class_count(cfg):
        raise SetupError(
            f"The model has {num_classes} classes ({count_key}), but {' with '.join(datasets)} has "
            f"{len(names)}: {', '.join(names)}. Name the model's classes in its order by "
            "--classes, or add DA.NEW_CLASS_LAYERS True to train it for those of the source."
        )
    return override_config(cfg, {"DA.CLASSES": tuple(names), count_key: len(names)})


def get_shared_class_names(first: CfgNode, second: CfgNode) -> list[str]:
    """Return the class names that either of two models has, or raise if their classes differ."""
    first_names = list(first.DA.CLASSES)
    second_names = list(second.DA.CLASSES)
    names_differ = first_names and second_names and first_names != second_names
    if names_differ or get_num_classes(first) != get_num_classes(second):
        raise SetupError(
            "The models need the same classes in the same order. "
            f"{_describe_classes(first)}, and {_describe_classes(second)}."
        )
    return first_names or second_names


def get_display_class_names(cfg: CfgNode) -> list[str]:
    """Return the class names of `cfg`, or else warn and return the class ids as strings."""
    if cfg.DA.CLASSES:
        return list(cfg.DA.CLASSES)
    logger.warning(f"{cfg.MODEL.WEIGHTS} has no class names. Give them by --classes.")
    return [str(class_id) for class_id in range(get_num_classes(cfg))]


def _describe_classes(cfg: CfgNode) -> str:
    description = ", ".join(cfg.DA.CLASSES) or f"{get_num_classes(cfg)} classes"
    return f"{cfg.MODEL.WEIGHTS} has {description}"


def _accepts_any_class_count(cfg: CfgNode) -> bool:
    return cfg.DA.NEW_CLASS_LAYERS or get_detector_class(cfg).has_named_classes
