"""Resolving the data and the seed of a training or evaluation run."""

import logging
import secrets
from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.utils import comm

from da_det.config import is_source_free, override_config
from da_det.data.domain_data import (
    DatasetNames,
    DomainData,
    build_domain_data,
    load_domain_data,
    read_datasets,
)
from da_det.data.libraries import check_required_libraries
from da_det.data.reading.records import Dataset
from da_det.errors import SetupError
from da_det.evaluation.evaluator import ProtocolEvaluator
from da_det.methods import METHODS
from da_det.models.checkpoint import find_last_checkpoint, read_checkpoint

logger = logging.getLogger(f"detectron2.{__name__}")


def load_run_inputs(cfg: CfgNode, data: DomainData | None = None) -> tuple[CfgNode, DomainData]:
    """Return a config with `DA.CLASSES` filled in, and its data. Errors surface before training.

    Args:
        cfg: the run's config.
        data: its records, if they have been read already.
    """
    if cfg.DA.METHODS and not cfg.DATASETS.TARGET:
        raise SetupError(
            "DATASETS.TARGET is empty, so there is nothing to adapt to. Name the unlabelled images "
            "there, or set DA.METHODS [] to train on the source only."
        )
    if is_source_free(cfg):
        _check_source_free_methods(cfg)
        if not cfg.DA.CLASSES:
            checkpoint = read_checkpoint(find_last_checkpoint(cfg.OUTPUT_DIR) or cfg.MODEL.WEIGHTS)
            cfg = override_config(cfg, {"DA.CLASSES": checkpoint.get("classes", [])})
    if data is None:
        data = load_domain_data(cfg)
    cfg = override_config(cfg, {"DA.CLASSES": cfg.DA.CLASSES or data.class_names})
    check_required_libraries(cfg, data.source)
    for dataset in data.test_sets.values():
        ProtocolEvaluator(dataset, cfg.DA.PROTOCOLS)  # validates the protocols for this dataset
    return cfg, data


def load_test_sets(cfg: CfgNode, dataset_names: Sequence[str]) -> dict[str, Dataset]:
    """Read evaluation datasets by name.

    Args:
        cfg: gives the preprocessing, and the classes by `DA.CLASSES` or else `DATASETS.TRAIN`.
        dataset_names: registered names or paths.
    """
    if not dataset_names:
        return {}
    source = () if cfg.DA.CLASSES else cfg.DATASETS.TRAIN
    datasets = read_datasets(DatasetNames(source=source, test=dataset_names))
    return build_domain_data(datasets, cfg).test_sets


def resolve_seed(cfg: CfgNode) -> CfgNode:
    """Replace a negative `SEED` by that of the run in `OUTPUT_DIR`, or else by a random one."""
    if cfg.SEED >= 0:
        return cfg
    checkpoint = read_checkpoint(find_last_checkpoint(cfg.OUTPUT_DIR))
    saved_settings = checkpoint.get("trainer", {}).get("settings", {})
    seed = comm.all_gather(saved_settings.get("SEED", secrets.randbits(31)))[0]
    logger.info("SEED is %d", seed)
    return override_config(cfg, {"SEED": seed})


def _check_source_free_methods(cfg: CfgNode) -> None:
    names = [name for name in cfg.DA.METHODS if not METHODS[name].needs_source]
    if not names:
        raise SetupError(
            "DATASETS.TRAIN is empty, and none of DA.METHODS works without it. Name the labelled "
            "source images there, or use mean_teacher."
        )
    logger.info("DATASETS.TRAIN is empty. Adapting by %s alone.", ", ".join(names))
