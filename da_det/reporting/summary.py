"""summary.json: the verdict on two models, and the figures that go with it."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
from torchvision.ops import box_area

from da_det.data.domain_data import DomainData
from da_det.domain_shift.description import describe_survey
from da_det.evaluation.matching import CONFIDENT_SCORE_THRESHOLD, count_confident_boxes
from da_det.evaluation.score_thresholds import choose_score_thresholds, describe_detection_limit
from da_det.migrations import SUMMARY_VERSION
from da_det.planning.finished_run import SUMMARY_FILE
from da_det.planning.plan import RunDatasets
from da_det.reporting.report import render_report
from da_det.selection.candidate import Candidate
from da_det.selection.scores import ModelScores
from da_det.selection.validation_set import ValidationSet
from da_det.selection.verdict_text import summarize_verdict
from da_det.selection.verdict_types import MIN_CLASS_OBJECTS, Basis, Decision, Reason, Verdict
from da_det.utils.files import read_versioned_json, write_file, write_json

_LABELLED_IMAGES_KEY = "labelled target images"
_MIN_CONTRADICTION = 1.0  # AP50
_SUGGESTED_IMAGES = 20


@dataclass(frozen=True)
class TestSetResult:
    """The scores on one of `DATASETS.TEST`, which take no part in the verdict."""

    __test__ = False  # for pytest, which would collect a class of this name

    name: str
    class_ap50: list[dict[str, float]]
    """For each model, by class name."""
    num_in_target: int = 0
    """How many of its images are also unlabelled target images."""
    num_trained_on: int = 0
    """How many of its images a model has trained on, with their labels."""


@dataclass(frozen=True)
class Comparison:
    """Two scored models and the verdict on them."""

    candidates: Sequence[Candidate]
    """The initial model, and then the other one if there is one."""
    verdict: Verdict
    validation_set: ValidationSet
    test_results: Sequence[TestSetResult] = ()


def build_summary(
    comparison: Comparison,
    data: DomainData,
    datasets: RunDatasets,
    class_names: list[str],
    noun: str = "adapted model",
) -> dict[str, Any]:
    """Return the entries of summary.json that `adapt`, `sweep` and `compare` share.

    Args:
        comparison: what to summarise.
        data: the records that were scored.
        datasets: the datasets that later commands take from this summary.
        class_names: one for each class of the models.
        noun: what the text calls the second model.
    """
    verdict = comparison.verdict
    scores = [candidate.scores for candidate in comparison.candidates]
    summary = summarize_verdict(verdict, class_names, noun)
    notes = [*_describe_test_sets(comparison), *_describe_limits(comparison, data)]
    summary["reason"] = " ".join([summary["reason"], *notes])
    target_paths = {target.name: target.path for target in data.targets}
    summary["targets"] = [x | {"path": target_paths[x["name"]]} for x in summary["targets"]]

    deployed = comparison.candidates[1 if verdict.is_adopted else 0]
    has_measured_labels = Reason.UNEDITED_LABELS not in verdict.reasons
    restyled_ap50 = [_name_classes(x.compute_restyled_ap50(), class_names) for x in scores]
    return summary | {
        "format_version": SUMMARY_VERSION,
        "classes": class_names,
        "datasets": msgspec.to_builtins(datasets),
        "target": list(datasets.targets.values()),
        "labelled": ", ".join(datasets.labelled),
        "has_source": bool(data.source),
        "survey": describe_survey(
            comparison.validation_set.survey, class_names, list(target_paths)
        ),
        "detections_per_image": _key_by_model([_count_detections(x, class_names) for x in scores]),
        "box_sizes": _key_by_model([_measure_box_sizes(x, class_names) for x in scores]),
        "ap50": _collect_ap50(comparison, class_names, has_measured_labels),
        "altered_source_ap50": _key_by_model(restyled_ap50),
        "thresholds": choose_thresholds(deployed, class_names) if has_measured_labels else {},
    }


def choose_thresholds(candidate: Candidate, class_names: list[str]) -> dict[str, dict[str, float]]:
    """Return each class's operating point on the labelled images that `candidate` was scored on.

    A class is left out if the model has a threshold for it, and the images have too few of its
    objects to replace that.
    """
    labelled = candidate.scores.labelled
    if labelled is None:
        return {}
    matches = labelled.match()
    points = choose_score_thresholds(matches, labelled.num_images, class_names)
    for class_id, name in enumerate(class_names):
        has_few_objects = (matches.gt_class_id == class_id).sum() < MIN_CLASS_OBJECTS
        if has_few_objects and name in candidate.model.score_thresholds:
            points.pop(name, None)
    return points


def keep_target_models(summary: dict[str, Any], models: Mapping[str, str]) -> dict[str, Any]:
    """Return `summary` in which some targets keep the model that an earlier run chose for them.

    Args:
        summary: of a run that continues from another model, and so has not compared with those.
        models: the path of each such model, by the name of its target.
    """
    targets = []
    reason = summary["reason"]
    for target in summary["targets"]:
        if target["name"] in models:
            target = target | {"previous_model": models[target["name"]]}
            reason += (
                f" On {target['name']}, keep {target['previous_model']}, which this run did not "
                "compare with. `da-det compare` does that."
            )
        targets.append(target)
    return summary | {"targets": targets, "reason": reason}


def locate_results(
    summary: dict[str, Any], directory: Path, deployed_file: str | None = None
) -> dict[str, Any]:
    """Return `summary` with the paths and the commands for results that are now in `directory`.

    Args:
        summary: with its verdict and its "models".
        directory: the output directory, which may have moved since `summary` was written.
        deployed_file: the name of the delivered model's file, if the command delivers one.
    """

    def get_weights_path(decision: str) -> str:
        side = "after" if decision == Decision.ADOPT else "before"
        is_deployed = (side == "after") == (summary["verdict"] == Decision.ADOPT)
        if deployed_file and is_deployed:
            return str(directory / deployed_file)
        weights = summary["models"][side]["weights"]
        if not deployed_file:
            return weights
        return str((directory / weights).with_suffix(Path(deployed_file).suffix))

    model_path = get_weights_path(summary["verdict"])
    locations: dict[str, Any] = {"model": model_path, "report": str(directory / "report.html")}
    if "targets" in summary:
        is_adopted = summary["verdict"] == Decision.ADOPT
        locations["targets"] = []
        for target in summary["targets"]:
            path = model_path if is_adopted else get_weights_path(target["verdict"])
            locations["targets"].append(target | {"model": target.get("previous_model", path)})
    locations["suggest"] = _format_suggest_command(directory) if _needs_labels(summary) else ""
    locations["next_step"] = _describe_next_step(summary | locations, directory)
    return summary | locations


def write_summary_and_report(
    directory: Path, summary: dict[str, Any], comparison: Comparison
) -> dict[str, Any]:
    """Write report.html and then summary.json into `directory`, and return the stored summary."""
    detections = [candidate.scores.detections for candidate in comparison.candidates]
    report = render_report(summary, detections, comparison.validation_set.records)
    write_file(directory / "report.html", report)
    write_json(directory / SUMMARY_FILE, summary)
    return read_versioned_json(directory / SUMMARY_FILE, SUMMARY_VERSION)


def _format_suggest_command(directory: Path) -> str:
    tokens = ["da-det", "suggest", "--model", directory, "--count", _SUGGESTED_IMAGES]
    return shlex.join(map(str, [*tokens, "--output", directory / "to_label"]))


def _needs_labels(summary: dict[str, Any]) -> bool:
    """Return whether more labelled images could change the verdict in `summary`."""
    basis = summary["evidence"]["basis"]
    is_measured = basis == Basis.LABELLED and summary["verdict"] != Decision.INCONCLUSIVE
    return not is_measured and basis != Basis.NONE


def _describe_next_step(summary: dict[str, Any], directory: Path) -> dict[str, str]:
    if summary["suggest"]:
        text = (
            "Label the images that this command picks. They measure both models, and "
            "`adapt --model RUN --labelled` trains on them."
        )
        return {"text": text, "command": summary["suggest"]}
    if summary["verdict"] == Decision.ADOPT:
        model_flags = ["--model", str(directory)]
        if os.path.dirname(summary["model"]) != str(directory):
            files = summary["models"]["after"]
            config_path = str(directory / files["config"])
            model_flags = ["--config", config_path, "--weights", files["weights"]]
        tokens = ["da-det", "export", *model_flags, "--output", str(directory / "deploy")]
        return {"text": "Export the model for deployment.", "command": shlex.join(tokens)}

    text = "Keep the initial model"
    targets = summary.get("targets", [])
    adopted_names = [x["name"] for x in targets if x["verdict"] == Decision.ADOPT]
    if adopted_names:
        text += f", except on {', '.join(adopted_names)}"
    text += (
        ". To improve it, label the images that this command picks, and give them to "
        "`adapt --labelled`."
    )
    return {"text": text, "command": _format_suggest_command(directory)}


def _collect_ap50(
    comparison: Comparison, class_names: list[str], has_measured_labels: bool
) -> dict[str, Any]:
    """Return each class's AP50 before and after, on each dataset that has true labels."""
    by_dataset = {}
    labelled_scores = [candidate.scores.labelled for candidate in comparison.candidates]
    if has_measured_labels:
        by_dataset[_LABELLED_IMAGES_KEY] = [
            _name_classes(scores.match().compute_ap50(), class_names) if scores else {}
            for scores in labelled_scores
        ]
    by_dataset |= {result.name: result.class_ap50 for result in comparison.test_results}
    return {name: _key_by_model(values) for name, values in by_dataset.items() if any(values)}


def _describe_test_sets(comparison: Comparison) -> list[str]:
    """Return a sentence for each test set that contradicts the verdict or was trained on."""
    notes = []
    for result in comparison.test_results:
        if len(result.class_ap50) < 2 or not all(result.class_ap50):
            continue
        before, after = (fmean(values.values()) for values in result.class_ap50)
        contradiction = {Decision.ADOPT: before - after, Decision.KEEP_ORIGINAL: after - before}
        if contradiction.get(comparison.verdict.decision, 0) > _MIN_CONTRADICTION:
            notes.append(
                f"But {result.name} contradicts this verdict: its AP50 went from {before:.1f} to "
                f"{after:.1f}. If it shows the target, trust it, and pass it by --labelled."
            )
        if result.num_in_target:
            notes.append(
                f"{result.num_in_target:,} of the images of {result.name} are also in the target."
            )
        if result.num_trained_on:
            notes.append(
                f"A model has trained on the labels of {result.num_trained_on:,} images of "
                f"{result.name}."
            )
    return notes


def _describe_limits(comparison: Comparison, data: DomainData) -> list[str]:
    """Return sentences about detections that were cut off and labels that did not count."""
    notes = []
    candidate = comparison.candidates[-1]
    cfg = candidate.model.config
    labelled = candidate.scores.labelled
    if not cfg.DA.TILE:
        detections = labelled.detections if labelled else candidate.scores.detections
        notes.append(describe_detection_limit(detections, cfg.TEST.DETECTIONS_PER_IMAGE))
    num_excluded = len(data.labelled) - (labelled.num_images if labelled else 0)
    if num_excluded:
        notes.append(f"A model had trained on {num_excluded} labelled images, which did not count.")
    return [note for note in notes if note]


def _count_detections(scores: ModelScores, class_names: list[str]) -> dict[str, float]:
    counts = count_confident_boxes(scores.detections, len(class_names))
    return dict(zip(class_names, (counts / scores.num_images).tolist(), strict=True))


def _measure_box_sizes(scores: ModelScores, class_names: list[str]) -> dict[str, float]:
    """Return the median side of each class's confident boxes, in percent of the image's side."""
    confident = scores.detections.filter_by_score(CONFIDENT_SCORE_THRESHOLD)
    sides = 100 * box_area(confident.boxes).sqrt()
    return {
        class_names[class_id]: sides[confident.label == class_id].median().item()
        for class_id in confident.label.unique().tolist()
    }


def _name_classes(values: dict[int, float], class_names: list[str]) -> dict[str, float]:
    return {class_names[class_id]: value for class_id, value in values.items()}


def _key_by_model(values: Sequence[Any]) -> dict[str, Any]:
    """Return the first model's entry in `values` as "before", and the second's as "after"."""
    return {"before": values[0], "after": values[1] if len(values) > 1 else {}}
