"""Writing the results of `adapt` and `sweep`: the models, the summary and the report."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from da_det.commands.pipeline.run_context import STAGE_DIRECTORIES, RunContext
from da_det.commands.pipeline.scoring import evaluate_test_sets
from da_det.commands.pipeline.stage import AdaptationResult
from da_det.engine.candidates import read_history
from da_det.migrations import SUMMARY_VERSION
from da_det.models.builder import load_detector
from da_det.models.class_names import get_display_class_names
from da_det.models.model_spec import ModelSpec
from da_det.planning.finished_run import SUMMARY_FILE
from da_det.planning.plan import build_stage_config
from da_det.reporting.model_files import (
    get_model_file_names,
    get_weights_file_names,
    write_model,
    write_weights,
)
from da_det.reporting.summary import (
    Comparison,
    build_summary,
    choose_thresholds,
    keep_target_models,
    locate_results,
    write_summary_and_report,
)
from da_det.selection.candidate import Candidate
from da_det.selection.validation_set import ValidationSet
from da_det.selection.verdict_types import Verdict
from da_det.utils.files import read_versioned_json


def load_existing_summary(run: RunContext) -> dict[str, Any] | None:
    """Return the summary of `run` if it has finished, with paths to where its directory is now."""
    model_files = get_model_file_names(run.request.model.config)
    summary = read_versioned_json(run.directory / SUMMARY_FILE, SUMMARY_VERSION)
    if not summary or not all((run.directory / name).exists() for name in model_files):
        return None
    return locate_results(summary, run.directory, model_files[0])


def write_results(
    run: RunContext,
    result: AdaptationResult,
    verdict: Verdict,
    validation_set: ValidationSet,
    command: str,
    extra_keys: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Write the results into the run directory, and return the summary.

    Only a model that is shown to be better replaces the user's. The summary is written last, since
    it marks the run as finished. The checkpoints of the stages are then deleted.

    Args:
        run: the open run.
        result: the initial and the adapted model, with all their scores.
        verdict: the verdict on `result`.
        validation_set: the images on which both were scored.
        command: repeats the run, given an `--output`.
        extra_keys: further entries of the summary.
    """
    candidates = [result.baseline, result.adapted] if result.adapted else [result.baseline]
    if run.plan.previous_run and result.adapted:
        # Otherwise `predict` would return every box of a class that the unseen labels lack.
        thresholds = result.baseline.model.score_thresholds
        model = replace(result.adapted.model, score_thresholds=thresholds)
        candidates[1] = replace(result.adapted, model=model)
    class_names = get_display_class_names(result.baseline.model.config)
    test_results = evaluate_test_sets([candidate.model for candidate in candidates], run.data)
    comparison = Comparison(candidates, verdict, validation_set, test_results)
    summary = build_summary(comparison, run.data, run.plan.datasets, class_names)
    if run.request.previous_run:
        summary = keep_target_models(summary, run.request.previous_run.target_models)
    summary |= _write_models(run, candidates, verdict, class_names)
    summary |= _describe_training(run, result, verdict)
    summary |= {"command": command, "directory": str(Path.cwd()), **(extra_keys or {})}
    summary = locate_results(
        summary, run.directory, get_model_file_names(run.request.model.config)[0]
    )
    summary = write_summary_and_report(run.directory, summary, comparison)
    if not result.divergence:
        for name in STAGE_DIRECTORIES:
            remove_stage_checkpoints(run.directory / name)
    return summary


def remove_stage_checkpoints(directory: Path) -> None:
    """Delete the checkpoints that trainers wrote in and below `directory`. The logs stay."""
    for pattern in ("model_*.pth", "last_checkpoint"):
        for path in directory.rglob(pattern):
            path.unlink()


def _write_models(
    run: RunContext, candidates: list[Candidate], verdict: Verdict, class_names: list[str]
) -> dict[str, Any]:
    """Write the model to deploy and the other one. Return the summary's entries about them."""
    directory = run.directory
    models = [_attach_thresholds(candidate, class_names) for candidate in candidates]
    if verdict.is_adopted:
        names = ["original.pth", "model.pth"]
    else:
        names = ["model.pth", "candidate.pth"][: len(models)]
    needs = ""
    for model, name in zip(models, names, strict=True):
        detector = load_detector(model.config)
        if name == "model.pth":
            needs = write_model(model, detector, directory)
        else:
            write_weights(model, detector, directory / name)
    candidate_name = get_weights_file_names(models[0].config, "candidate.pth")[0]
    files = [{"config": "config.yaml", "weights": name} for name in names]
    return {
        "models": dict(zip(("before", "after"), files, strict=False)),
        "candidate": candidate_name if "candidate.pth" in names else None,
        "needs": needs,
    }


def _attach_thresholds(candidate: Candidate, class_names: list[str]) -> ModelSpec:
    """Return the model of `candidate` with its score thresholds updated by its labelled scores."""
    points = choose_thresholds(candidate, class_names)
    thresholds = {name: point["threshold"] for name, point in points.items()}
    return replace(
        candidate.model, score_thresholds={**candidate.model.score_thresholds, **thresholds}
    )


def _describe_training(
    run: RunContext, result: AdaptationResult, verdict: Verdict
) -> dict[str, Any]:
    cfg = build_stage_config(result.stage, result.baseline.model, run.directory)
    stage_directory = Path(cfg.OUTPUT_DIR)
    has_adapted = not run.plan.skips_adaptation
    entries = {
        "plan": run.plan_lines,
        "continues": run.plan.previous_run,
        "steps": result.stage.steps if has_adapted else 0,
        "label_steps": 0 if result.divergence else run.plan.fold_steps,
        "model_step": result.adapted.num_steps if result.adapted and verdict.is_adopted else 0,
        "seed": cfg.SEED,
        "finished": not result.divergence,
        "validator": cfg.DA.SELECTION.VALIDATOR,
        "history": read_history(stage_directory) if has_adapted else [],
        "h_divergence": _read_h_divergence(stage_directory) if has_adapted else {},
    }
    if result.divergence:
        entries["divergence"] = result.divergence
    return entries


def _read_h_divergence(stage_directory: Path) -> dict[str, dict[str, float]]:
    """Return the first and the last H-divergence that a stage logged, if it logged any."""
    measurements = []
    for line in (stage_directory / "metrics.json").read_text().splitlines():
        metrics = json.loads(line)
        keys = {level: f"h_divergence/{level}" for level in ("image", "instance")}
        values = {level: metrics[key] for level, key in keys.items() if key in metrics}
        if values:
            measurements.append(values)
    return {"before": measurements[0], "after": measurements[-1]} if measurements else {}
