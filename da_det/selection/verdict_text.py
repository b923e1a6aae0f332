"""A verdict as text, and as the keys of summary.json."""

from collections.abc import Sequence
from typing import Any

from da_det.domain_shift.description import get_class_name
from da_det.selection.verdict_types import (
    CONFIDENCE_LEVEL,
    MIN_CHANGE,
    MIN_CLASS_OBJECTS,
    Basis,
    Reason,
    Regression,
    RegressionType,
    ScoreChange,
    Verdict,
)

_MAX_LISTED_CLASSES = 5

_REASON_TEMPLATES = {
    Reason.BETTER: "The {noun} is {likely}better.",
    Reason.WORSE: "The {noun} is {likely}worse.",
    Reason.NO_CLEAR_CHANGE: "Neither model is clearly better.",
    Reason.NEGLIGIBLE_CHANGE: f"The change is too small to matter: at most {MIN_CHANGE:g} point.",
    Reason.TOO_FEW_IMAGES: "There are too few distinct images to decide.",
    Reason.REGRESSION: "The {noun} scores higher, but it is not adopted.",
    Reason.HARMS_DOMAIN: "The {noun} scores higher, but it is not adopted everywhere.",
    Reason.NO_SOURCE: (
        "Without a source or labels, the {noun} cannot be shown to be better: self-training makes "
        "wrong boxes consistent too."
    ),
    Reason.UNEDITED_LABELS: (
        "The labels are a model's own boxes, unedited, so they measure nothing. Correct them first."
    ),
    Reason.NO_BASELINE: "The run had no trained initial model to compare with.",
    Reason.NOT_SCORED: "Training stopped before an adapted model was scored.",
    Reason.COLLAPSED: "The {noun} has collapsed: it finds objects nowhere, or everywhere.",
    Reason.BASELINE_COLLAPSED: "So has the initial model. If this run trained it, use more steps.",
    Reason.DIFFERENT_IMAGES: (
        "The two models were scored on different images. Run `da-det compare` on them."
    ),
}


def summarize_verdict(
    verdict: Verdict, class_names: Sequence[str], noun: str = "adapted model"
) -> dict[str, Any]:
    """Return the keys "verdict", "reason", "evidence", "targets" and, if retained, "source".

    The arguments are those of `describe_verdict`.
    """
    summary = _summarize_decision(verdict, class_names, noun)
    summary["targets"] = [
        {
            "name": target.name,
            **_summarize_decision(target, class_names, noun),
            "retained": target.is_retained,
        }
        for target in verdict.targets
    ]
    if verdict.source:
        summary["source"] = _summarize_decision(verdict.source, class_names, noun)
    return summary


def describe_verdict(
    verdict: Verdict, class_names: Sequence[str], noun: str = "adapted model"
) -> str:
    """Return the decision and its evidence as sentences.

    Args:
        verdict: the overall verdict, or that of one domain.
        class_names: the name of each class id. If empty, classes are numbered.
        noun: what the candidate is called, such as "second model".
    """
    likely = "likely " if verdict.basis is Basis.LABEL_FREE else ""
    sentences = [_REASON_TEMPLATES[x].format(noun=noun, likely=likely) for x in verdict.reasons]
    if Reason.UNEDITED_LABELS in verdict.reasons:
        return " ".join(sentences)
    if verdict.regressions:
        phrases = [describe_regression(x, class_names) for x in verdict.regressions]
        sentences.append(f"The {noun} shows signs of harm: {'; '.join(phrases)}.")
    for domain in verdict.harmed_domains:
        # The only new target has the overall measurement, which follows.
        is_repetition = domain.change and domain.change == verdict.change and not domain.regressions
        if domain is verdict.source or (len(verdict.targets) > 1 and not is_repetition):
            sentences.append(_describe_harmed_domain(domain, class_names))
    if verdict.change:
        sentences.append(_describe_measurement(verdict, verdict.change))
    unmeasured_names = _get_unmeasured_classes(verdict, class_names)
    if unmeasured_names:
        sentences.append(
            f"The labels have fewer than {MIN_CLASS_OBJECTS} objects of "
            f"{_abbreviate_list(unmeasured_names)}, so they cannot measure "
            f"{'that class' if len(unmeasured_names) == 1 else 'those classes'}."
        )
    return " ".join(sentences)


def describe_regression(regression: Regression, class_names: Sequence[str]) -> str:
    """Return `regression` as a clause. `class_names` is as in `describe_verdict`."""
    class_name = ""
    if regression.class_id is not None:
        class_name = get_class_name(class_names, regression.class_id)
    match regression.type:
        case RegressionType.BOX_SIZE:
            direction = "larger" if regression.ratio > 1 else "smaller"
            return f"it draws the same objects {abs(regression.ratio - 1):.0%} {direction}"
        case RegressionType.RESTYLED_SOURCE:
            return "it does worse on source images that were made to look like the target"
        case RegressionType.LOST_CLASS:
            return f"it has lost most of its boxes of {class_name}"
        case RegressionType.FALSE_POSITIVES:
            return f"it reports many more false boxes of {class_name}"
        case RegressionType.EMPTY_IMAGES:
            return f"{regression.ratio:.0%} of its boxes are in images that seemed to be empty"
        case RegressionType.AGREEMENT:
            return "its agreement score, which does not depend on the teacher, is lower"


def _summarize_decision(verdict: Verdict, class_names: Sequence[str], noun: str) -> dict[str, Any]:
    evidence: dict[str, Any] = {"basis": verdict.basis.value}
    if verdict.change:
        harm = [describe_regression(x, class_names) for x in verdict.regressions]
        if len(verdict.targets) > 1:
            for target in verdict.targets:
                phrases = [describe_regression(x, class_names) for x in target.regressions]
                harm += [f"on {target.name}, {phrase}" for phrase in phrases]
        evidence |= {
            "before": verdict.change.before,
            "after": verdict.change.after,
            "difference": verdict.change.difference,
            "interval": list(verdict.change.interval),
            "images": verdict.change.num_images,
            "distinct_images": verdict.change.num_distinct_images,
            "harm": harm,
        }
    if verdict.basis is Basis.LABEL_FREE:
        evidence["score"] = "consensus" if verdict.uses_consensus else "agreement"
    if verdict.basis is Basis.LABELLED:
        evidence["unmeasured_classes"] = _get_unmeasured_classes(verdict, class_names)
    return {
        "verdict": verdict.decision.value,
        "reason": describe_verdict(verdict, class_names, noun),
        "evidence": evidence,
    }


def _describe_harmed_domain(domain: Verdict, class_names: Sequence[str]) -> str:
    phrases = [describe_regression(regression, class_names) for regression in domain.regressions]
    if domain.change is None:
        phrases.append("it has no usable result")
    elif domain.has_lower_score:
        phrases.append(f"{_get_score_name(domain)} went {_describe_change(domain.change)}")
    return f"On {domain.name}, {'; '.join(phrases)}."


def _describe_measurement(verdict: Verdict, change: ScoreChange) -> str:
    images = "image" if change.num_images == 1 else "images"
    if change.num_distinct_images < change.num_images:
        images += f" ({change.num_distinct_images} without near-duplicates)"
    if verdict.basis is Basis.LABELLED:
        return f"On {change.num_images} labelled {images}, AP50 went {_describe_change(change)}."
    return (
        f"On {change.num_images} unlabelled {images}, {_get_score_name(verdict)} went "
        f"{_describe_change(change)}. That score is an indirect sign of accuracy, not a "
        "measurement of it."
    )


def _get_score_name(verdict: Verdict) -> str:
    if verdict.basis is Basis.LABELLED:
        return "AP50"
    if verdict.uses_consensus:
        return "the match with the consensus of the teacher and the initial model"
    return "the agreement score"


def _describe_change(change: ScoreChange) -> str:
    low, high = change.interval
    return (
        f"from {change.before:.1f} to {change.after:.1f}, a change of {change.difference:+z.1f} "
        f"({CONFIDENCE_LEVEL:.0%} interval {low:+z.1f} to {high:+z.1f})"
    )


def _get_unmeasured_classes(verdict: Verdict, class_names: Sequence[str]) -> list[str]:
    unmeasured = [result for result in verdict.classes if not result.is_measured]
    return [get_class_name(class_names, result.class_id) for result in unmeasured]


def _abbreviate_list(names: list[str]) -> str:
    if len(names) <= _MAX_LISTED_CLASSES:
        return ", ".join(names)
    return f"{', '.join(names[:_MAX_LISTED_CLASSES])} and {len(names) - _MAX_LISTED_CLASSES} more"
