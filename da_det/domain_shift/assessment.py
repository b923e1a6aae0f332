"""The ranking of targets, with a recommendation and per-class findings for each."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from da_det.domain_shift.degradation import (
    Degradation,
    compute_detection_statistics,
    estimate_degradation,
)
from da_det.domain_shift.domain_outputs import DomainOutputs
from da_det.domain_shift.types import Shift, is_scale_shifted
from da_det.evaluation.matching import count_confident_boxes

_MIN_DEGRADATION = 0.1  # a smaller one is not worth a run
_MIN_DROP = 0.05  # that the lower bound of a drop must exceed
_MIN_AGREEMENT_DROP = 0.1  # as the only evidence, since harmless shifts lower the agreement too
_CLEAR_SHIFT_DISTANCE = 1.0  # one standard deviation between images
_MAX_ADAPTABLE_COUNT_DROP = 0.95
_MIN_IMAGES = 10  # a bootstrap of fewer is overconfident
_MIN_CLASS_BOXES = 5  # expected in a sample, for a finding about a class
_MIN_REFERENCE_AGREEMENT = 0.5  # for a target that replaces the source to be left


class Recommendation(StrEnum):
    """What to do about a target."""

    LEAVE = "leave"
    ADAPT = "adapt"
    LABEL = "label"


@dataclass(frozen=True)
class TargetAssessment:
    """One target's result. `reason` explains `recommendation` in a sentence or two."""

    name: str
    degradation: Degradation
    recommendation: Recommendation
    reason: str


def choose_reference_target(targets: Mapping[str, DomainOutputs], num_classes: int) -> str:
    """Return the name of the target that replaces a missing source.

    That is the one with the most sure and stable boxes. Agreement alone would prefer a target in
    which only the easiest objects are still found.
    """

    def compute_quality(name: str) -> float:
        statistics = compute_detection_statistics(targets[name], num_classes)
        quality = statistics.count[0] ** 0.5 * statistics.precision[0] * statistics.agreement[0]
        return float((quality**0.5).sum())

    return max(targets, key=compute_quality)


def rank_targets(
    targets: Mapping[str, DomainOutputs], reference: DomainOutputs, num_classes: int
) -> list[TargetAssessment]:
    """Return an assessment of each target, first those that need work most.

    Args:
        targets: by name.
        reference: the outputs on the source, or else one of `targets`.
        num_classes: the number of the detector's classes.
    """
    assessments = []
    for name, outputs in targets.items():
        degradation = estimate_degradation(outputs, reference, num_classes)
        if outputs is reference:
            recommendation, reason = _recommend_for_reference(outputs, num_classes, len(targets))
        else:
            recommendation, reason = _recommend_action(degradation, outputs, reference)
        assessments.append(TargetAssessment(name, degradation, recommendation, reason))
    return sorted(assessments, key=lambda assessment: -assessment.degradation.total.value)


def describe_class(
    class_id: int,
    degradation: Degradation,
    target: DomainOutputs,
    reference: DomainOutputs,
    shift: Shift,
) -> list[str]:
    """Return a sentence for each thing that is significantly different about the class `class_id`.

    Args:
        class_id: the class to describe.
        degradation: the comparison of `target` with `reference`.
        target, reference: the detector's outputs.
        shift: gives the sizes of the target's objects, if they were measured.
    """
    num_classes = len(degradation.class_count_drops)
    box_count = int(count_confident_boxes(target.detections, num_classes)[class_id])
    reference_count = int(count_confident_boxes(reference.detections, num_classes)[class_id])
    rate = box_count / target.num_images
    reference_rate = reference_count / reference.num_images
    rates = f"{rate:.2f} confident boxes per image instead of {reference_rate:.2f}"
    expected_count = reference_rate * target.num_images
    if max(box_count, expected_count) < _MIN_CLASS_BOXES:
        return ["Too rarely detected to assess."]

    findings = []
    count_drop = degradation.class_count_drops[class_id]
    is_shifted = degradation.is_shifted
    if not box_count:
        findings.append(f"Absent, or always missed: {rates}.")
    elif count_drop.low > _MIN_DROP and rate < reference_rate:
        cause = "Objects are missed, or there are fewer" if is_shifted else "Fewer objects"
        findings.append(f"{cause}: {rates}.")
    elif count_drop.high < -_MIN_DROP and rate > reference_rate:
        cause = "Some boxes are false, or there are more objects" if is_shifted else "More objects"
        findings.append(f"{cause}: {rates}.")
    agreement_drop = degradation.class_agreement_drops[class_id]
    if box_count and is_shifted and agreement_drop.low > _MIN_DROP:
        findings.append(
            f"Boxes are unstable, so more may be false: they agree {agreement_drop.value:.0%} less "
            "with a second view of the image."
        )
    scale = shift.class_scales[class_id] if shift.class_scales else None
    if scale and is_scale_shifted(scale) and is_scale_shifted(shift.scale):
        direction = "smaller" if scale < 1 else "larger"
        findings.append(f"Objects are {direction}, about {scale:.1f} times the trained size.")
    return findings


def _recommend_action(
    degradation: Degradation, target: DomainOutputs, reference: DomainOutputs
) -> tuple[Recommendation, str]:
    if min(target.num_images, reference.num_images) < _MIN_IMAGES:
        return Recommendation.LABEL, (
            f"A comparison without labels needs {_MIN_IMAGES} images on each side, but the target "
            f"has {target.num_images} and the reference {reference.num_images}."
        )
    if not len(reference.detections):
        return Recommendation.LABEL, "The model detects nothing in the reference images."
    if not degradation.is_shifted:
        return Recommendation.LEAVE, "The images are much like those of the reference."
    is_less_sure = degradation.precision_drop.low > _MIN_DROP
    finds_fewer = degradation.count_drop.low > _MIN_DROP
    is_unstable = degradation.agreement_drop.low > _MIN_AGREEMENT_DROP
    has_clear_loss = is_less_sure or is_unstable or finds_fewer
    if not has_clear_loss or degradation.total.value < _MIN_DEGRADATION:
        if degradation.count_drop.high < -_MIN_DROP:
            return Recommendation.LABEL, (
                "The images differ, and the model finds more objects. Only labels can tell "
                "whether those are false."
            )
        return Recommendation.LEAVE, "The images differ, but the detections show no clear loss."
    is_clearly_shifted = degradation.early_distance > _CLEAR_SHIFT_DISTANCE
    if degradation.count_drop.value > _MAX_ADAPTABLE_COUNT_DROP and not is_clearly_shifted:
        return Recommendation.LABEL, (
            "The model finds almost nothing. Only labels can tell whether there are objects, and "
            "whether an adapted model finds them."
        )
    if degradation.agreement_drop.low > _MIN_DROP:
        return Recommendation.ADAPT, "The images differ, and the boxes are less stable."
    if is_clearly_shifted and (is_less_sure or finds_fewer):
        return (
            Recommendation.ADAPT,
            "The images differ clearly, and the model is less sure or finds less.",
        )
    return Recommendation.LABEL, (
        "The images and the detections differ, but the boxes are about as stable. Only labels can "
        "tell whether the model is wrong, or the scenes have other numbers of objects."
    )


def _recommend_for_reference(
    outputs: DomainOutputs, num_classes: int, num_targets: int
) -> tuple[Recommendation, str]:
    if num_targets == 1:
        return Recommendation.LABEL, "There is no source and no other target to compare with."
    if _compute_mean_agreement(outputs, num_classes) < _MIN_REFERENCE_AGREEMENT:
        return Recommendation.LABEL, "This is the best target, but even its boxes are unstable."
    return Recommendation.LEAVE, "This is the best target, with which the others are compared."


def _compute_mean_agreement(outputs: DomainOutputs, num_classes: int) -> float:
    """Return the agreement, averaged over the classes by their counts."""
    statistics = compute_detection_statistics(outputs, num_classes)
    counts = statistics.count[0]
    return float(statistics.agreement[0] @ counts / counts.sum()) if counts.any() else 0.0
