"""`compare`: which of two detectors is better on a target."""

import os
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from da_det.commands.pipeline.scoring import (
    add_labelled_scores,
    detect_labelled_images,
    evaluate_test_sets,
    score_candidate,
    select_unseen_images,
)
from da_det.commands.pipeline.shift_estimation import survey_targets
from da_det.data.domain_data import DatasetCollection, DomainData, build_domain_data, read_datasets
from da_det.domain_shift.types import Survey
from da_det.errors import SetupError
from da_det.evaluation.score_calibration import fit_score_calibration
from da_det.models.builder import tune_allocator
from da_det.models.class_names import get_display_class_names, get_shared_class_names
from da_det.models.model_spec import ModelSpec, resolve_model
from da_det.planning.finished_run import FinishedRun, read_finished_run
from da_det.planning.hyperparameters import get_scoring_settings
from da_det.planning.initial_model import (
    choose_preprocessing,
    load_initial_detector,
    name_model_classes,
)
from da_det.planning.plan import RunDatasets
from da_det.planning.request import (
    DatasetArgument,
    bind_datasets,
    get_dataset_names,
    parse_dataset_arguments,
)
from da_det.reporting.summary import (
    Comparison,
    build_summary,
    locate_results,
    write_summary_and_report,
)
from da_det.selection.candidate import Candidate
from da_det.selection.label_checks import are_labels_unedited
from da_det.selection.validation_set import ValidationSet
from da_det.selection.verdict import compute_verdict, reject_unedited_labels
from da_det.utils.files import write_file
from da_det.utils.logs import buffer_log, log_to_file
from da_det.utils.output_guard import guard_output_directory
from da_det.utils.paths import PathLike

_OUTPUT_FILES = ("summary.json", "report.html", "before.yaml", "after.yaml")


@buffer_log()
def compare(
    before: PathLike,
    after: PathLike | None = None,
    *,
    output: PathLike,
    target: DatasetArgument = (),
    source: DatasetArgument = (),
    labelled: DatasetArgument = (),
    config: PathLike | None = None,
    **model_options: Any,
) -> dict[str, Any]:
    """Judge whether `after` is better than `before`. Nothing trains.

    Args:
        before: a model directory, a checkpoint in one, or weights for `config`.
        after: the same. Without it, `before` is a finished run, whose initial and adapted models
            are compared.
        output: the directory for the summary and the report.
        target: unlabelled images, as PATH or NAME=PATH. By default, those of `labelled`, or else
            the targets of the run.
        source: labelled images of another domain, at best ones that neither model trained on.
        labelled: labelled target images, whose AP50 then decides.
        config: the config of the models that are named by their weights.
        model_options: further arguments of `resolve_model`, for both models.

    Returns:
        The content of summary.json.
    """
    run = _read_run(before) if after is None else None
    model_options["use_training_classes"] = not source
    if run:
        models = run.resolve_models(**model_options)
    else:
        models = [_resolve_named_model(x, config, model_options) for x in (before, after) if x]
    run_datasets = _choose_datasets(source, target, labelled, run)
    models = [bind_datasets(model, run_datasets) for model in _share_class_names(models)]
    datasets = read_datasets(get_dataset_names(models[0], run_datasets))
    models = [_configure_model(model, datasets) for model in models]
    data = build_domain_data(datasets, models[0].config, reserve_labelled=False)

    guard = guard_output_directory(
        output, _OUTPUT_FILES, inputs=datasets.list_paths(), records=datasets.iter_records()
    )
    with guard as directory, log_to_file(directory / "log.txt"):
        tune_allocator(models[0].config)
        with Console(stderr=True).status("Comparing"):
            comparison = _compare_models(models, data, list(datasets.names.labelled))
        if run and not target:  # `suggest` goes on choosing from the targets of the run
            run_datasets = msgspec.structs.replace(run_datasets, targets=run.datasets.targets)
        class_names = get_display_class_names(models[0].config)
        noun = "adapted model" if run else "second model"
        summary = build_summary(comparison, data, run_datasets, class_names, noun)
        summary["models"] = _write_model_configs(directory, models)
        return write_summary_and_report(directory, locate_results(summary, directory), comparison)


def _compare_models(
    models: list[ModelSpec], data: DomainData, label_paths: list[str]
) -> Comparison:
    records = select_unseen_images(data.labelled, models)
    if data.labelled and not records:
        raise SetupError(
            f"One of the models has trained on all of {', '.join(label_paths)}. Label other images."
        )
    survey = _check_models_and_survey(models, data)
    validation_set = ValidationSet.from_domain_data(models[0].config, data, survey)
    baseline = score_candidate(models[0], validation_set)
    candidate = score_candidate(models[1], validation_set, baseline)
    candidates = [add_labelled_scores(x, records) for x in (baseline, candidate)]

    verdict = compute_verdict(candidates[0].scores, candidates[1].scores)
    if records and _has_unedited_labels(candidates, data, label_paths):
        verdict = reject_unedited_labels(verdict)
    return Comparison(candidates, verdict, validation_set, evaluate_test_sets(models, data))


def _check_models_and_survey(models: list[ModelSpec], data: DomainData) -> Survey:
    """Raise unless both `models` are trained, and return the survey by the first one."""
    detectors = [load_initial_detector(model, data) for model in models]
    for model, detector in zip(models, detectors, strict=True):
        if not detector.is_trained:
            raise SetupError(f"{model.weights} is not a complete trained detector.")
    fit_score_calibration(detectors[0], data.source_holdout)
    return survey_targets(detectors[0], models[0].config, data)


def _has_unedited_labels(
    candidates: list[Candidate], data: DomainData, label_paths: list[str]
) -> bool:
    detections = []
    for candidate in candidates:
        scores = candidate.scores.labelled
        if scores and scores.num_images < len(data.labelled):
            scores = detect_labelled_images(candidate.model, data.labelled)
        if scores:
            detections.append(scores.detections)
    return are_labels_unedited(data.labelled, data.class_names, label_paths, detections)


def _read_run(path: PathLike) -> FinishedRun:
    run = read_finished_run(path)
    if run is None or len(run.models) < 2:
        raise SetupError(f"{path} is no finished run with two models. Name a second model.")
    return run


def _resolve_named_model(
    model: PathLike, config: PathLike | None, model_options: dict[str, Any]
) -> ModelSpec:
    """Resolve `model`, which is the weights for `config` unless it is a directory."""
    path = Path(model).expanduser()
    if config and not path.is_dir():
        return resolve_model(config=config, weights=path, **model_options)
    return resolve_model(path, **model_options)


def _choose_datasets(
    source: DatasetArgument,
    target: DatasetArgument,
    labelled: DatasetArgument,
    run: FinishedRun | None,
) -> RunDatasets:
    """Return the named datasets, with targets from `run` or from `labelled` if none is named."""
    run_targets = run.datasets.targets if run else {}
    # Labels alone replace a single target, so that its images need not be on this machine.
    if not target and run_targets and (len(run_targets) > 1 or not labelled):
        target = [f"{name}={path}" for name, path in run_targets.items()]
    if not target and labelled:
        datasets = parse_dataset_arguments(source, labelled, ())
        labelled_targets = {path: name for name, path in datasets.targets.items()}
        return msgspec.structs.replace(datasets, labelled=labelled_targets)
    if not target:
        raise SetupError("Name the images to compare on, by --target or --labelled.")
    return parse_dataset_arguments(source, target, labelled)


def _share_class_names(models: list[ModelSpec]) -> list[ModelSpec]:
    class_names = get_shared_class_names(models[0].config, models[1].config)
    return [model.apply_settings({"DA.CLASSES": tuple(class_names)}) for model in models]


def _configure_model(model: ModelSpec, datasets: DatasetCollection) -> ModelSpec:
    model = name_model_classes(model, datasets)
    settings = get_scoring_settings(model.config) | choose_preprocessing(model.config, datasets)
    return model.apply_settings(settings)


def _write_model_configs(directory: Path, models: list[ModelSpec]) -> dict[str, dict[str, str]]:
    """Write each model's config into `directory`, and return the summary's entry "models"."""
    entries = {}
    for side, model in zip(("before", "after"), models, strict=True):
        write_file(directory / f"{side}.yaml", model.config.dump())
        weights = os.path.abspath(model.weights) if os.path.exists(model.weights) else model.weights
        entries[side] = {"config": f"{side}.yaml", "weights": weights}
    return entries
