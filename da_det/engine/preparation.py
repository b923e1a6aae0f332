"""What precedes the first step in any training loop: the survey, the jobs and the fingerprints."""

from typing import Any

from detectron2.utils import comm
from torch import nn

from da_det.data.batches.loader import DomainLoader
from da_det.data.images.hashing import compute_image_fingerprints
from da_det.detectors import get_detector
from da_det.domain_shift.estimation import estimate_domain_shift
from da_det.domain_shift.types import Survey
from da_det.engine.jobs import MethodJobs
from da_det.engine.loaders import ConfigLoader
from da_det.engine.step import SURVEY_MEMORY_ADVICE, translate_out_of_memory
from da_det.errors import SetupError
from da_det.models.adaptation import get_adaptation
from da_det.models.adaptive_model import unwrap_model, use_evaluation_weights


def take_survey(
    model: nn.Module, loader: Any, images: int = 48, trained: bool | None = None
) -> Survey:
    """Start a run in a custom loop: call `survey_domains` and `prepare_loader`.

    Args:
        model: with the initial weights loaded.
        loader: from `build_domain_train_loader`. With any other, nothing is measured.
        images: as `DA.SURVEY.IMAGES`.
        trained: as `is_trained` of `survey_domains`.

    Returns:
        The domain-shift estimate, for `model.prepare`.
    """
    survey = survey_domains(model, loader, images, trained)
    max_iter = loader.cfg.SOLVER.MAX_ITER if isinstance(loader, ConfigLoader) else None
    prepare_loader(model, loader, survey, max_iter)
    return survey


def survey_domains(
    model: nn.Module, loader: Any, num_images: int = 48, is_trained: bool | None = None
) -> Survey:
    """Estimate how the loader's targets differ from its source, without target labels.

    Args:
        model: with the initial weights loaded.
        loader: a `DomainLoader`. With any other, the result is `Survey()`.
        num_images: as `DA.SURVEY.IMAGES`.
        is_trained: False if the weights are not those of a detector, such as ImageNet's. By
            default, whether `da_det.Checkpointer` has loaded all of the model's weights.
    """
    if not (isinstance(loader, DomainLoader) and loader.targets and num_images > 0):
        return Survey()
    with translate_out_of_memory(SURVEY_MEMORY_ADVICE), use_evaluation_weights(model) as module:
        detector = get_detector(module)
        if is_trained is None:
            is_trained = detector.is_trained
        return comm.all_gather(estimate_domain_shift(detector, loader, num_images, is_trained))[0]


def prepare_loader(
    model: nn.Module,
    loader: Any,
    survey: Survey,
    max_iter: int | None,
    jobs: MethodJobs | None = None,
) -> None:
    """Run the methods' jobs for a loader, and add its labelled images to a model's history.

    Args:
        model: the model to train.
        loader: its training loader.
        survey: the domain-shift estimate.
        max_iter: the step at which the run ends, if known.
        jobs: by default, those of `loader`.
    """
    model = unwrap_model(model)
    detector = get_detector(model)
    fingerprints = set(detector.training_fingerprints)
    if not isinstance(loader, ConfigLoader):
        _check_no_method_has_job(model)
    elif jobs or loader.jobs:
        with use_evaluation_weights(model):
            for result in loader.run_jobs(jobs or loader.jobs, lambda: detector, survey):
                fingerprints.update(result.training_fingerprints)
    if isinstance(loader, DomainLoader):
        records = [{"file_name": path} for path in loader.list_labelled_files(max_iter)]
        fingerprints.update(*comm.all_gather(compute_image_fingerprints(records)))
    detector.training_fingerprints = sorted(fingerprints)


def _check_no_method_has_job(model: nn.Module) -> None:
    adaptation = get_adaptation(model)
    for name, method in adaptation.methods.items() if adaptation else ():
        if method.job is not None:
            raise SetupError(
                f"The method {name} attaches data to the target images, so it needs the loader of "
                "da_det.build_domain_train_loader(cfg). Train a LazyConfig with tools/train_net.py."
            )
