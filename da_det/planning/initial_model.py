"""Completing the config of the initial model: its classes, optimiser and preprocessing."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import replace

from detectron2.config import CfgNode

from da_det.data.datasets import attach_preprocessing
from da_det.data.domain_data import DatasetCollection, DomainData
from da_det.data.images.tiles import split_into_tiles
from da_det.detectors import Detector
from da_det.errors import SetupError
from da_det.models.builder import load_detector
from da_det.models.class_names import apply_dataset_class_names
from da_det.models.class_order import check_class_order
from da_det.models.model_spec import ModelSpec, Settings
from da_det.planning import hyperparameters
from da_det.planning.request import AdaptationRequest
from da_det.planning.tiling import choose_tile_size
from da_det.structures import Record


def configure_initial_model(
    request: AdaptationRequest, datasets: DatasetCollection, searched_keys: Container[str] = ()
) -> ModelSpec:
    """Return the model of `request` with every setting that does not depend on the budget.

    A resumed run takes the settings from its plan, so that another machine does not change them.
    `searched_keys` are those whose values a sweep tries.
    """
    model = name_model_classes(request.model, datasets)
    if request.stored_plan:
        return model.apply_settings(request.stored_plan.model_settings)
    uses_adamw = hyperparameters.should_use_adamw(model.config, model.user_overrides, searched_keys)
    settings = hyperparameters.get_fine_tuning_settings(model.config, uses_adamw)
    if request.is_new_detector:
        source = split_into_tiles(_get_source_records(model.config, datasets))
        settings |= hyperparameters.get_new_detector_settings(model.config.MODEL.DEVICE, source)
    return model.apply_settings(settings | choose_preprocessing(model.config, datasets))


def name_model_classes(model: ModelSpec, datasets: DatasetCollection) -> ModelSpec:
    """Return `model` with the class names of the source, or else of the labelled target images."""
    labelled = {name: datasets.evaluation[name] for name in datasets.names.labelled}
    cfg = apply_dataset_class_names(model.config, datasets.source or labelled)
    return replace(model, config=cfg)


def choose_preprocessing(cfg: CfgNode, datasets: DatasetCollection) -> Settings:
    """Return the intensity range and the tile size that suit the first target in `datasets`."""
    target = attach_preprocessing(cfg, next(iter(datasets.targets.values())).records)
    settings: Settings = {"DA.FITTED_WINDOW": list(target[0].get("window", cfg.DA.FITTED_WINDOW))}
    if not cfg.DA.NEW_CLASS_LAYERS:
        with suppress(SetupError):  # raised if the weights are only those of a backbone
            settings["DA.TILE"] = choose_tile_size(cfg, target, _get_source_records(cfg, datasets))
    return settings


def load_initial_detector(model: ModelSpec, data: DomainData) -> Detector:
    """Load `model`, which may be untrained, and check its class order against the labels."""
    detector = load_detector(model.config, strict=False)
    if detector.is_trained and data.source:
        check_class_order(detector, ", ".join(model.config.DATASETS.TRAIN), data.source)
    elif detector.is_trained and data.labelled:
        check_class_order(detector, "the labelled target images", split_into_tiles(data.labelled))
    return detector


def _get_source_records(cfg: CfgNode, datasets: DatasetCollection) -> list[Record]:
    return [
        record
        for dataset in datasets.source.values()
        for record in attach_preprocessing(cfg, dataset.records)
    ]
