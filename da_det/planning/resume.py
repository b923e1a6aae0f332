"""Checking that a command resumes the run in its output directory, and not another one."""

import hashlib
import json
from collections.abc import Sequence

from da_det.config import flatten_config
from da_det.data.domain_data import DomainData
from da_det.data.images.hashing import hash_file, hash_image_files
from da_det.data.reading.records import get_box_corners
from da_det.engine.jobs import MethodJobs
from da_det.engine.output_directory import HARDWARE_KEYS, find_config_differences
from da_det.errors import SetupError
from da_det.models.model_spec import ModelSpec, Settings
from da_det.planning.plan import DatasetFingerprint, RunIdentity
from da_det.planning.request import AdaptationRequest
from da_det.structures import Record


def compute_run_identity(
    request: AdaptationRequest, model: ModelSpec, data: DomainData, trials: Sequence[Settings]
) -> RunIdentity:
    """Return the identity of the run that `request` describes.

    Args:
        request: the resolved arguments of the command.
        model: the configured initial model.
        data: the records of the run.
        trials: the settings of each trial of a sweep.
    """
    datasets = {", ".join(request.datasets.source): data.source}
    datasets |= {target.path: target.records for target in data.targets}
    datasets |= {f"{name} (labelled)": dataset.records for name, dataset in data.test_sets.items()}
    if data.labelled:
        datasets[f"{', '.join(request.datasets.labelled)} (labelled)"] = data.labelled
    jobs = MethodJobs(model.config, data, request.output_directory)
    return RunIdentity(
        budget={"steps": request.budget.steps, "minutes": request.budget.minutes},
        trials=json.loads(json.dumps(list(trials))),
        weights_digest=hash_file(model.weights),
        overrides={
            key: str(value)
            for key, value in model.user_overrides.items()
            if not key.startswith(HARDWARE_KEYS)
        },
        method_inputs=jobs.get_input_digests(),
        config=flatten_config(model.config),
        datasets={name: _compute_fingerprint(records) for name, records in datasets.items()},
    )


def check_same_run(
    request: AdaptationRequest, model: ModelSpec, stored: RunIdentity, current: RunIdentity
) -> None:
    """Raise `SetupError`, with each difference, unless `current` resumes the `stored` run."""
    differences = find_config_differences(model.config, stored.config)
    if not differences:
        comparisons = {
            "budget": stored.budget == current.budget,
            "search": stored.trials == current.trials,
            "content of the weights": stored.weights_digest == current.weights_digest,
            "list of overrides": stored.overrides == current.overrides,
            "teacher": stored.method_inputs == current.method_inputs,
        }
        differences = [f"the {name} differs" for name, equal in comparisons.items() if not equal]
    for name, fingerprint in current.datasets.items():
        differences += _describe_dataset_change(name, stored.datasets.get(name), fingerprint)
    stored_labels = request.stored_plan.datasets.labelled if request.stored_plan else {}
    if stored_labels != request.datasets.labelled:
        before, after = (
            ", ".join(x) or "not given" for x in (stored_labels, request.datasets.labelled)
        )
        differences.append(f"--labelled was {before} and is {after}")
    if differences:
        raise SetupError(
            f"{request.output_directory} holds another run: {'; '.join(differences)}. To resume "
            "it, repeat its command on the same files at the same paths. Or choose another "
            "--output."
        )


def _describe_dataset_change(
    name: str, stored: DatasetFingerprint | None, current: DatasetFingerprint
) -> list[str]:
    if stored is None:  # another name, which the comparison of the configs reports
        return []
    if stored.num_images != current.num_images:
        return [f"{name} had {stored.num_images:,} images and has {current.num_images:,}"]
    has_same_files = stored.files_digest in ("", current.files_digest)
    if not has_same_files or stored.annotations_digest not in ("", current.annotations_digest):
        return [f"{name} has other images or labels"]
    return []


def _compute_fingerprint(records: Sequence[Record]) -> DatasetFingerprint:
    rows = []
    for record in records:
        boxes = [
            [box["category_id"], *get_box_corners(box), box.get("iscrowd")]
            for box in record.get("annotations", ())
        ]
        rows.append([record.get("file_name"), *boxes])
    annotations_digest = hashlib.sha256(json.dumps(rows, default=str).encode()).hexdigest()
    return DatasetFingerprint(len(records), annotations_digest, hash_image_files(records))
