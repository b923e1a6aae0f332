"""The hook through which a method runs a job before training and attaches data to records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from da_det.data.batches.loader import Attachment
from da_det.data.domain_data import DomainData
from da_det.detectors import Detector
from da_det.domain_shift.types import Survey
from da_det.errors import SetupError
from da_det.structures import BoxTable
from da_det.utils.files import atomic_write
from da_det.utils.unpickle import read_weights_file


@dataclass(frozen=True)
class JobContext:
    """The inputs of a `Job` that do not depend on the initial model."""

    cfg: CfgNode
    data: DomainData
    cache_directory: Path
    """The directory for its files, which all stages and trials of a run share."""
    load_model_config: Callable[[str], CfgNode]
    """Resolves a model, named as by `--model` or `--config`, for the run's device."""
    load_detector: Callable[[CfgNode], Detector]
    """Builds the trained detector of such a config, in evaluation mode."""


@dataclass(frozen=True)
class JobResult:
    """What a `Job` contributes to the plan, the loader and the model's history."""

    summary: Mapping[str, str] = field(default_factory=dict)
    """Lines for the plan and the log, by a one-word label such as "Teacher"."""
    attachments: Mapping[str, Sequence[Attachment]] = field(default_factory=dict)
    """By record key, one `Attachment` for each target."""
    target_indices: Sequence[Sequence[int]] = ()
    """For each target, the indices of the only records that train. By default, all do."""
    sampling_labels: Sequence[BoxTable] = ()
    """For each target, the pseudo-labels by which `DA.REPEAT_RARE_CLASSES` oversamples images."""
    teacher_detections: Sequence[BoxTable] = ()
    """For each target, the calibrated boxes of a model that is independent of the student. They
    are evidence for the verdict."""
    training_fingerprints: Sequence[str] = ()
    """The labelled images whose annotations reach the student through the attachments."""


class Job:
    """Work that precedes training. A `Method` names its subclass in the attribute `job`.

    Every stage, trial and resume constructs the job and calls `run` again, in all processes. So
    keep the constructor cheap, and store results in a `JobCache`.
    """

    local_path_keys: ClassVar[tuple[str, ...]] = ()
    """The config keys that name local files. An exported config has them empty."""

    def __init__(self, context: JobContext) -> None:
        self.context = context

    @classmethod
    def check_config(cls, cfg: CfgNode, is_enabled: bool) -> None:
        """Raise `SetupError` for invalid settings.

        Args:
            cfg: the run's config.
            is_enabled: whether the run uses the method.
        """

    def get_input_digests(self) -> dict[str, str]:
        """Return digests of external inputs by name. A run resumes only if they are unchanged."""
        return {}

    def precompute(self) -> None:
        """Do the work that needs no initial model. `adapt` calls it before it plans its time."""

    def run(
        self, get_initial_model: Callable[[], Detector], get_survey: Callable[[], Survey]
    ) -> JobResult:
        """Complete the job, whether or not `precompute` was called.

        Args:
            get_initial_model: returns the student in evaluation mode. Call it only if the cache
                lacks the result: later stages have other weights, and a finished run has none.
            get_survey: returns the domain-shift estimate.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement run().")


class JobCache:
    """The results of a job in one file, which is rewritten atomically after each update.

    All processes of a run must construct and update it together. They get the values of rank 0.
    """

    def __init__(
        self, path: Path, key: str, get_legacy_key: Callable[[], str] | None = None
    ) -> None:
        """
        Args:
            path: the cache file.
            key: identifies the content of the job's inputs. Values under another key are discarded.
            get_legacy_key: returns the key that an earlier release gave the same inputs.
        """
        self.path = path
        stored = read_weights_file(str(path)) if path.exists() else {}
        if stored and "key" not in stored:
            raise SetupError(
                f"{path} exists and is not a cache file of da_det. Move it, or choose another "
                "output directory."
            )
        is_current = stored.get("key") == key
        if stored and not is_current and get_legacy_key is not None:
            is_current = stored["key"] == get_legacy_key()
        values = stored if is_current else {}
        self._values: dict[str, Any] = comm.all_gather(values | {"key": key})[0]

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def get(self, name: str, default: Any = None) -> Any:
        """Return the value under `name`, or `default` if there is none."""
        return self._values.get(name, default)

    def update(self, **values: Any) -> None:
        """Store `values`, which may consist of tensors and plain Python objects."""
        self._values |= comm.all_gather(values)[0]
        if comm.is_main_process():
            with atomic_write(self.path) as file:
                torch.save(self._values, file)
