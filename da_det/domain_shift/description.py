"""A survey as text."""

from collections.abc import Sequence

from da_det.domain_shift.types import Shift, Survey, is_scale_shifted

_MIN_REPORTED_Z_SCORE = 0.75
_MAX_LISTED_CLASSES = 5
_APPEARANCE_ADJECTIVES = {  # for a negative and a positive z-score
    "brightness": ("darker", "brighter"),
    "contrast": ("lower in contrast", "higher in contrast"),
    "detail": ("softer", "sharper or noisier"),
    "saturation": ("less colourful", "more colourful"),
    "tint": ("of another tint", "of another tint"),
}


def describe_survey(
    survey: Survey, class_names: Sequence[str], target_names: Sequence[str] = ()
) -> dict[str, str]:
    """Return a sentence for each measured topic, such as "Scale" or "Scale (night)".

    A shift without `detections_per_image`, such as one that a continued run inherits, has no
    "Objects".

    Args:
        survey: the survey to describe.
        class_names: the name of each class id. If empty, classes are numbered.
        target_names: the name of each target, used if there are several. If empty, they are
            numbered.
    """
    descriptions = {}
    for index, shift in enumerate(survey.shifts):
        suffix = ""
        if len(survey.shifts) > 1:
            suffix = f" ({target_names[index]})" if target_names else f" (target {index + 1})"
        if shift.class_scales:
            descriptions[f"Scale{suffix}"] = _describe_scale(survey, shift, class_names)
        if shift.appearance_z_scores:
            descriptions[f"Look{suffix}"] = _describe_appearance(shift)
        if shift.detections_per_image:
            descriptions[f"Objects{suffix}"] = _describe_density(survey, shift)
    if survey.missing_classes:
        names = [get_class_name(class_names, class_id) for class_id in survey.missing_classes]
        descriptions["Missing"] = f"the source has no boxes of {', '.join(names)}"
    return descriptions


def get_class_name(class_names: Sequence[str], class_id: int) -> str:
    """Return the entry `class_id` of `class_names`, or "class 3" if there are no names."""
    return class_names[class_id] if class_names else f"class {class_id}"


def _describe_scale(survey: Survey, shift: Shift, class_names: Sequence[str]) -> str:
    scales = {class_id: scale for class_id, scale in enumerate(shift.class_scales) if scale}
    if not scales:
        return "unknown, since too few objects were detected at any image size"
    reference = "the source's"
    if not survey.source_detections_per_image:
        reference = "those that the model was trained on"
    if is_scale_shifted(shift.scale):
        direction = "smaller" if shift.scale < 1 else "larger"
        ratio = f"about {shift.scale:.1f} times the size of {reference}"
        text = f"the target's objects are {direction}, {ratio}"
    else:
        text = f"the target's objects are about as large as {reference}"
    if len(shift.class_scales) == 1:
        return text
    most_shifted = sorted(scales, key=lambda class_id: min(scales[class_id], 1 / scales[class_id]))
    details = [
        f"{get_class_name(class_names, class_id)} {scales[class_id]:.1f}"
        for class_id in most_shifted[:_MAX_LISTED_CLASSES]
    ]
    return f"{text} ({', '.join(details)})"


def _describe_appearance(shift: Shift) -> str:
    z_scores = sorted(shift.appearance_z_scores.items(), key=lambda item: -abs(item[1]))
    adjectives = [
        _APPEARANCE_ADJECTIVES[statistic][z_score > 0]
        for statistic, z_score in z_scores
        if abs(z_score) >= _MIN_REPORTED_Z_SCORE
    ]
    return f"the target's images are {', '.join(adjectives) or 'much like those of the source'}"


def _describe_density(survey: Survey, shift: Shift) -> str:
    num_detections = sum(shift.detections_per_image)
    text = f"the initial model finds {num_detections:.1f} objects in a target image"
    if survey.source_detections_per_image:
        text += f", and {sum(survey.source_detections_per_image):.1f} in a source image"
        text += f", which has {survey.source_labels_per_image:.1f} labels"
    return text
