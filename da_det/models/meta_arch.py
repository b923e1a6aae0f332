"""`DomainAdaptiveRCNN`, a drop-in replacement for `GeneralizedRCNN`."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.structures import ImageList
from detectron2.utils.events import get_event_storage

from da_det.detectors.rcnn import RCNN
from da_det.domain_shift.types import Survey
from da_det.models.adaptation import Adaptation, MethodFactory
from da_det.models.adaptive_model import get_adaptation_options
from da_det.structures import Batch, ForwardPass


class _BoundRCNN(RCNN):
    """The `detector` of a `DomainAdaptiveRCNN`, created on access like a bound method.

    The model stores this detector's attribute dict, and `model` is a slot outside that dict. So
    either object keeps the model alive, and there is no reference cycle.
    """

    __slots__ = ("model",)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.model, "detector")


@META_ARCH_REGISTRY.register()
class DomainAdaptiveRCNN(GeneralizedRCNN):
    """A `GeneralizedRCNN` that also trains on unlabelled target images.

    In inference, and in training without methods, its results are those of `GeneralizedRCNN`.
    """

    @configurable
    def __init__(
        self,
        *,
        methods: Sequence[MethodFactory] = (),
        rois_per_image: int = 64,
        domains: int | None = None,
        speedups: bool | None = None,
        bfloat16: bool | None = None,
        detector_config: CfgNode | None = None,
        **rcnn_arguments: Any,
    ) -> None:
        """
        Args:
            methods: the factory of each method, as from `da_det.method`.
            rois_per_image: as `DA.ROIS_PER_IMAGE`.
            domains: the number of source datasets and targets that the methods distinguish. By
                default that of `detector_config`, or else 2.
            speedups: as `DA.SPEEDUPS`.
            bfloat16: as `DA.BFLOAT16`.
            detector_config: the config that the model is built from, if there is one.
            rcnn_arguments: the arguments of `GeneralizedRCNN`.
        """
        super().__init__(**rcnn_arguments)
        detector = _BoundRCNN(self, detector_config, domains=domains, preprocessing=True)
        self._detector_attributes = vars(detector)
        detector.accelerate(speedups, bfloat16)
        self.adaptation = Adaptation(self, methods, rois_per_image)
        self.methods = self.adaptation.methods

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return get_adaptation_options(cfg) | {"detector_config": cfg} | super().from_config(cfg)

    @property
    def detector(self) -> RCNN:
        """This model behind the `Detector` interface."""
        detector = _BoundRCNN.__new__(_BoundRCNN)
        detector.__dict__ = self._detector_attributes
        detector.model = self
        return detector

    @property
    def survey(self) -> Survey:
        """The domain-shift estimate that the methods use."""
        return self.adaptation.survey

    def prepare(self, survey: Survey | None = None) -> None:
        """Call once before a new run, with the initial weights loaded and the `survey` taken."""
        self.adaptation.prepare(survey)

    def after_step(self) -> None:
        """Call after each optimiser step."""
        self.adaptation.after_step()

    def forward(self, batched_inputs: Batch) -> Any:
        if not self.training:
            return self.inference(batched_inputs)
        return self.adaptation.compute_losses(batched_inputs, super().forward, self._visualize_pass)

    def inference(self, *arguments: Any, **options: Any) -> Any:
        with self.detector.autocast():
            return super().inference(*arguments, **options)

    def preprocess_image(self, batched_inputs: Batch) -> ImageList:
        for preprocessor in self.detector.preprocessors.values():
            with torch.no_grad():
                batched_inputs = [
                    record | {"image": preprocessor(record["image"].to(self.device)).clamp(0, 255)}
                    for record in batched_inputs
                ]
        return super().preprocess_image(batched_inputs)

    def _visualize_pass(self, forward_pass: ForwardPass) -> None:
        period = self.vis_period
        if period > 0 and forward_pass.losses and get_event_storage().iter % period == 0:
            self.visualize_training(forward_pass.batch, forward_pass.proposals)
