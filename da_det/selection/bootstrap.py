"""Confidence intervals for the difference between two models, by a paired bootstrap over images.

A group of near-duplicates is drawn as one image, and counts as one.

Shapes: N images, K classes, B = 1 + the number of resamples.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from da_det.evaluation.disagreement import compute_relative_disagreement
from da_det.evaluation.matching import Matches
from da_det.selection.near_duplicates import group_near_duplicates
from da_det.selection.scores import LabelledScores, ModelScores, TargetScores
from da_det.selection.validators.agreement import compute_agreement
from da_det.selection.verdict_types import CONFIDENCE_LEVEL, ScoreChange
from da_det.structures import BoxTable

_NUM_RESAMPLES = 400
_UNSEEN_OBJECTS = 0.25  # the mean per class and model, of a gamma distribution


def estimate_labelled_change(
    before: LabelledScores, after: LabelledScores, domain_disagreement: float | None = None
) -> ScoreChange:
    """Estimate the change of the mean AP50 on the domain of the labelled images.

    A bootstrap of a few images is overconfident, since it cannot draw an event that the sample
    lacks, such as a rare miss by a nearly perfect model. So each resample also gets a random number
    of objects that only one of the models finds.

    Images that were chosen because the models disagree on them exaggerate the change. So the
    interval also covers the change scaled down to the disagreement on the whole domain.

    Args:
        before, after: the baseline's and the candidate's detections in the same images.
        domain_disagreement: `compute_relative_disagreement` on a random sample of the domain. By
            default, the labelled images are taken to be one.
    """
    generator = np.random.default_rng(0)
    groups = _number_groups(before.appearance_groups, before.num_images, before.ground_truth)
    weights = _draw_weights(groups, generator)
    matches = before.match()
    scores_before = _compute_mean_ap50(matches, weights)
    scores_after = _compute_mean_ap50(after.match(), weights)
    unseen_changes = _draw_unseen_changes(matches, weights[0], generator)
    low, high = _compute_interval(scores_after[1:] - scores_before[1:] + unseen_changes)
    if domain_disagreement is not None:
        disagreement = compute_relative_disagreement(
            before.detections, after.detections, before.num_images
        )
        if disagreement > domain_disagreement:
            low = min(low, low * domain_disagreement / disagreement)
            high = max(high, high * domain_disagreement / disagreement)
    return ScoreChange(
        before=float(scores_before[0]),
        after=float(scores_after[0]),
        interval=(low, high),
        num_images=before.num_images,
        num_distinct_images=int(groups.max()) + 1,
    )


def estimate_agreement_change(
    baseline: ModelScores, candidate: ModelScores, target_indices: Sequence[int]
) -> ScoreChange:
    """Estimate the change of the agreement score, averaged over the targets in `target_indices`.

    `baseline` and `candidate` must have been scored on the same images.
    """
    generator = np.random.default_rng(0)
    pairs = [(baseline.targets[index], candidate.targets[index]) for index in target_indices]
    target_groups = [_group_target_images(before, after) for before, after in pairs]
    target_weights = [_draw_weights(groups, generator) for groups in target_groups]
    ground_truth = baseline.source_ground_truth
    source_weights = None
    if ground_truth is not None:
        tables = [scores.restyled_detections for pair in pairs for scores in pair]
        num_images = int(BoxTable.cat(filter(None, [ground_truth, *tables])).image.max()) + 1
        source_groups = _number_groups(baseline.source_appearance_groups, num_images, ground_truth)
        source_weights = _draw_weights(source_groups, generator)

    def compute_scores(target: TargetScores, weights: np.ndarray) -> np.ndarray:
        source_matches = None
        if ground_truth is not None and target.restyled_detections is not None:
            source_matches = Matches.from_tables(target.restyled_detections, ground_truth)
        return compute_agreement(
            target.detections,
            target.reference_detections,
            target.expected_counts,
            source_matches,
            weights,
            source_weights,
        )

    scores = [
        [compute_scores(before, weights), compute_scores(after, weights)]
        for (before, after), weights in zip(pairs, target_weights, strict=True)
    ]
    return _average_targets(scores, target_groups)


def estimate_consensus_change(
    baseline: ModelScores, candidate: ModelScores, reference_labels: Mapping[int, BoxTable]
) -> ScoreChange:
    """Estimate the change of the AP50 against pseudo ground truth, averaged over targets.

    Args:
        baseline, candidate: scored on the same images.
        reference_labels: the result of `build_reference_labels`, by target index.
    """
    generator = np.random.default_rng(0)
    scores = []
    target_groups = []
    for index, labels in reference_labels.items():
        pair = (baseline.targets[index], candidate.targets[index])
        target_groups.append(_group_target_images(*pair))
        weights = _draw_weights(target_groups[-1], generator)
        matches = [Matches.from_tables(target.detections, labels) for target in pair]
        scores.append([_compute_mean_ap50(model_matches, weights) for model_matches in matches])
    return _average_targets(scores, target_groups)


def _average_targets(
    scores: Sequence[Sequence[np.ndarray]], target_groups: Sequence[np.ndarray]
) -> ScoreChange:
    """Summarise the (B,) `scores` of the baseline and of the candidate on each target."""
    scores_before, scores_after = np.mean(scores, axis=0)
    return ScoreChange(
        before=float(scores_before[0]),
        after=float(scores_after[0]),
        interval=_compute_interval(scores_after[1:] - scores_before[1:]),
        num_images=sum(map(len, target_groups)),
        num_distinct_images=sum(int(groups.max()) + 1 for groups in target_groups),
    )


def _group_target_images(before: TargetScores, after: TargetScores) -> np.ndarray:
    boxes = BoxTable.cat([before.detections, after.detections])
    return _number_groups(before.appearance_groups, before.num_images, boxes)


def _number_groups(
    appearance_groups: Tensor | None, num_images: int, boxes: BoxTable
) -> np.ndarray:
    """Return (N,) near-duplicate group ids from 0. Without `appearance_groups`, all differ."""
    if appearance_groups is None:
        return np.arange(num_images)
    groups = group_near_duplicates(appearance_groups, boxes)
    return torch.unique(groups, return_inverse=True)[1].numpy()


def _draw_weights(groups: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return (B, N) image weights whose rows sum to N. Row 0 is the sample itself."""
    num_groups = groups.max() + 1
    counts = generator.multinomial(num_groups, [1 / num_groups] * num_groups, _NUM_RESAMPLES)
    group_weights = np.vstack([np.ones(num_groups), counts]) / np.bincount(groups)
    return group_weights[:, groups] * len(groups) / num_groups


def _compute_mean_ap50(matches: Matches, weights: np.ndarray) -> np.ndarray:
    """Return (B,) AP50, averaged over the classes that have objects under each weighting."""
    ap50 = matches.compute_weighted_ap50(weights)
    return np.nansum(ap50, axis=1) / np.isfinite(ap50).sum(1).clip(1)


def _draw_unseen_changes(
    matches: Matches, weights: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Return, for each resample, the change of the mean AP50 through objects outside the sample.

    One object changes its class's AP50 by about 100 / the number of its objects.
    """
    object_counts = np.bincount(matches.gt_class_id, weights[matches.gt_image_index])
    object_counts = object_counts[object_counts > 0]
    gains, losses = generator.gamma(_UNSEEN_OBJECTS, size=(2, _NUM_RESAMPLES, len(object_counts)))
    return 100 * ((gains - losses) / (object_counts + 1)).sum(1) / max(len(object_counts), 1)


def _compute_interval(samples: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(samples, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
    return float(low), float(high)
