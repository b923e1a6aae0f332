"""`survey`: which targets need work, and why."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from da_det.commands.pipeline.shift_estimation import survey_targets
from da_det.data.domain_data import DomainData, build_domain_data, read_datasets
from da_det.detectors import Detector, build_mapper
from da_det.domain_shift.assessment import (
    Recommendation,
    TargetAssessment,
    choose_reference_target,
    describe_class,
    rank_targets,
)
from da_det.domain_shift.description import describe_survey
from da_det.domain_shift.domain_outputs import DomainOutputs, compute_domain_outputs
from da_det.domain_shift.types import Survey
from da_det.errors import SetupError
from da_det.evaluation.inference import iter_rank_inputs, sample_records
from da_det.evaluation.score_calibration import fit_score_calibration
from da_det.models.builder import tune_allocator
from da_det.models.class_names import get_display_class_names
from da_det.models.model_spec import resolve_model
from da_det.planning.hyperparameters import get_scoring_settings
from da_det.planning.initial_model import (
    choose_preprocessing,
    load_initial_detector,
    name_model_classes,
)
from da_det.planning.request import (
    DatasetArgument,
    bind_datasets,
    get_dataset_names,
    parse_dataset_arguments,
)
from da_det.reporting.survey_report import DomainSample, render_survey_report
from da_det.structures import Record
from da_det.utils.files import write_file, write_json
from da_det.utils.flags import format_flags
from da_det.utils.logs import buffer_log, log_to_file
from da_det.utils.output_guard import guard_output_directory
from da_det.utils.paths import PathLike

_OUTPUT_FILES = ("summary.json", "report.html")
_FORMAT_VERSION = 1


@buffer_log()
def survey(
    model: PathLike | None = None,
    *,
    output: PathLike,
    target: DatasetArgument,
    source: DatasetArgument = (),
    **model_options: Any,
) -> dict[str, Any]:
    """Rank targets by how much they need adaptation. Nothing trains, and no target label is read.

    Args:
        model: a run directory, a checkpoint in one, or a model that a detector family opens.
        output: the directory for the summary and the report.
        target: unlabelled images, each as PATH or NAME=PATH.
        source: labelled images of the model's training domain. Without them, the targets are
            compared with the best one among them, which is less reliable.
        model_options: with `model`, the arguments of `resolve_model`.

    Returns:
        The content of summary.json. Each of its "targets" has a "name", a "rank", which is 1 for
        the one that needs work most, and a "recommendation": "leave", "adapt" or "label".
    """
    run_datasets = parse_dataset_arguments(source, target, ())
    if not run_datasets.targets:
        raise SetupError("Name the images to survey by --target.")
    spec = resolve_model(model, **model_options, use_training_classes=not source)
    spec = bind_datasets(spec, run_datasets)
    datasets = read_datasets(get_dataset_names(spec, run_datasets))
    spec = name_model_classes(spec, datasets)
    spec = spec.apply_settings(
        get_scoring_settings(spec.config) | choose_preprocessing(spec.config, datasets)
    )
    data = build_domain_data(datasets, spec.config)

    guard = guard_output_directory(
        output, _OUTPUT_FILES, inputs=datasets.list_paths(), records=datasets.iter_records()
    )
    with guard as directory, log_to_file(directory / "log.txt"):
        tune_allocator(spec.config)
        detector = load_initial_detector(spec, data)
        if not detector.is_trained:
            raise SetupError(f"{spec.weights} is not a complete trained detector.")
        with Console(stderr=True).status("Surveying"):
            summary, samples = _assess_targets(detector, data)
        model_flags = format_flags({"model": model, **model_options})
        model_flags += model_options.get("overrides", ())
        summary["next_step"] = _describe_next_step(
            summary["targets"], model_flags, run_datasets.source, directory
        )
        summary["report"] = str(directory / "report.html")
        write_file(directory / "report.html", render_survey_report(summary, samples))
        write_json(directory / "summary.json", summary)
        return summary


def _assess_targets(
    detector: Detector, data: DomainData
) -> tuple[dict[str, Any], dict[str, DomainSample]]:
    """Return the entries of the summary that are measured, and each target's sample."""
    class_names = get_display_class_names(detector.cfg)
    fit_score_calibration(detector, data.source_holdout)
    samples = {x.name: _measure_sample(detector, x.records, x.path) for x in data.targets}
    outputs = {name: sample_outputs for name, (_, sample_outputs) in samples.items()}
    notes = []
    if data.source_holdout:
        reference_name = "the source"
        _, reference = _measure_sample(detector, data.source_holdout, reference_name)
    else:
        reference_name = choose_reference_target(outputs, len(class_names))
        reference = outputs[reference_name]
        notes.append(
            f"Without --source, this result is less reliable. The reference is the best target, "
            f"{reference_name}, so a loss that all targets share is not seen."
        )
    if not reference.deep_features.shape[1]:
        notes.append(
            "This detector exposes no backbone features, so images are compared by their pixel "
            "statistics. That is less reliable, and can miss a change of the objects' size."
        )

    assessments = rank_targets(outputs, reference, len(class_names))
    surveys = _survey_flagged_targets(detector, data, assessments)
    paths = {target.name: target.path for target in data.targets}
    entries = []
    for rank, assessment in enumerate(assessments, 1):
        name = assessment.name
        entry = _summarize_target(assessment, outputs[name], reference, surveys[name], class_names)
        entries.append({"name": name, "rank": rank, "path": paths[name], **entry})
    summary = {
        "format_version": _FORMAT_VERSION,
        "classes": class_names,
        "has_source": bool(data.source),
        "reference": reference_name,
        "notes": notes,
        "targets": entries,
    }
    return summary, samples


def _measure_sample(detector: Detector, records: Sequence[Record], name: str) -> DomainSample:
    """Run `detector` on a sample of the readable `records` of the dataset `name`."""
    options = detector.cfg.DA.SELECTION
    sample = sample_records([records], options.IMAGES)
    readable_records = []

    def register_image(image: Record) -> Record:
        readable_records.append(sample[image["image_index"]])
        return image

    images = map(register_image, iter_rank_inputs(sample, build_mapper(detector.cfg)))
    outputs = compute_domain_outputs(detector, images, options.MIRROR)
    if outputs is None:
        raise SetupError(
            f"None of the {len(sample)} sampled images of {name} is readable. `da-det check` lists "
            "the causes."
        )
    return readable_records, outputs


def _survey_flagged_targets(
    detector: Detector, data: DomainData, assessments: list[TargetAssessment]
) -> dict[str, Survey]:
    """Return each target's survey. One that is left gets an empty one, which saves the zooms."""
    surveys = {assessment.name: Survey() for assessment in assessments}
    flagged_names = {x.name for x in assessments if x.recommendation != Recommendation.LEAVE}
    flagged = [target for target in data.targets if target.name in flagged_names]
    if not flagged:
        return surveys
    joint_survey = survey_targets(detector, detector.cfg, replace(data, targets=flagged))
    for domain, target in enumerate(flagged, 1):
        shifts = [joint_survey.get_shift(domain)]
        surveys[target.name] = msgspec.structs.replace(joint_survey, shifts=shifts)
    return surveys


def _summarize_target(
    assessment: TargetAssessment,
    outputs: DomainOutputs,
    reference: DomainOutputs,
    target_survey: Survey,
    class_names: list[str],
) -> dict[str, Any]:
    degradation = assessment.degradation
    shift = target_survey.get_shift(1)
    return {
        "recommendation": assessment.recommendation.value,
        "reason": assessment.reason,
        "degradation": degradation.total.value,
        "interval": [degradation.total.low, degradation.total.high],
        "images": outputs.num_images,
        "survey": describe_survey(target_survey, class_names),
        "findings": {
            name: describe_class(class_id, degradation, outputs, reference, shift)
            for class_id, name in enumerate(class_names)
        },
    }


def _describe_next_step(
    targets: list[dict[str, Any]], model_flags: list[Any], sources: Sequence[str], directory: Path
) -> dict[str, str]:
    """Return the step for the highest-ranked target that needs work, and for all others like it."""
    flagged = [x for x in targets if x["recommendation"] != Recommendation.LEAVE]
    if not flagged:
        return {"text": "Keep the model, and survey again when the images change.", "command": ""}
    recommendation = flagged[0]["recommendation"]
    chosen = [x for x in flagged if x["recommendation"] == recommendation]
    names = ", ".join(x["name"] for x in chosen)
    tokens: list[Any]
    if recommendation == Recommendation.ADAPT:
        text = f"Adapt the model to {names}."
        tokens = ["adapt", "--output", directory / "run"]
        for path in sources:
            tokens += ["--source", path]
        for entry in chosen:
            is_nameable = "/" not in entry["name"] and "=" not in entry["name"]
            tokens += [
                "--target",
                f"{entry['name']}={entry['path']}" if is_nameable else entry["path"],
            ]
    else:
        text = (
            f"Label the images of {names} that this command picks. `evaluate` measures the model "
            "on them, and `adapt --labelled` trains on them."
        )
        tokens = ["suggest", "--output", directory / "to_label"]
        for entry in chosen:
            tokens += ["--target", entry["path"]]
    return {"text": text, "command": shlex.join(map(str, ["da-det", *tokens, *model_flags]))}
