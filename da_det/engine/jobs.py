"""Running the jobs that methods need before training."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path

from detectron2.config import CfgNode

from da_det.config import override_config
from da_det.data.domain_data import DomainData
from da_det.detectors import Detector
from da_det.domain_shift.types import Survey
from da_det.errors import SetupError
from da_det.methods import METHODS, Job, JobContext, JobResult
from da_det.models.adaptive_model import get_usable_methods
from da_det.models.builder import load_detector
from da_det.models.model_spec import resolve_model
from da_det.utils.paths import PathLike

_CONFIG_SUFFIXES = (".yaml", ".yml", ".py")


class MethodJobs:
    """The jobs of a config's methods. It is false if there are none."""

    def __init__(self, cfg: CfgNode, data: DomainData, cache_directory: PathLike) -> None:
        """
        Args:
            cfg: the run's config, which `check_job_configs` validates.
            data: the run's records.
            cache_directory: the directory of the jobs' files, shared by all stages and trials.
        """
        check_job_configs(cfg)
        self._jobs: dict[str, Job] = {}
        for name in get_usable_methods(cfg):
            job_class = METHODS[name].job
            if job_class is not None:
                context = JobContext(
                    override_config(cfg, {"DA.CLASSES": cfg.DA.CLASSES or data.class_names}),
                    data,
                    Path(cache_directory),
                    load_model_config=partial(_load_model_config, device=cfg.MODEL.DEVICE),
                    load_detector=load_detector,
                )
                self._jobs[name] = job_class(context)

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def get_input_digests(self) -> dict[str, str]:
        """Return the digests of the jobs' external inputs, such as a teacher's weights."""
        digests = {}
        for job in self._jobs.values():
            digests.update(job.get_input_digests())
        return digests

    def precompute(self) -> None:
        """Do the work that needs no initial model."""
        for job in self._jobs.values():
            job.precompute()

    def run(
        self, get_initial_model: Callable[[], Detector], get_survey: Callable[[], Survey]
    ) -> list[JobResult]:
        """Complete the jobs. Each argument is called at most once, and only if a job needs it.

        Args:
            get_initial_model: returns the student in evaluation mode.
            get_survey: returns the domain-shift estimate.
        """
        get_initial_model = cache(get_initial_model)
        get_survey = cache(get_survey)
        results = []
        methods_by_key: dict[str, str] = {}
        for name, job in self._jobs.items():
            results.append(job.run(get_initial_model, get_survey))
            for key in results[-1].attachments:
                if methods_by_key.setdefault(key, name) != name:
                    raise SetupError(
                        f"{methods_by_key[key]} and {name} both attach {key!r} to the target "
                        "images. Remove one of them from DA.METHODS."
                    )
        return results


def check_job_configs(cfg: CfgNode) -> None:
    """Raise `SetupError` if the settings in `cfg` are invalid for any registered method's job."""
    for name, method_class in METHODS.items():
        if method_class.job is not None:
            method_class.job.check_config(cfg, is_enabled=name in cfg.DA.METHODS)


def merge_summaries(results: Iterable[JobResult]) -> dict[str, str]:
    """Return the summary lines of all `results`, by label."""
    return {label: line for result in results for label, line in result.summary.items()}


def get_local_path_keys(excluded_methods: Iterable[str] = ()) -> list[str]:
    """Return the config keys that name local files, of all methods but `excluded_methods`."""
    excluded_methods = set(excluded_methods)
    keys: list[str] = []
    for name, method_class in METHODS.items():
        if method_class.job is not None and name not in excluded_methods:
            keys += method_class.job.local_path_keys
    return keys


def _load_model_config(name: str, device: str) -> CfgNode:
    overrides = ["MODEL.DEVICE", device]
    if name.endswith(_CONFIG_SUFFIXES):
        return resolve_model(None, config=name, overrides=overrides).config
    return resolve_model(name, overrides=overrides).config
