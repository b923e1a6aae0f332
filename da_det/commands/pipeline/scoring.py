"""Scoring models for a verdict: without labels, on labelled target images, and on test sets."""

from collections.abc import Sequence
from dataclasses import replace

from detectron2.config import CfgNode

from da_det.config import override_config
from da_det.data.domain_data import DomainData
from da_det.data.images.hashing import find_identical_files
from da_det.detectors import Detector, build_mapper
from da_det.engine.trainer import DomainAdaptiveTrainer
from da_det.evaluation.score_calibration import fit_score_calibration
from da_det.models.builder import load_detector
from da_det.models.model_spec import ModelSpec
from da_det.reporting.summary import TestSetResult
from da_det.selection.candidate import Candidate
from da_det.selection.label_checks import exclude_training_images
from da_det.selection.scores import LabelledScores, score_labelled_images, score_model
from da_det.selection.validation_set import ValidationSet
from da_det.structures import Record


def load_calibrated_detector(cfg: CfgNode, source_holdout: Sequence[Record]) -> Detector:
    """Load the model of `cfg`, and fit its scores to probabilities on `source_holdout`."""
    detector = load_detector(cfg)
    fit_score_calibration(detector, source_holdout)
    return detector


def score_candidate(
    model: ModelSpec,
    validation_set: ValidationSet,
    baseline: Candidate | None = None,
    iteration: int = -1,
) -> Candidate:
    """Score `model` at its own test size, without target labels.

    Args:
        model: a trained detector.
        validation_set: the same for all models of a comparison.
        baseline: the candidate that `model` is compared with, or None if `model` is that one.
        iteration: the last training iteration of `model`, or -1.
    """
    validation_set = replace(validation_set, mapper=build_mapper(model.config), labelled=())
    baseline_scores = baseline.scores if baseline else None
    detector = load_calibrated_detector(model.config, validation_set.source)
    return Candidate(model, iteration, score_model(detector, validation_set, baseline_scores))


def select_unseen_images(records: Sequence[Record], models: Sequence[ModelSpec]) -> list[Record]:
    """Return the `records` on whose labels none of `models` has trained."""
    if not records:
        return []
    fingerprints = {x for model in models for x in model.read_training_fingerprints()}
    return exclude_training_images(records, fingerprints)


def detect_labelled_images(model: ModelSpec, records: Sequence[Record]) -> LabelledScores | None:
    """Return the detections of `model` in the labelled `records`, as `evaluate` makes them."""
    if not records:
        return None
    cfg = model.config
    records = [record | {"tile": cfg.DA.TILE or 0} for record in records]
    return score_labelled_images(load_detector(cfg), records, build_mapper(cfg))


def add_labelled_scores(candidate: Candidate, records: Sequence[Record]) -> Candidate:
    """Return `candidate` with its scores on the labelled target images `records`."""
    labelled = detect_labelled_images(candidate.model, records)
    return replace(candidate, scores=replace(candidate.scores, labelled=labelled))


def add_source_scores(candidate: Candidate, data: DomainData) -> Candidate:
    """Return `candidate` with its scores on the source hold-out, which then count in a verdict."""
    holdout_scores = None
    if data.source_holdout:
        cfg = candidate.model.config
        detector = load_detector(cfg)
        holdout_scores = score_labelled_images(detector, data.source_holdout, build_mapper(cfg))
    return replace(candidate, scores=replace(candidate.scores, source_holdout=holdout_scores))


def evaluate_test_sets(models: Sequence[ModelSpec], data: DomainData) -> list[TestSetResult]:
    """Return the AP50 of each of `models` on each of `DATASETS.TEST`, which decides nothing."""
    if not data.test_sets:
        return []
    metrics = [compute_test_metrics(load_detector(model.config), data) for model in models]
    target_records = [record for target in data.targets for record in target.records]
    results = []
    for name, dataset in data.test_sets.items():
        records = dataset.records
        class_ap50 = [
            {
                key.removeprefix("AP50-"): value
                for key, value in model_metrics[name].items()
                if key.startswith("AP50-")
            }
            for model_metrics in metrics
        ]
        num_in_target = sum(find_identical_files(records, target_records))
        num_trained_on = len(records) - len(select_unseen_images(records, models))
        results.append(TestSetResult(name, class_ap50, num_in_target, num_trained_on))
    return results


def compute_test_metrics(detector: Detector, data: DomainData) -> dict[str, dict[str, float]]:
    """Return the COCO box metrics of `detector` on each test set of `data`, by its name."""
    metrics = {}
    for name in data.test_sets:
        cfg = override_config(detector.cfg, {"DATASETS.TEST": [name], "DA.PROTOCOLS": ["coco"]})
        results = DomainAdaptiveTrainer.test_detector(cfg, detector, test_sets=data.test_sets)
        metrics[name] = results.get("bbox", {})
    return metrics
