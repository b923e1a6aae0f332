"""The decision whether a candidate is better than the baseline."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean

import torch

from da_det.evaluation.disagreement import compute_relative_disagreement
from da_det.selection.bootstrap import (
    estimate_agreement_change,
    estimate_consensus_change,
    estimate_labelled_change,
)
from da_det.selection.consensus import build_reference_labels, covers_all_classes
from da_det.selection.regression_checks import find_false_positive_regressions, find_regressions
from da_det.selection.scores import LabelledScores, ModelScores
from da_det.selection.verdict_types import (
    MIN_CHANGE,
    Basis,
    ClassResult,
    Decision,
    Reason,
    Regression,
    RegressionType,
    ScoreChange,
    Verdict,
)

MIN_VERDICT_IMAGES = 10
"""With fewer distinct images, the bootstrap interval is unreliable."""


def compute_verdict(
    baseline: ModelScores | None,
    candidate: ModelScores | None,
    *,
    retained_targets: Collection[str] = (),
    was_scored: bool = True,
) -> Verdict:
    """Compare two models on each target, and overall.

    The candidate is adopted if it is better on the new targets together, and harms no domain.

    Args:
        baseline: the initial model's scores, or None if it was not a trained detector.
        candidate: the other model's scores, or None if training produced no usable model.
        retained_targets: the names of the targets on which the candidate only needs to be no
            worse. The source is retained if both models have `source_holdout` scores.
        was_scored: if `candidate` is None, whether any adapted model was scored.
    """
    if baseline is None:
        return Verdict(Decision.INCONCLUSIVE, Basis.NONE, (Reason.NO_BASELINE,))
    if candidate is None or not baseline.is_comparable(candidate):
        verdict = _explain_missing_comparison(baseline, candidate, was_scored)
        targets = [
            replace(verdict, name=target.name, is_retained=target.name in retained_targets)
            for target in baseline.targets
        ]
        return replace(verdict, targets=tuple(targets))

    names = [target.name for target in baseline.targets]
    new_indices = [index for index, name in enumerate(names) if name not in retained_targets]
    new_indices = new_indices or list(range(len(names)))
    targets = [
        replace(
            _judge_target(baseline, candidate, index),
            name=name,
            is_retained=index not in new_indices,
        )
        for index, name in enumerate(names)
    ]
    if len(targets) == 1:
        verdict = replace(targets[0], name="")
    else:
        verdict = _judge_targets_together(baseline, candidate, new_indices)
    verdict = replace(verdict, targets=tuple(targets), source=_judge_source(baseline, candidate))
    if verdict.is_adopted and verdict.harmed_domains:
        return _withhold_adoption(verdict, Reason.HARMS_DOMAIN)
    return verdict


def judge_labelled(
    before: LabelledScores,
    after: LabelledScores,
    num_classes: int,
    domain_disagreement: float | None = None,
) -> Verdict:
    """Return the verdict of the labelled images alone, without any label-free check.

    Args:
        before, after: the baseline's and the candidate's detections in the same images.
        num_classes: the number of classes of the models.
        domain_disagreement: as in `estimate_labelled_change`.
    """
    objects = before.ground_truth[~before.ground_truth.crowd]
    ap50_before = before.match().compute_ap50()
    ap50_after = after.match().compute_ap50()
    classes = [
        ClassResult(class_id, count, ap50_before.get(class_id), ap50_after.get(class_id))
        for class_id, count in enumerate(objects.label.bincount(minlength=num_classes).tolist())
    ]
    verdict = _decide(estimate_labelled_change(before, after, domain_disagreement), Basis.LABELLED)
    return replace(verdict, classes=tuple(classes))


def reject_unedited_labels(verdict: Verdict) -> Verdict:
    """Return `verdict` with every decision that rests on the target labels made inconclusive."""
    verdict = replace(verdict, targets=tuple(map(reject_unedited_labels, verdict.targets)))
    if verdict.basis is not Basis.LABELLED:
        return verdict
    return replace(verdict, decision=Decision.INCONCLUSIVE, reasons=(Reason.UNEDITED_LABELS,))


def _explain_missing_comparison(
    baseline: ModelScores, candidate: ModelScores | None, was_scored: bool
) -> Verdict:
    if candidate is not None:
        return Verdict(Decision.INCONCLUSIVE, Basis.NONE, (Reason.DIFFERENT_IMAGES,))
    if not was_scored:
        return Verdict(Decision.KEEP_ORIGINAL, Basis.NONE, (Reason.NOT_SCORED,))
    return _reject_collapsed(baseline.is_collapsed or baseline.selection_score == 0)


def _reject_collapsed(is_baseline_collapsed: bool) -> Verdict:
    reasons = [Reason.COLLAPSED]
    if is_baseline_collapsed:
        reasons.append(Reason.BASELINE_COLLAPSED)
    return Verdict(Decision.KEEP_ORIGINAL, Basis.NONE, tuple(reasons))


def _judge_target(baseline: ModelScores, candidate: ModelScores, index: int) -> Verdict:
    """Judge one target by its labels if it has enough of them, and otherwise without labels."""
    before = baseline.targets[index]
    after = candidate.targets[index]
    is_only_target = len(baseline.targets) == 1
    labelled_verdict = _judge_target_labels(baseline, candidate, [index])
    if labelled_verdict and (is_only_target or _is_measurement(labelled_verdict)):
        unmeasured = [x.class_id for x in labelled_verdict.classes if not x.is_measured]
        regressions = find_regressions(
            before, after, baseline.source_ground_truth, labelled_verdict.change, unmeasured
        )
        return _add_regressions(labelled_verdict, regressions)
    if labelled_verdict and labelled_verdict.change and labelled_verdict.change.interval[1] < 0:
        return labelled_verdict  # too few labels to decide, but they contradict any gain
    verdict = _judge_without_labels(baseline, candidate, [index])
    if verdict.basis is Basis.NONE:
        return verdict
    regressions = find_regressions(before, after, baseline.source_ground_truth, verdict.change)
    return _add_regressions(verdict, regressions)


def _judge_targets_together(
    baseline: ModelScores, candidate: ModelScores, indices: Sequence[int]
) -> Verdict:
    """Judge the pooled targets. Their label-free regression checks are in their own verdicts.

    If the labels decide nothing, the targets without labels can still show a gain.
    """
    labelled_verdict = _judge_target_labels(baseline, candidate, indices)
    if labelled_verdict is None or baseline.labelled is None:
        return _judge_without_labels(baseline, candidate, indices)
    unlabelled = [index for index in indices if index + 1 not in baseline.labelled.domains]
    if labelled_verdict.is_adopted or labelled_verdict.shows_harm or not unlabelled:
        return labelled_verdict
    return _judge_without_labels(baseline, candidate, unlabelled)


def _judge_target_labels(
    baseline: ModelScores, candidate: ModelScores, indices: Sequence[int]
) -> Verdict | None:
    """Judge by the labelled images of the targets in `indices`. Return None without any."""
    before = baseline.labelled
    after = candidate.labelled
    if before is None or after is None:
        return None
    if len(indices) < len(baseline.targets):
        image_indices = torch.isin(before.domains - 1, torch.tensor(indices)).nonzero().flatten()
        if not len(image_indices):
            return None
        before = before.select_images(image_indices)
        after = after.select_images(image_indices)
    pairs = [(baseline.targets[index], candidate.targets[index]) for index in indices]
    disagreement = fmean(
        compute_relative_disagreement(first.detections, second.detections, first.num_images)
        for first, second in pairs
    )
    verdict = judge_labelled(before, after, baseline.num_classes, disagreement)
    # AP50 ignores a class without objects, but every detection of that class is known to be false.
    absent_classes = [result.class_id for result in verdict.classes if not result.num_objects]
    return _add_regressions(verdict, find_false_positive_regressions(before, after, absent_classes))


def _judge_without_labels(
    baseline: ModelScores, candidate: ModelScores, indices: Sequence[int]
) -> Verdict:
    if all(candidate.targets[index].is_collapsed for index in indices):
        return _reject_collapsed(all(baseline.targets[index].is_collapsed for index in indices))
    agreement = estimate_agreement_change(baseline, candidate, indices)
    labels = {}
    for index in indices:
        table = build_reference_labels(baseline.targets[index])
        if table is not None:
            labels[index] = table
    if len(labels) < len(indices):
        verdict = _decide(agreement, Basis.LABEL_FREE)
    else:
        is_complete = all(covers_all_classes(labels[x], baseline.targets[x]) for x in indices)
        consensus = estimate_consensus_change(baseline, candidate, labels)
        verdict = _combine_label_free_scores(agreement, consensus, is_complete)
    if verdict.is_adopted and baseline.source_ground_truth is None:
        return _withhold_adoption(verdict, Reason.NO_SOURCE)
    return verdict


def _combine_label_free_scores(
    agreement: ScoreChange, consensus: ScoreChange, is_complete: bool
) -> Verdict:
    """Adopt if one score rose clearly, and the other concurs.

    Unless the consensus `is_complete`, the gain may lie in classes that it lacks. It then concurs
    by not falling.
    """
    agreement_verdict = _decide(agreement, Basis.LABEL_FREE)
    verdict = replace(_decide(consensus, Basis.LABEL_FREE), uses_consensus=True)
    # The teacher has trained the candidate, so a score that it has no part in must not fall.
    if agreement.difference < -MIN_CHANGE:
        return _add_regressions(verdict, [Regression(RegressionType.AGREEMENT)])
    concurs = consensus.difference > (MIN_CHANGE if is_complete else -MIN_CHANGE)
    if concurs and agreement_verdict.is_adopted and not verdict.is_adopted:
        return agreement_verdict
    return verdict


def _judge_source(baseline: ModelScores, candidate: ModelScores) -> Verdict | None:
    if baseline.source_holdout is None or candidate.source_holdout is None:
        return None
    verdict = judge_labelled(
        baseline.source_holdout, candidate.source_holdout, baseline.num_classes
    )
    return replace(verdict, name="source", is_retained=True)


def _is_measurement(verdict: Verdict) -> bool:
    """Return whether a labelled `verdict` has enough images, and any objects."""
    has_objects = any(result.num_objects for result in verdict.classes)
    return has_objects and Reason.TOO_FEW_IMAGES not in verdict.reasons


def _decide(change: ScoreChange, basis: Basis) -> Verdict:
    low, high = change.interval
    if change.num_distinct_images < MIN_VERDICT_IMAGES:
        return Verdict(Decision.INCONCLUSIVE, basis, (Reason.TOO_FEW_IMAGES,), change)
    if low <= 0 <= high:
        return Verdict(Decision.INCONCLUSIVE, basis, (Reason.NO_CLEAR_CHANGE,), change)
    if abs(change.difference) <= MIN_CHANGE:
        return Verdict(Decision.INCONCLUSIVE, basis, (Reason.NEGLIGIBLE_CHANGE,), change)
    if low > 0:
        return Verdict(Decision.ADOPT, basis, (Reason.BETTER,), change)
    return Verdict(Decision.KEEP_ORIGINAL, basis, (Reason.WORSE,), change)


def _add_regressions(verdict: Verdict, regressions: Sequence[Regression]) -> Verdict:
    verdict = replace(verdict, regressions=(*verdict.regressions, *regressions))
    if verdict.regressions and (verdict.is_adopted or verdict.reasons == (Reason.NO_SOURCE,)):
        return _withhold_adoption(verdict, Reason.REGRESSION)
    return verdict


def _withhold_adoption(verdict: Verdict, reason: Reason) -> Verdict:
    return replace(verdict, decision=Decision.INCONCLUSIVE, reasons=(reason,))
