"""`da-det evaluate`: the average precision of a model, or of a file of predictions."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from da_det.config import get_head_key, get_score_threshold, override_config
from da_det.data.class_mapping import map_classes
from da_det.data.datasets import build_evaluation_dataset, read_labelled_dataset
from da_det.data.images.tiles import split_into_tiles
from da_det.data.predictions import load_detections
from da_det.data.reading.records import Dataset
from da_det.detectors import Detector, get_detector_class
from da_det.engine.trainer import DomainAdaptiveTrainer
from da_det.errors import SetupError
from da_det.evaluation.evaluator import ProtocolEvaluator
from da_det.evaluation.matching import Matches
from da_det.evaluation.protocols import PROTOCOLS, TASKS, get_result_key
from da_det.evaluation.score_thresholds import choose_score_thresholds, describe_detection_limit
from da_det.models.builder import load_detector, tune_allocator
from da_det.models.class_names import apply_dataset_class_names
from da_det.models.class_order import check_class_order
from da_det.models.config_loading import load_config
from da_det.models.model_spec import ModelSpec, resolve_model
from da_det.planning.tiling import choose_tile_size
from da_det.selection.label_checks import check_labels_edited, exclude_training_images
from da_det.structures import BoxTable, Record
from da_det.utils.paths import PathLike, as_list

logger = logging.getLogger(f"detectron2.{__name__}")

_MAX_LISTED_IMAGES = 5


def evaluate(
    model: PathLike | None = None,
    *,
    dataset: PathLike,
    predictions: PathLike | None = None,
    protocol: str = "coco",
    **options: Any,
) -> dict[str, Any]:
    """Return box AP under "bbox", mask AP under "segm" if there are masks, and their settings.

    AP covers all scores, so the model's per-class thresholds do not apply.

    Args:
        model: a run directory, a checkpoint in one, or a model that a detector family opens.
        dataset: the labelled images.
        predictions: a file of detections in those images, to score instead of a model.
        protocol: a name in `PROTOCOLS`.
        options: the keyword arguments of `resolve_model`. With `predictions`, only `classes`,
            `imports` and `overrides` apply.

    Raises:
        SetupError: if the labels are a model's boxes that nobody has edited.
    """
    if protocol not in PROTOCOLS:
        raise SetupError(f"Unknown protocol {protocol!r}. Choose from {', '.join(PROTOCOLS)}.")
    if predictions is None:
        return _evaluate_model(resolve_model(model, **options), str(dataset), protocol)
    model_arguments = [model, *(options.pop(key, None) for key in ("config", "weights", "tile"))]
    if any(argument is not None for argument in model_arguments):
        raise SetupError(
            "--predictions scores a file instead of a model, so it cannot be combined with "
            "--model, --config, --weights or --tile."
        )
    return _evaluate_file(Path(predictions).expanduser(), str(dataset), protocol, **options)


def _evaluate_model(spec: ModelSpec, dataset_name: str, protocol: str) -> dict[str, Any]:
    cfg = override_config(
        spec.config,
        {
            "DATASETS.TEST": [dataset_name],
            "DATASETS.TRAIN": [],
            "DATASETS.TARGET": [],
            "MODEL.KEYPOINT_ON": False,  # No protocol scores keypoints.
        },
    )
    dataset = _read_labels(dataset_name)
    if get_detector_class(cfg).has_named_classes:
        cfg = apply_dataset_class_names(cfg, {dataset_name: dataset})
    has_class_names = bool(cfg.DA.CLASSES)
    dataset = build_evaluation_dataset(dataset_name, dataset, cfg, cfg.DA.CLASSES)
    check_labels_edited(dataset.records, dataset.classes, [dataset_name])

    tune_allocator(cfg)
    tile_size = choose_tile_size(cfg, dataset.records)
    cfg = override_config(cfg, {"DA.TILE": tile_size, "DA.CLASSES": dataset.classes})
    dataset = replace(dataset, records=[record | {"tile": tile_size} for record in dataset.records])
    detector = load_detector(cfg)
    check_class_order(detector, dataset_name, split_into_tiles(dataset.records))
    if not has_class_names:
        logger.warning(
            f"{spec.weights} has no class names, so they are taken in the order of {dataset_name}: "
            f"{', '.join(dataset.classes)}. If the model's order differs, pass it by --classes."
        )

    evaluator = ProtocolEvaluator(dataset, [protocol])
    with Console(stderr=True).status(f"Detecting in {len(dataset.records):,} images"):
        results = DomainAdaptiveTrainer.test_detector(
            cfg, detector, [evaluator], test_sets={dataset_name: dataset}
        )
    detections, _ = evaluator.get_tables()
    relative_detections = _divide_by_image_size(detections, dataset.records)
    check_labels_edited(dataset.records, dataset.classes, [dataset_name], [relative_detections])

    training_images = _find_training_images(dataset.records, detector)
    notes = [_describe_training_images(training_images)]
    if not tile_size:
        notes.append(describe_detection_limit(detections, cfg.TEST.DETECTIONS_PER_IMAGE))
    return _summarize_results(results, evaluator, dataset_name, protocol) | {
        "weights": spec.weights,
        "threshold": get_score_threshold(cfg),
        "min_size": cfg.INPUT.MIN_SIZE_TEST,
        "max_size": cfg.INPUT.MAX_SIZE_TEST,
        "window": dataset.records[0].get("window"),
        "tile": tile_size,
        "training_images": training_images,
        "notes": [note for note in notes if note],
    }


def _evaluate_file(
    path: Path,
    dataset_name: str,
    protocol: str,
    classes: Sequence[str] = (),
    imports: Sequence[PathLike] = (),
    overrides: Sequence[Any] = (),
) -> dict[str, Any]:
    cfg = load_config("", overrides, as_list(imports))
    dataset = _read_labels(dataset_name)
    class_names = map_classes(dataset, cfg.DA.CLASS_MAP).classes
    # An empty DA.WINDOW skips fitting an intensity range, which only a model needs.
    cfg = override_config(
        cfg, {get_head_key(cfg, "NUM_CLASSES"): len(class_names), "DA.WINDOW": ()}
    )
    dataset = build_evaluation_dataset(dataset_name, dataset, cfg, class_names)
    check_labels_edited(dataset.records, dataset.classes, [dataset_name])

    evaluator = ProtocolEvaluator(dataset, [protocol])
    evaluator.add_detections(load_detections(str(path), dataset, dataset_name, as_list(classes)))
    summary = _summarize_results(evaluator.evaluate(), evaluator, dataset_name, protocol)
    return summary | {"predictions": str(path), "notes": []}


def _read_labels(dataset_name: str) -> Dataset:
    dataset = read_labelled_dataset(dataset_name, for_evaluation=True)
    if not any(record["annotations"] for record in dataset.records):
        raise SetupError(f"{dataset_name} has no boxes to score against. Pass a labelled dataset.")
    return dataset


def _summarize_results(
    results: dict[str, Any], evaluator: ProtocolEvaluator, dataset_name: str, protocol: str
) -> dict[str, Any]:
    """Return the keys that the results for a model and for a file have in common."""
    class_names = evaluator.dataset.classes
    image_count = len(evaluator.dataset.records)
    detections, ground_truth = evaluator.get_tables()
    object_counts = Counter(ground_truth.label[~ground_truth.crowd].tolist())
    matches = Matches.from_tables(detections, ground_truth)
    summary = {
        "dataset": dataset_name,
        "images": image_count,
        "objects": {name: object_counts[class_id] for class_id, name in enumerate(class_names)},
        "protocol": protocol,
        "description": PROTOCOLS[protocol].description,
        "thresholds": choose_score_thresholds(matches, image_count, class_names),
    }
    for task in TASKS:
        if get_result_key(task, protocol) in results:
            summary[task] = results[get_result_key(task, protocol)]
    return summary


def _divide_by_image_size(detections: BoxTable, records: list[Record]) -> BoxTable:
    sizes = torch.tensor([[record["width"], record["height"]] * 2 for record in records])
    boxes = detections.boxes / sizes[detections.image]
    return replace(detections, boxes=boxes.float(), score=detections.score.float())


def _find_training_images(records: list[Record], detector: Detector) -> list[str]:
    unseen_records = exclude_training_images(records, detector.training_fingerprints)
    unseen_paths = {record["file_name"] for record in unseen_records}
    return [record["file_name"] for record in records if record["file_name"] not in unseen_paths]


def _describe_training_images(paths: list[str]) -> str:
    if not paths:
        return ""
    listing = ", ".join(Path(path).name for path in paths[:_MAX_LISTED_IMAGES])
    if len(paths) > _MAX_LISTED_IMAGES:
        listing += f" and {len(paths) - _MAX_LISTED_IMAGES:,} more, which --json lists"
    return (
        f"The model has trained on {len(paths):,} of these images, so the AP is too high: "
        f"{listing}."
    )
