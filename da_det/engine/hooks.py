"""Hooks that work in any of Detectron2's trainers."""

import logging

from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import Tensor

from da_det.data.batches.loader import DomainLoader
from da_det.data.batches.mapper import Mapper
from da_det.detectors import Detector, get_detector
from da_det.engine.preparation import prepare_loader, survey_domains
from da_det.engine.writers import log_values
from da_det.evaluation.divergence import estimate_h_divergence, extract_probe_features
from da_det.evaluation.inference import iter_forward_passes, iter_rank_inputs
from da_det.models.adaptive_model import unwrap_model, use_evaluation_weights
from da_det.structures import Record

logger = logging.getLogger(f"detectron2.{__name__}")

_PROBE_ROIS_PER_IMAGE = 16


class MethodHook(HookBase):
    """Calls `prepare` and `after_step` in a `SimpleTrainer`. It must precede the checkpointer."""

    def before_train(self) -> None:
        model = unwrap_model(self.trainer.model)
        loader = self.trainer.data_loader
        if isinstance(loader, DomainLoader):
            loader.start_step = self.trainer.iter
        is_new_run = self.trainer.iter == 0
        survey = survey_domains(model, loader) if is_new_run else model.survey
        prepare_loader(model, loader, survey, self.trainer.max_iter)
        if is_new_run:
            model.prepare(survey)

    def after_step(self) -> None:
        unwrap_model(self.trainer.model).after_step()


class PeriodicMeasurementHook(HookBase):
    """Calls `measure` every `period` steps and after the last step. A period of 0 disables it."""

    def __init__(self, period: int) -> None:
        self.period = period

    def measure(self) -> None:
        """Compute values, and pass them to `report`."""
        raise NotImplementedError

    def is_due(self, num_steps: int) -> bool:
        """Return whether to measure after `num_steps` completed steps."""
        return num_steps % self.period == 0 or num_steps == self.trainer.max_iter

    def after_step(self) -> None:
        if self.period > 0 and self.is_due(self.trainer.iter + 1):
            self.measure()

    def report(self, values: dict[str, float]) -> None:
        """Write `values` to the event storage and the log."""
        self.trainer.storage.put_scalars(**values, smoothing_hint=False)
        log_values(self.trainer.iter, values)


class DivergenceHook(PeriodicMeasurementHook):
    """Logs `h_divergence/image` and `h_divergence/instance`, also after the first step.

    With several targets, each is the mean of per-target values such as
    `h_divergence/image/target1`.
    """

    def __init__(
        self, *, source: list[Record], targets: list[list[Record]], mapper: Mapper, period: int
    ) -> None:
        """
        Args:
            source: a sample of the source's records.
            targets: a sample of each target's records.
            mapper: the test-time mapper.
            period: as `DA.DIVERGENCE.PERIOD`.
        """
        super().__init__(period)
        self.samples = [source, *targets]
        self.mapper = mapper

    def is_due(self, num_steps: int) -> bool:
        # Not before the first step, so that a run that cannot train fails without this delay.
        return num_steps == 1 or super().is_due(num_steps)

    def measure(self) -> None:
        with use_evaluation_weights(self.trainer.model) as model:
            detector = get_detector(model)
            if not detector.layout.levels:
                return
            source, *targets = (self._extract_features(detector, sample) for sample in self.samples)
        if min(len(features) for features in (source, *targets)) < 2:
            logger.info("Skipping the H-divergence, which needs two images of each domain.")
            return

        values = {}
        for level in source[0]:
            source_features = [features[level] for features in source]
            divergences = [
                estimate_h_divergence(source_features, [features[level] for features in target])
                for target in targets
            ]
            values[f"h_divergence/{level}"] = sum(divergences) / len(divergences)
            if len(targets) > 1:
                for domain, divergence in enumerate(divergences, 1):
                    values[f"h_divergence/{level}/target{domain}"] = divergence
        self.report(values)

    def _extract_features(
        self, detector: Detector, records: list[Record]
    ) -> list[dict[str, Tensor]]:
        """Return each image's probe features by level, gathered from all processes."""
        inputs = iter_rank_inputs(records, self.mapper)
        shard = [
            extract_probe_features(forward_pass, image_index)
            for forward_pass in iter_forward_passes(detector, inputs, _PROBE_ROIS_PER_IMAGE)
            for image_index in range(len(forward_pass.batch))
        ]
        return [features for rank_shard in comm.all_gather(shard) for features in rank_shard]
