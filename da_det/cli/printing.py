"""Each command's result as text for the terminal. This module imports nothing slow."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from da_det.utils.terminal import describe_preprocessing, escape_unprintable

Result = dict[str, Any]

_LINE_WIDTH = 100


def print_result(command_name: str, result: Any) -> None:
    """Print the `result` that the command `command_name` has returned."""
    _PRINTERS[command_name](result)


def print_line(text: object) -> None:
    """Print `text`, with its control characters escaped."""
    print(escape_unprintable(text))


def print_paragraph(text: str) -> None:
    """Print `text` with line breaks, which never split a path."""
    print_line(textwrap.fill(text, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> None:
    """Print a table, unless it has no rows.

    Args:
        header: the title of each column.
        rows: the cells, which are printed as they are.
        text_columns: how many columns are aligned left. The rest are aligned right.
    """
    from tabulate import tabulate

    cells = [[escape_unprintable(cell) for cell in row] for row in rows]
    if cells:
        titles = list(map(escape_unprintable, header))
        alignments = ["left"] * text_columns + ["right"] * (len(header) - text_columns)
        print(f"\n{tabulate(cells, titles, disable_numparse=True, colalign=alignments)}\n")


def _print_adaptation(result: Result) -> None:
    _print_trials(result.get("trials", []))
    _print_study(result.get("study", []))
    _print_verdict(result)
    print_line(f"Model:  {result['model']} ({_describe_training(result)})")
    if result["needs"]:
        print_line(f"        {result['needs']}")
    if result.get("candidate"):
        candidate_path = Path(result["model"]).with_name(result["candidate"])
        print_line(f"Candidate: {candidate_path} (the adapted model)")
    _print_report_and_next_step(result)


def _print_comparison(result: Result) -> None:
    _print_verdict(result)
    print_line(f"Model:  {result['model']} (the one to keep)")
    _print_report_and_next_step(result)


def _print_survey(result: Result) -> None:
    rows = [
        [target["rank"], target["name"], target["recommendation"], f"{target['degradation']:.2f}"]
        for target in result["targets"]
    ]
    print_table(["rank", "target", "recommendation", "degradation"], rows, text_columns=3)
    for target in result["targets"]:
        if target["recommendation"] == "leave":
            continue
        print_paragraph(f"{target['name']}: {target['reason']}")
        classes_by_finding = defaultdict(list)
        for class_name, findings in target["findings"].items():
            for finding in findings:
                classes_by_finding[finding].append(class_name)
        for finding, class_names in classes_by_finding.items():
            print_line(f"  {', '.join(class_names)}: {finding}")
        print()
    for note in result["notes"]:
        print_paragraph(note)
    _print_report_and_next_step(result)


def _describe_training(result: Result) -> str:
    if result["verdict"] != "adopt":
        return "the original model"
    phases = []
    if result["model_step"]:
        phases.append(f"adapted for {result['model_step']:,} steps")
    if result.get("label_steps"):
        phases.append("trained on the labels")
    return ", then ".join(phases)


def _print_trials(trials: list[Result]) -> None:
    if not trials:
        return
    rows = [
        [
            trial["trial"],
            *trial["settings"].values(),
            trial.get("seed", "-"),
            trial["status"],
            trial.get("step", "-"),
            _format_number(trial.get("selection_score"), 2),
        ]
        for trial in trials
    ]
    print_table(["trial", *trials[0]["settings"], "seed", "status", "best step", "score"], rows)


def _print_study(study: list[Result]) -> None:
    """Print each setting's means over its seeds, unless that would repeat the trials' table."""
    test_names = list(dict.fromkeys(name for entry in study for name in entry["test"]))
    if not test_names and all(len(entry["seeds"]) < 2 for entry in study):
        return
    rows = []
    for entry in study:
        row = [*entry["settings"].values(), len(entry["seeds"])]
        row.append(_format_number(entry["selection_score"], 2))
        for name in test_names:
            statistics = entry["test"].get(name, {}).get("AP50", {})
            cell = _format_number(statistics.get("mean"))
            if statistics.get("std") is not None:
                cell += f" +/- {statistics['std']:.1f}"
            row.append(cell)
        rows.append(row)
    test_titles = [f"AP50 on {name}" for name in test_names]
    print_table([*study[0]["settings"], "seeds", "mean score", *test_titles], rows)


def _print_verdict(result: Result) -> None:
    rows = [
        [name, _format_mean(scores["before"]), _format_mean(scores["after"])]
        for name, scores in result["ap50"].items()
    ]
    print_table(["AP50 on", "before", "after"], rows)
    _print_thresholds(result.get("thresholds", {}))
    print_line(f"Verdict: {result['verdict']}")
    print_paragraph(result["reason"])
    targets = result.get("targets", [])
    if len(targets) > 1:
        rows = [[target["name"], target["verdict"], target["model"]] for target in targets]
        print_table(["target", "verdict", "model to deploy"], rows, text_columns=3)
    else:
        print()


def _print_report_and_next_step(result: Result) -> None:
    print_line(f"Report: {result['report']}\n")
    next_step = result["next_step"]
    print_paragraph(f"Next: {next_step['text']}")
    if next_step["command"]:
        print_line(f"  {next_step['command']}")


def _print_suggestions(result: Result) -> None:
    directory = Path(result["labels"]).parent
    print_line(
        f"Chose {len(result['images']):,} of {result['candidates']:,} images, and drew "
        f"{result['boxes']:,} boxes in them. Correct those, and add the missing ones.\n\n"
        f"Images:       {directory / 'labels'}\n"
        f"CVAT:         {result['labels']} (COCO 1.0)\n"
        f"Label Studio: {directory / 'label_studio.json'}, with label_studio.xml as the interface\n"
    )
    if result["compare"]:
        print_line(f"Then measure both models on the corrected export:\n  {result['compare']}")
    print_line("To train on that export, pass it to `da-det adapt --labelled`.")


def _print_predictions(result: Result) -> None:
    print_line(f"Images: {result['images']:,} read, {len(result['skipped']):,} skipped")
    for path, warnings in result["warnings"].items():
        print_line(f"In {path}: {'; '.join(warnings)}")
    if result["unused"]:
        counts = [f"{file_type} ({count:,})" for file_type, count in result["unused"].items()]
        print_line(f"Not used: {', '.join(counts)}")
    _print_preprocessing(result)
    rows = [
        [name, f"{result['score_thresholds'].get(name, result['threshold']):g}", count]
        for name, count in result["detections"].items()
    ]
    print_table(["class", "threshold", "detections"], rows)
    print_line(f"Wrote {' and '.join(filter(None, [result['predictions'], result['pictures']]))}")


def _print_evaluation(result: Result) -> None:
    subject = result.get("predictions") or result["weights"]
    print_line(f"{subject} on {result['dataset']} ({result['images']:,} images)")
    print_line(f"Protocol {result['protocol']}: {result['description']}")
    if "weights" in result:
        print_line(
            f"Shorter side {result['min_size']}, longer at most {result['max_size']}; "
            f"scores above {result['threshold']}"
        )
        _print_preprocessing(result)

    tasks = [task for task in ("bbox", "segm") if task in result]

    def format_scores(key: str) -> list[str]:
        return [_format_number(result[task].get(key)) for task in tasks]

    object_counts = result["objects"]
    rows = [[name, count, *format_scores(f"AP50-{name}")] for name, count in object_counts.items()]
    rows.append(["all", sum(object_counts.values()), *format_scores("AP50")])
    print_table(["class", "objects", *(f"{task} AP50" for task in tasks)], rows)
    for task in tasks:
        if "AP" in result[task]:
            print_line(f"{task} AP {result[task]['AP']:.1f}, AP75 {result[task]['AP75']:.1f}")
    _print_thresholds(result["thresholds"])
    for note in result["notes"]:
        print_line(note)


def _print_export(result: Result) -> None:
    print_line(f"Wrote {', '.join(result['files'])}")
    if "check" not in result:
        print_line(result["needs"] or "Unmodified Detectron2 loads them.")
        return
    check = result["check"]
    print_line(
        f"onnxruntime agrees with PyTorch on {check['agreed']} of {check['detections']} "
        f"detections in {check['image']}."
    )
    if result["score_thresholds"]:
        print_line("Apply the per-class score_thresholds in the file's metadata to its scores.")


def _print_preprocessing(result: Result) -> None:
    for topic, description in describe_preprocessing(result["window"], result["tile"]).items():
        print_line(f"{topic}: {description}")


def _print_thresholds(operating_points: dict[str, dict[str, float]]) -> None:
    keys = ("threshold", "precision", "recall", "false_alarms_per_image")
    rows = [
        [name, *(_format_number(point[key], 2) for key in keys)]
        for name, point in operating_points.items()
    ]
    print_table(["class", "threshold", "precision", "recall", "false positives per image"], rows)


def _format_number(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _format_mean(scores: dict[str, float]) -> str:
    return _format_number(sum(scores.values()) / len(scores) if scores else None)


_PRINTERS: dict[str, Callable[[Any], None]] = {
    "adapt": _print_adaptation,
    "check": print_line,
    "compare": _print_comparison,
    "demo": _print_adaptation,
    "evaluate": _print_evaluation,
    "export": _print_export,
    "predict": _print_predictions,
    "suggest": _print_suggestions,
    "survey": _print_survey,
    "sweep": _print_adaptation,
}
