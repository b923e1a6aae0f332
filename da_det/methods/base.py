"""The interface of an adaptation method."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor, nn

from da_det.detectors import Detector
from da_det.domain_shift.types import Survey
from da_det.methods.job import Job
from da_det.structures import Batch, DetectorOutputSpec, ForwardPass, PseudoLabels
from da_det.utils.registry import Registry
from da_det.utils.weak_reference import WeakReference


class MethodOwner(Protocol):
    """The object that runs the methods of one model."""

    @property
    def detector(self) -> Detector: ...

    @property
    def methods(self) -> Mapping[str, "Method"]: ...


class Method(nn.Module):
    """A small module around the detector's forward pass. Override only the hooks that you need.

    A registered method is built as `YourMethod(cfg, layout)`. Its parameters are trained with
    the model's, and its `state_dict` is checkpointed.
    """

    needs: tuple[str, ...] = ()
    """The detector capabilities that it requires: "features", "rois", "preprocessing"."""
    needs_source = True
    """If True, a run without `DATASETS.TRAIN` omits this method."""
    reads_target = True
    """Whether it needs the features of unlabelled images. If no method does, they skip the pass."""
    training_only = True
    """False if inference needs the modules that `attach` added."""
    favours_common_classes = False
    """If True, the loader oversamples images with rare classes by default."""
    supports_adamw = False
    """If all methods of a run do, `adapt` trains by AdamW. A discriminator does not: it learns
    faster by a factor on its gradient, which AdamW would cancel."""
    without_burn_in: ClassVar[dict[str, Any]] = {}
    """The config overrides with which it is fully active from the first step."""
    record_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that it or its job adds to records, besides those declared in `structures`."""
    job: ClassVar[type[Job] | None] = None
    """The work to do once before training, such as labelling the target with another model."""
    survey = Survey()
    """The domain-shift estimate. It is set before `prepare`, and when a run resumes."""

    _owner: WeakReference[MethodOwner] | None = None

    def __init__(
        self, cfg: CfgNode | None = None, layout: DetectorOutputSpec | None = None
    ) -> None:
        """
        Args:
            cfg: the run's config, or None under a LazyConfig.
            layout: the detector's outputs, from which to size layers.
        """
        super().__init__()

    def set_owner(self, owner: MethodOwner) -> None:
        """Connect `detector` and `others` to `owner`, without keeping its model alive."""
        self._owner = WeakReference(owner)

    @property
    def detector(self) -> Detector:
        """The detector that is being adapted. It is available from `attach` on."""
        if self._owner is None:
            raise RuntimeError(f"{type(self).__name__}.detector is not available before attach().")
        return self._owner.get_referent().detector

    @property
    def others(self) -> list["Method"]:
        """The model's other methods."""
        if self._owner is None:
            return []
        methods = self._owner.get_referent().methods.values()
        return [method for method in methods if method is not self]

    def attach(self, model: nn.Module) -> None:
        """Run when `model` is built, before any weights are loaded."""

    def prepare(self, model: nn.Module) -> None:
        """Run once before the first step, after the initial weights of `model` are loaded.

        A resumed run restores the method's state instead.
        """

    def change_batch(self, batch: Batch) -> Batch:
        """Return the detector's inputs for `batch`. Records with "instances" get its losses."""
        return batch

    def losses(self, forward_pass: ForwardPass) -> dict[str, Tensor]:
        """Return scalar losses of `forward_pass`, named `loss_*`, to add to the detector's."""
        return {}

    def get_pseudo_labels(self, forward_pass: ForwardPass) -> PseudoLabels | None:
        """Return labels for the unlabelled images of `forward_pass`, for the detector's losses."""
        return None

    def get_teacher_detections(self, records: Batch) -> list[Instances] | None:
        """Return its teacher's detections in the target `records`, or None if it has no teacher."""
        return None

    def after_step(self, model: nn.Module) -> None:
        """Run after each optimiser step of `model`."""

    def evaluation_weights(self) -> dict[str, Tensor]:
        """Return weights to evaluate and save instead of the model's, under the same keys."""
        return {}


METHODS: Registry[type[Method]] = Registry("method")
