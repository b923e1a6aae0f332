"""Completing the scores of a run's models, and computing its verdict."""

from dataclasses import replace

from da_det.commands.pipeline.run_context import RunContext
from da_det.commands.pipeline.scoring import (
    add_labelled_scores,
    add_source_scores,
    score_candidate,
    select_unseen_images,
)
from da_det.commands.pipeline.stage import AdaptationResult
from da_det.selection.candidate import Candidate
from da_det.selection.scores import LabelledScores
from da_det.selection.validation_set import ValidationSet
from da_det.selection.verdict import compute_verdict
from da_det.selection.verdict_types import Verdict


def is_scored_on(candidate: Candidate, validation_set: ValidationSet) -> bool:
    """Return whether the stored scores of `candidate` are those of the targets and images in
    `validation_set`, which they are not if an earlier release began the run."""
    scored_names = [target.name for target in candidate.scores.targets]
    has_same_names = scored_names == [target.name for target in validation_set.targets]
    return has_same_names and candidate.scores.matches_sample(validation_set)


def rescore_candidates(result: AdaptationResult, validation_set: ValidationSet) -> AdaptationResult:
    """Return `result` with both models scored anew on `validation_set`."""
    baseline = score_candidate(result.baseline.model, validation_set)
    adapted = result.adapted
    if adapted:
        adapted = score_candidate(adapted.model, validation_set, baseline, adapted.iteration)
    return replace(result, baseline=baseline, adapted=adapted)


def judge_candidates(run: RunContext, result: AdaptationResult) -> tuple[AdaptationResult, Verdict]:
    """Return `result` with all scores that the verdict needs, and the verdict."""
    candidates = [result.baseline, result.adapted] if result.adapted else [result.baseline]
    if result.baseline.scores.labelled is None:
        records = select_unseen_images(run.data.labelled, [x.model for x in candidates])
        candidates = [add_labelled_scores(candidate, records) for candidate in candidates]
    if run.plan.previous_run and not run.plan.skips_adaptation:
        candidates = [add_source_scores(candidate, run.data) for candidate in candidates]
    baseline = candidates[0]
    adapted = candidates[1] if result.adapted else None
    verdict = compute_verdict(
        baseline.scores,
        adapted.scores if adapted else None,
        retained_targets=_list_retained_targets(run, baseline.scores.labelled),
        was_scored=not result.divergence,
    )
    return replace(result, baseline=baseline, adapted=adapted), verdict


def _list_retained_targets(run: RunContext, labelled: LabelledScores | None) -> list[str]:
    """Return the targets that need only not get worse: those for which the run has nothing new."""
    if not (run.plan.skips_adaptation and labelled):
        return run.request.retained_targets
    labelled_names = {run.data.targets[domain - 1].name for domain in labelled.domains.tolist()}
    return [name for name in run.request.retained_targets if name not in labelled_names]
