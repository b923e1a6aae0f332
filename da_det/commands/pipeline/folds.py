"""Training on a few labelled target images, so that the same images can still score the result.

The images are split into folds. For each fold, a copy of the model trains on the other folds and
then detects in that one. The copies start alike and train briefly, so the mean of their weights
is a detector too (Wortsman et al. 2022, "Model soups"), and one that has seen every label.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from da_det.commands.pipeline.run_context import RunContext
from da_det.commands.pipeline.scoring import (
    add_labelled_scores,
    detect_labelled_images,
    score_candidate,
    select_unseen_images,
)
from da_det.commands.pipeline.stage import AdaptationResult, run_stage
from da_det.data.batches.mapper import Mapper
from da_det.detectors import build_mapper
from da_det.evaluation.inference import build_ground_truth_table
from da_det.models.builder import load_detector
from da_det.models.checkpoint import read_checkpoint, save_weights
from da_det.models.model_spec import ModelSpec
from da_det.planning.hyperparameters import NUM_FOLDS, build_fold_schedule
from da_det.planning.plan import TrainingStage
from da_det.planning.teacher_choice import FOUNDATION_METHOD
from da_det.selection.near_duplicates import group_by_appearance, group_near_duplicates
from da_det.selection.scores import LabelledScores
from da_det.selection.validation_set import ValidationSet
from da_det.selection.verdict import compute_verdict
from da_det.structures import Record


def cross_validate(
    run: RunContext, result: AdaptationResult, validation_set: ValidationSet
) -> AdaptationResult:
    """Train on the labelled target images by folds, and score both models on them.

    Returns:
        `result`, whose adapted model is the mean of the folds' models, with out-of-fold scores.
    """
    baseline = result.baseline
    model, iteration = _choose_model_to_fine_tune(run, result)
    records = select_unseen_images(run.data.labelled, [baseline.model, model])
    mapper = build_mapper(model.config)
    folds = split_folds(records, mapper)

    fold_models = []
    fold_detections = []
    for fold_index, record_indices in enumerate(folds, 1):
        held_out = [records[index] for index in record_indices]
        held_out_ids = set(map(id, held_out))
        training = [record for record in run.data.labelled if id(record) not in held_out_ids]
        data = replace(run.data, labelled_training=training)
        stage = _build_fold_stage(run, result.stage, model, fold_index)
        title = f"Learning the labels, fold {fold_index} of {len(folds)}"
        fold_models.append(run_stage(run, stage, model, data, title, validation_set.survey))
        scores = detect_labelled_images(fold_models[-1], held_out)
        if scores:
            fold_detections.append((record_indices, scores.detections))

    mean_model = _average_models(fold_models, run.directory / "folds" / "model_mean.pth")
    adapted = score_candidate(mean_model, validation_set, baseline, iteration)
    labelled = LabelledScores.from_folds(records, mapper, fold_detections) if records else None
    adapted = replace(adapted, scores=replace(adapted.scores, labelled=labelled))
    return replace(result, baseline=add_labelled_scores(baseline, records), adapted=adapted)


def split_folds(records: Sequence[Record], mapper: Mapper) -> list[list[int]]:
    """Return the indices into `records` of each fold. Near-duplicates share a fold."""
    if not records:
        return [[]]
    appearance_groups = group_by_appearance(records, mapper)
    groups = group_near_duplicates(appearance_groups, build_ground_truth_table(records))
    fold_ids = groups.unique(return_inverse=True)[1] % NUM_FOLDS
    return [(fold_ids == fold_id).nonzero().flatten().tolist() for fold_id in fold_ids.unique()]


def _choose_model_to_fine_tune(run: RunContext, result: AdaptationResult) -> tuple[ModelSpec, int]:
    """Return the adapted model and its iteration, or the initial one if adaptation did harm.

    The labels take no part in this choice, so that they can still judge the result.
    """
    baseline = result.baseline
    previous_run = run.request.previous_run
    if run.plan.skips_adaptation and previous_run and not previous_run.shows_harm:
        # The earlier run's adapted model, even if there was too little evidence to adopt it.
        weights = previous_run.directory / previous_run.models[-1].weights
        model = baseline.model.replace_weights(weights)
        if len(select_unseen_images(run.data.labelled, [baseline.model, model])) >= NUM_FOLDS:
            return model, baseline.iteration
    adapted = result.adapted
    if adapted is None or compute_verdict(baseline.scores, adapted.scores).shows_harm:
        return baseline.model, baseline.iteration
    return adapted.model, adapted.iteration


def _build_fold_stage(
    run: RunContext, adaptation_stage: TrainingStage, model: ModelSpec, fold_index: int
) -> TrainingStage:
    # A fold corrects the errors that adaptation left, and pseudo-labels would repeat those. That
    # holds even for a foundation teacher that trains on the fold's labels.
    methods = [name for name in adaptation_stage.methods if name != FOUNDATION_METHOD]
    settings = build_fold_schedule(run.plan.fold_steps, methods) | {"DA.METHODS": methods}
    if run.plan.folds_omit_unlabelled:
        settings["DA.LABELLED.SHARE"] = 1.0
    settings["SEED"] = adaptation_stage.settings.get("SEED", model.config.SEED) + fold_index
    settings["DA.LABELLED.SET"] = list(run.plan.datasets.labelled)[-1]
    return adaptation_stage.derive(f"folds/{fold_index}", settings)


def _average_models(models: Sequence[ModelSpec], path: Path) -> ModelSpec:
    """Save the mean of the weights of `models` to `path`, and return that model."""
    weights = [read_checkpoint(model.weights)["model"] for model in models]
    mean_weights = {
        key: torch.stack([state[key].double() for state in weights]).mean(0) for key in weights[0]
    }
    detector = load_detector(models[0].config)
    detector.model.load_state_dict(mean_weights)
    fingerprints = {x for model in models for x in model.read_training_fingerprints()}
    detector.training_fingerprints = sorted(fingerprints)
    save_weights(detector, path)
    return models[0].replace_weights(path)
