"""The summary of `adapt`, `sweep` or `compare` as one self-contained HTML page."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from da_det.reporting.box_changes import BoxChanges
from da_det.reporting.example_images import ExampleImage, draw_example_images
from da_det.reporting.page import encode_data_url, render_page
from da_det.reporting.plots import plot_score_curves
from da_det.structures import BoxTable, Record

_MAX_EXAMPLES = 6  # For all targets together.
_MIN_EXAMPLES_PER_TARGET = 2


@dataclass(frozen=True)
class _TargetSection:
    target: dict[str, Any]
    """The target's entry in the summary."""
    image_count: int
    box_counts: dict[str, dict[str, int]]
    """By class name, the numbers of boxes "before" and "after", and "gained" and "lost"."""
    undetected_classes: list[str]
    """The classes of which neither model has a box. `box_counts` omits them."""
    examples: list[ExampleImage]


def render_report(
    summary: dict[str, Any], detections: Sequence[BoxTable], records: Sequence[Record]
) -> str:
    """Return the HTML of the report. It needs no model.

    Args:
        summary: the content of summary.json.
        detections: the initial model's detections in `records`, and then the second model's if
            there is one.
        records: target images. The "domain" of each is its target's position in
            `summary["targets"]`, from 1.
    """
    before = detections[0].split_by_image(len(records))
    after = detections[-1].split_by_image(len(records))
    changes = list(map(BoxChanges.from_detections, before, after))
    targets = summary["targets"]
    example_count = max(_MAX_EXAMPLES // max(len(targets), 1), _MIN_EXAMPLES_PER_TARGET)
    sections = []
    for domain, target in enumerate(targets, 1):
        samples = [
            pair for pair in zip(records, changes, strict=True) if pair[0]["domain"] == domain
        ]
        box_counts = _count_boxes(
            [image_changes for _, image_changes in samples], summary["classes"]
        )
        examples = draw_example_images(samples, summary["classes"], example_count)
        undetected_classes = [name for name in summary["classes"] if name not in box_counts]
        sections.append(
            _TargetSection(target, len(samples), box_counts, undetected_classes, examples)
        )
    return render_page(
        "report.html",
        summary,
        sections=sections,
        has_second_model=len(detections) > 1,
        curve_url=_plot_history(summary),
    )


def _plot_history(summary: dict[str, Any]) -> str:
    """Return the data URL of the selection scores' plot, or "" if no step was scored."""
    if not summary.get("history"):
        return ""
    best_run, *other_runs = summary.get("trials") or [{"history": summary["history"]}]
    runs = [best_run | {"step": summary["model_step"]}, *other_runs]
    return encode_data_url("image/png", plot_score_curves(runs))


def _count_boxes(changes: list[BoxChanges], class_names: list[str]) -> dict[str, dict[str, int]]:
    counts: dict[str, Counter[int]] = {
        key: Counter() for key in ("before", "after", "gained", "lost")
    }
    for image in changes:
        lost_ids = image.lost.label.tolist()
        gained_ids = image.gained.label.tolist()
        counts["before"].update(image.unchanged_before.label.tolist() + lost_ids)
        counts["after"].update(image.unchanged_after.label.tolist() + gained_ids)
        counts["gained"].update(gained_ids)
        counts["lost"].update(lost_ids)
    return {
        name: {key: counter[class_id] for key, counter in counts.items()}
        for class_id, name in enumerate(class_names)
        if counts["before"][class_id] or counts["after"][class_id]
    }
