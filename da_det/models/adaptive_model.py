"""Any detector as a trainable module with methods, and access to a model's evaluation weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor, nn

from da_det.config import is_source_free
from da_det.detectors import Detector, resolve_speedups
from da_det.domain_shift.types import Survey
from da_det.methods import METHODS, Method
from da_det.models.adaptation import (
    METHODS_PREFIX,
    Adaptation,
    MethodFactory,
    get_adaptation,
    move_batch_to_device,
)
from da_det.structures import Batch, DetectorOutputSpec


class AdaptiveModel(nn.Module):
    """Returns losses in training mode and predictions otherwise, as Detectron2's models do.

    Its state dict has the keys of the user's model, and the methods' under `METHODS_PREFIX`.
    """

    def __init__(
        self,
        detector: Detector,
        *,
        methods: Sequence[MethodFactory] = (),
        rois_per_image: int = 64,
        speedups: bool | None = None,
        bfloat16: bool | None = None,
    ) -> None:
        """
        Args:
            detector: holds the user's model.
            methods: the factory of each method, as from `da_det.method`.
            rois_per_image: as `DA.ROIS_PER_IMAGE`.
            speedups: as `DA.SPEEDUPS`.
            bfloat16: as `DA.BFLOAT16`.
        """
        super().__init__()
        self.model = detector.model
        self.detector = detector
        detector.accelerate(speedups, bfloat16)
        self.adaptation = Adaptation(self, methods, rois_per_image)
        self.methods = self.adaptation.methods
        self.train()

    def __getattr__(self, name: str) -> Any:
        """Fall back to the user's model, so that each state-dict key is an attribute path."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("model"), name)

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

    def forward(self, batch: Batch) -> Any:
        if self.training:
            return self.adaptation.compute_losses(batch, self._compute_stock_losses)
        return [{"instances": instances} for instances in self.detector.predict(batch)]

    def _compute_stock_losses(self, batch: Batch) -> dict[str, Tensor]:
        return self.detector.losses(move_batch_to_device(batch, self.detector.device))

    def state_dict(self) -> Any:  # type: ignore[override]
        return self.methods.state_dict(destination=self.model.state_dict(), prefix=METHODS_PREFIX)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Any:  # type: ignore[override]
        method_state = {key: state[key] for key in state if key.startswith(METHODS_PREFIX)}
        model_state = {key: state[key] for key in state if key not in method_state}
        report = self.model.load_state_dict(model_state, strict)
        container = nn.ModuleDict({"methods": self.methods})
        method_report = container.load_state_dict(method_state, strict)
        report.missing_keys.extend(method_report.missing_keys)
        report.unexpected_keys.extend(method_report.unexpected_keys)
        return report


def make_method_factory(name: str, cfg: CfgNode | None = None, **options: Any) -> MethodFactory:
    """Return an entry of a model's `methods` argument.

    Args:
        name: the method's name in `da_det.METHODS`.
        cfg: a config from which the method reads its settings.
        options: without `cfg`, the arguments of the method's constructor.
    """
    return partial(_build_method, name, cfg, options)


def _build_method(
    name: str, cfg: CfgNode | None, options: dict[str, Any], layout: DetectorOutputSpec
) -> Method:
    method_class = METHODS[name]
    supported = ", ".join(
        key for key, other in METHODS.items() if layout.has_capabilities(other.needs)
    )
    layout.require(method_class.needs, name, f"These DA.METHODS work with it: {supported}.")
    return method_class(cfg, layout) if cfg else method_class(layout=layout, **options)


def get_usable_methods(cfg: CfgNode) -> list[str]:
    """Return `DA.METHODS`, without the training-only ones that need a source that `cfg` lacks."""
    if not is_source_free(cfg):
        return list(cfg.DA.METHODS)
    return [
        name
        for name in cfg.DA.METHODS
        if not (METHODS[name].needs_source and METHODS[name].training_only)
    ]


def get_inference_methods(cfg: CfgNode) -> list[str]:
    """Return the `DA.METHODS` of `cfg` that inference needs."""
    return [name for name in cfg.DA.METHODS if not METHODS[name].training_only]


def get_adaptation_options(cfg: CfgNode) -> dict[str, Any]:
    """Return the keyword arguments of `AdaptiveModel` that `cfg` stands for."""
    return {
        "methods": [make_method_factory(name, cfg) for name in get_usable_methods(cfg)],
        "rois_per_image": cfg.DA.ROIS_PER_IMAGE,
        "speedups": resolve_speedups(cfg.DA.SPEEDUPS, cfg.MODEL.DEVICE),
        "bfloat16": cfg.DA.BFLOAT16,
    }


def unwrap_model(model: nn.Module) -> Any:
    """Return the module inside `model` if that is a DistributedDataParallel, or else `model`."""
    return getattr(model, "module", model)


def get_evaluation_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the weights of `model` that evaluation uses, under the keys of the user's model."""
    state = model.state_dict()
    for key in [key for key in state if key.startswith(METHODS_PREFIX)]:
        del state[key]
    state.update(_get_evaluation_weights(model))
    return state


@contextmanager
def use_evaluation_weights(model: nn.Module) -> Iterator[Any]:
    """Yield `model`, unwrapped and in evaluation mode, with the teacher's weights if it has one."""
    model = unwrap_model(model)
    evaluation_weights = _get_evaluation_weights(model)
    state = model.state_dict()
    student_weights = {key: state[key].clone() for key in evaluation_weights}
    was_training = model.training
    try:
        for key, value in evaluation_weights.items():
            state[key].copy_(value)
        yield model.eval()
    finally:
        for key, value in student_weights.items():
            state[key].copy_(value)
        model.train(was_training)


def _get_evaluation_weights(model: nn.Module) -> dict[str, Tensor]:
    adaptation = get_adaptation(model)
    return {} if adaptation is None else adaptation.get_evaluation_weights()
