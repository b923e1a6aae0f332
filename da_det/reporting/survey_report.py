"""The summary of `survey` as one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from typing import Any

from da_det.domain_shift.domain_outputs import DomainOutputs
from da_det.reporting.box_changes import BoxChanges
from da_det.reporting.example_images import draw_example_images
from da_det.reporting.page import render_page
from da_det.structures import Record

_EXAMPLES_PER_TARGET = 2

DomainSample = tuple[Sequence[Record], DomainOutputs]
"""The readable records of one domain, and the detector's outputs for them."""


def render_survey_report(summary: dict[str, Any], samples: Mapping[str, DomainSample]) -> str:
    """Return the HTML of the report. It needs no model.

    Args:
        summary: the content of summary.json.
        samples: by the name of each target.
    """
    examples = {}
    for name, (records, outputs) in samples.items():
        first_views = outputs.detections.split_by_image(len(records))
        second_views = outputs.second_view_detections.split_by_image(len(records))
        changes = map(BoxChanges.from_detections, first_views, second_views)
        examples[name] = draw_example_images(
            zip(records, changes, strict=True), summary["classes"], _EXAMPLES_PER_TARGET
        )
    classes_by_findings = {
        target["name"]: _group_classes(target["findings"]) for target in summary["targets"]
    }
    return render_page(
        "survey.html", summary, examples=examples, classes_by_findings=classes_by_findings
    )


def _group_classes(findings: dict[str, list[str]]) -> dict[tuple[str, ...], list[str]]:
    """Return the class names by their findings, the most numerous findings first."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in sorted(findings, key=lambda name: -len(findings[name])):
        groups.setdefault(tuple(findings[name]), []).append(name)
    return groups
