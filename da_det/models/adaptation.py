"""The adaptation methods of one model, and the order in which a training step calls them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from da_det.detectors import Detector
from da_det.domain_shift.types import Survey
from da_det.errors import SetupError
from da_det.methods import Method
from da_det.methods.pseudo_labels import weight_pseudo_label_losses
from da_det.structures import (
    TEACHER_DETECTIONS_KEY,
    Batch,
    ForwardPass,
    PseudoLabels,
    get_loss_scale,
    is_target,
)
from da_det.utils.weak_reference import WeakReference

MethodFactory = Callable[..., Method]
"""Takes `layout=` and returns a `Method`. See `make_method_factory`."""

METHODS_PREFIX = "methods."
"""The prefix of the methods' state-dict keys. All other keys are those of the user's model."""


@dataclass(frozen=True)
class TrainingState:
    """What a checkpoint holds besides the evaluation weights, to continue its run."""

    weights: dict[str, Tensor]  # the methods' state, and the student's weights where they differ
    survey: Survey
    extra_state: dict[str, dict[str, Any]]  # as from `Detector.extra_state`


class Adaptation:
    """Runs methods around a detector's training pass.

    A model that can adapt has one as its attribute `adaptation`, and registers `methods` as a
    submodule. Only weak references lead back to the model, so reference counting frees it.
    """

    def __init__(
        self, model: nn.Module, methods: Sequence[MethodFactory] = (), rois_per_image: int = 64
    ) -> None:
        """
        Args:
            model: the owner, whose attribute `detector` is set.
            methods: the factory of each method, in the order in which they run.
            rois_per_image: as `DA.ROIS_PER_IMAGE`.
        """
        if rois_per_image < 1:
            raise SetupError(f"DA.ROIS_PER_IMAGE must be at least 1; got {rois_per_image}.")
        self._model: WeakReference[Any] = WeakReference(model)
        self._deferred_state: TrainingState | None = None
        self.rois_per_image = rois_per_image
        self.survey = Survey()
        instances = [build_method(layout=self.detector.layout) for build_method in methods]
        self.methods: Any = nn.ModuleDict({type(method).__name__: method for method in instances})
        if len(self.methods) < len(instances):
            raise SetupError("DA.METHODS names a method twice. List each one once.")
        for method in instances:
            method.set_owner(self)
            method.attach(self.detector.model)

    @property
    def detector(self) -> Detector:
        """The owner's detector."""
        return self._model.get_referent().detector

    def set_survey(self, survey: Survey) -> None:
        """Pass the domain-shift estimate `survey` to the methods."""
        self.survey = survey
        for method in self.methods.values():
            method.survey = survey

    def prepare(self, survey: Survey | None = None) -> None:
        """Start a new run from the model's current weights.

        Args:
            survey: from `da_det.take_survey`. Without one, the methods assume that there is no
                scale shift, and that the source has every class.
        """
        self._deferred_state = None
        vars(self.detector).pop("layout", None)  # a script may have modified the model by now
        self.set_survey(survey or Survey())
        for method in self.methods.values():
            method.prepare(self.detector.model)

    def defer_restore(self, state: TrainingState) -> None:
        """Restore `state` if training starts without a call of `prepare`.

        A plain loop loads a checkpoint in the same way to evaluate it, to start a new run from it
        and to resume. Only the last needs `state`, and only that omits `prepare`.
        """
        self._deferred_state = state

    def restore_deferred_state(self) -> None:
        """Apply the argument of `defer_restore`, if there is one."""
        state = self._deferred_state
        if state is not None:
            self._deferred_state = None
            self._model.get_referent().load_state_dict(state.weights, strict=False)
            restore_extra_state(self.detector, state.extra_state)
            self.set_survey(state.survey)

    def compute_losses(
        self,
        batch: Batch,
        compute_stock_losses: Callable[[Batch], dict[str, Tensor]],
        visualize: Callable[[ForwardPass], None] | None = None,
    ) -> dict[str, Tensor]:
        """Return the losses of one training pass.

        Args:
            batch: mapped source and target records.
            compute_stock_losses: the model's training pass without methods.
            visualize: is called with the finished pass.
        """
        self.restore_deferred_state()
        # TorchScript, as in the focal loss, rounds differently once it has optimised a function, so
        # a resumed run would not be bit-identical.
        with self.detector.autocast(), torch.jit.optimized_execution(False):
            if self.methods and any(is_target(record) for record in batch):
                return self._compute_adaptation_losses(batch, visualize)
            if self.methods and torch.is_grad_enabled():  # a validation loss needs no target
                raise SetupError(
                    "The batch has no target image, so nothing would adapt. Set DATASETS.TARGET "
                    "and build the loader with da_det.build_domain_train_loader, or set "
                    "DA.METHODS []."
                )
            labelled = [record for record in batch if "instances" in record]
            return _scale_losses(compute_stock_losses(labelled), get_loss_scale(labelled))

    def _compute_adaptation_losses(
        self, batch: Batch, visualize: Callable[[ForwardPass], None] | None
    ) -> dict[str, Tensor]:
        detector = self.detector
        methods = self.methods.values()
        batch = move_batch_to_device(batch, detector.device)
        for method in methods:
            batch = method.change_batch(batch)
        reads_target = any(method.reads_target for method in methods)
        inputs = [
            record
            for record in batch
            if reads_target or "instances" in record or TEACHER_DETECTIONS_KEY in record
        ]
        forward_pass = detector.run(inputs, self.rois_per_image)
        forward_pass.full_batch = batch

        method_losses = {}
        for method in methods:
            method_losses.update(method.losses(forward_pass))
            pseudo_labels = method.get_pseudo_labels(forward_pass)
            if pseudo_labels is not None:
                method_losses.update(self._compute_pseudo_label_losses(forward_pass, pseudo_labels))
        loss_scale = get_loss_scale(forward_pass.batch[forward_pass.labelled])
        losses = _scale_losses(forward_pass.losses, loss_scale)
        if visualize is not None:
            visualize(forward_pass)
        return losses | {name: loss.float() for name, loss in method_losses.items()}

    def _compute_pseudo_label_losses(
        self, forward_pass: ForwardPass, pseudo_labels: PseudoLabels
    ) -> dict[str, Tensor]:
        detector = self.detector
        arguments = forward_pass, pseudo_labels.instances, pseudo_labels.ignore_boxes
        with get_event_storage().name_scope("target"):  # for the statistics that the heads log
            if detector.can_compute_joint_losses(forward_pass):  # one pass through the heads
                forward_pass.losses, losses = detector.compute_joint_losses(*arguments)
            else:
                losses = detector.pseudo_losses(*arguments)
        return weight_pseudo_label_losses(losses, pseudo_labels, forward_pass, detector)

    def after_step(self) -> None:
        """Call each method's `after_step`."""
        model = self.detector.model
        for method in self.methods.values():
            method.after_step(model)

    def get_evaluation_weights(self) -> dict[str, Tensor]:
        """Return the weights that the methods substitute for the model's in evaluation."""
        weights = {}
        for method in self.methods.values():
            weights.update(method.evaluation_weights())
        return weights


def _scale_losses(losses: dict[str, Tensor], scale: float) -> dict[str, Tensor]:
    if scale == 1:
        return losses
    return {name: scale * loss for name, loss in losses.items()}


def move_batch_to_device(batch: Batch, device: torch.device) -> Batch:
    """Return copies of the records in `batch` whose "image" is on `device`."""
    return [record | {"image": record["image"].to(device, non_blocking=True)} for record in batch]


def restore_extra_state(detector: Detector, extra_state: dict[str, dict[str, Any]]) -> None:
    """Set the attributes in `extra_state`, a result of `Detector.extra_state`, on `detector`."""
    for name, attributes in extra_state.items():
        vars(detector.model.get_submodule(name)).update(attributes)


def get_adaptation(model: nn.Module) -> Adaptation | None:
    """Return the `Adaptation` of `model`, or None if it is a plain detector."""
    adaptation = getattr(model, "adaptation", None)
    return adaptation if isinstance(adaptation, Adaptation) else None
