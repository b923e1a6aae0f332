"""The `Detector` interface, through which the rest of the package uses any model.

Shapes: C channels, H x W pixels.
"""

import copy
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from detectron2.config import CfgNode
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from da_det.config import get_num_classes, get_score_threshold
from da_det.data.batches.mapper import DomainMapper, Mapper
from da_det.detectors.attribute_overrides import override_attributes
from da_det.detectors.calibration import ScoreCalibration, invert_focal_loss
from da_det.errors import SetupError
from da_det.layers.styles import Preprocessor
from da_det.structures import Batch, DetectorOutputSpec, ForwardPass

MIN_SCORE_THRESHOLD = 0.05
"""The lowest probability of a detection that adaptation uses, whatever the model's threshold."""


class Detector:
    """Wraps a user's model without changing its class or its state-dict keys.

    A subclass must implement `build`, `losses` and `detect`. Those suffice for the default methods,
    the verdict and every command; all other members have defaults.

    A batch is a list of dicts. Each has an "image" of shape (C, H, W), with values from 0 to 255
    in the channel order of `INPUT.FORMAT`. For training it also has "instances", with `gt_boxes`
    and `gt_classes`.

    Attributes:
        classes: the class names, in the order of the class ids.
        calibration: the fitted map from scores to probabilities. Frozen copies share it.
        training_fingerprints: the fingerprints of the labelled images that the model trained on.
        is_trained: whether a checkpoint has provided every weight.
        test_limits: the score threshold and the maximum number of detections per image.
    """

    architecture: ClassVar[type | None] = None
    """The model class that this family wraps, unless `DA.DETECTOR` names another family."""
    focal_loss: tuple[float, float] | None = None
    """The alpha and gamma of the focal loss that trained the scores, if one did."""
    needs_calibration: ClassVar[bool] = True
    """Whether `calibration` is fitted. False if the scores are used as probabilities directly."""
    supports_ignore_boxes: ClassVar[bool] = False
    """Whether `pseudo_losses` leaves `ignore_boxes` out. If not, they are erased from the image."""
    box_loss_words: ClassVar[frozenset[str]] = frozenset(
        {"box", "boxes", "bbox", "loc", "iou", "giou", "diou", "ciou"}
    )
    """A loss is a box regression loss if one of the words of its name is in this set."""
    has_named_classes: ClassVar[bool] = True
    """Whether `build` takes the number of classes from `DA.CLASSES`, not from the config."""
    runs_code: ClassVar[bool] = False
    """Whether reading `DA.DEFINITION` executes code."""
    checkpoint_suffix: ClassVar[str] = ""
    """The suffix of the library's own checkpoints, if one is written beside each delivered .pth."""
    saved_files: ClassVar[tuple[str, ...]] = ()
    """The names of the files that `save` writes."""
    usage: ClassVar[str] = 'In model.pth, "model" is the state dict.'
    """A sentence that says how to load a result without da_det."""

    def __init__(
        self, model: nn.Module, cfg: CfgNode | None = None, *, domains: int | None = None
    ) -> None:
        """
        Args:
            model: the module to wrap.
            cfg: the config that built `model`, if one did.
            domains: the number of domains that methods distinguish. By default, that of `cfg`.
        """
        self.model: Any = model
        self.cfg: Any = cfg
        self.domains = domains or _count_domains(cfg)
        self.classes: list[str] = list(cfg.DA.CLASSES) if cfg else []
        self.calibration = ScoreCalibration()
        self.training_fingerprints: list[str] = []
        self.is_trained = False
        self.uses_bfloat16 = False
        self.test_limits: tuple[float, int | None] = (0.0, None)
        if cfg:
            self.test_limits = (get_score_threshold(cfg), cfg.TEST.DETECTIONS_PER_IMAGE)

    @classmethod
    def build(cls, cfg: CfgNode) -> nn.Module:
        """Return a new model for the classes in `cfg.DA.CLASSES`. Its weights are loaded later."""
        raise NotImplementedError(f"{cls.__name__} must implement the class method build(cfg).")

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the scalar losses of the labelled `batch`. The model is in training mode."""
        raise NotImplementedError(f"{type(self).__name__} must implement the method losses(batch).")

    def detect(self, batch: Batch) -> list[Instances]:
        """Return the detections of each image in `batch`. The model is in evaluation mode.

        Returns:
            `pred_boxes` in the pixels of "image", `scores`, and `pred_classes` from 0. Include
            low-scoring detections, since the caller applies the threshold.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement the method detect(batch).")

    # Optional hooks: construction from a config.

    @classmethod
    def can_open(cls, name: str) -> bool:
        """Return whether `name`, given as a config or model, is a definition of this family."""
        return False

    @classmethod
    def configure(cls, cfg: CfgNode) -> None:
        """Set the family's defaults in `cfg`. The user's overrides are applied afterwards."""
        cfg.INPUT.FORMAT = "RGB"

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Detector":
        """Return a detector that wraps a new model built from `cfg`."""
        return cls(cls.build(cfg), cfg)

    @classmethod
    def mapper(cls, cfg: CfgNode, is_train: bool) -> Mapper:
        """Return the mapper of `cfg` for training if `is_train`, and otherwise for inference."""
        return DomainMapper(cfg, is_train)

    @classmethod
    def optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer | None:
        """Return the optimizer of `model`, or None for SGD as `cfg.SOLVER` describes it."""
        return None

    @classmethod
    def fine_tuning(cls, cfg: CfgNode) -> dict[str, Any]:
        """Return the overrides of `cfg` that replace `adapt`'s defaults for SGD."""
        return {}

    def accelerate(self, speedups: bool | None, bfloat16: bool | None) -> None:
        """Apply the speed settings to the model.

        Args:
            speedups: as `DA.SPEEDUPS`.
            bfloat16: as `DA.BFLOAT16`.
        """
        if bfloat16 not in (True, False, None):
            raise SetupError(f"DA.BFLOAT16 must be True, False or None; got {bfloat16!r}.")
        if bfloat16 and speedups is False:
            raise SetupError(
                "DA.BFLOAT16 needs DA.SPEEDUPS, which is False. Set DA.SPEEDUPS True or "
                "DA.BFLOAT16 None."
            )
        speedups = resolve_speedups(speedups, self.cfg.MODEL.DEVICE if self.cfg else None)
        if bfloat16 is None:
            bfloat16 = speedups and self.prefers_bfloat16()
        self.uses_bfloat16 = bfloat16 and speedups
        if speedups:
            self.apply_speedups()

    def prefers_bfloat16(self) -> bool:
        """Return whether the model is known to be as accurate, and faster, in CPU bfloat16."""
        return False

    def apply_speedups(self) -> None:
        """Replace modules of the model by faster equivalents with the same state-dict keys."""

    def set_class_prompts(self, classes: Sequence[str]) -> None:
        """Set the `classes` that an open-vocabulary model detects. Other models ignore this."""

    # Optional hooks: weights.

    def published_weights(self, name: str) -> dict[str, Tensor] | None:
        """Return the state dict that `name`, a `MODEL.WEIGHTS` other than a checkpoint, denotes.

        Returns None if this family does not recognise `name`.
        """
        return None

    @classmethod
    def read_library_checkpoint(cls, path: str) -> dict[str, Any]:
        """Return the content of `path`, which has `checkpoint_suffix`, in the form of a .pth."""
        raise NotImplementedError(f"{cls.__name__} must implement read_library_checkpoint(path).")

    def serialize_library_checkpoint(self, checkpoint: dict[str, Any]) -> bytes:
        """Return a file for `checkpoint_suffix`, given the content `checkpoint` of a .pth."""
        raise NotImplementedError(f"{type(self).__name__} cannot write its library's checkpoints.")

    def is_class_layer(self, key: str) -> bool:
        """Return whether the state-dict `key` belongs to a layer with outputs per class."""
        return "class" in key or "cls" in key

    def check_weights(self, path: str, missing: list[str], unexpected: list[str]) -> None:
        """Raise `SetupError` if a checkpoint is for another architecture.

        Args:
            path: the checkpoint's name, for the message.
            missing: the model's keys that the checkpoint lacks.
            unexpected: the checkpoint's keys that the model lacks.
        """
        backbone = getattr(self.model, "backbone", self.model)
        backbone_parameters = set(getattr(backbone, "bottom_up", backbone).parameters())
        sizes = {
            key: parameter.numel()
            for key, parameter in self.model.named_parameters()
            if parameter in backbone_parameters
        }
        # A minority may be missing: layers that the user has added to a pretrained network.
        missing_keys = [key for key in sizes if key in missing]
        if 2 * sum(sizes[key] for key in missing_keys) > sum(sizes.values()):
            raise SetupError(
                f"{path} has no weights for most of the backbone, such as {missing_keys[0]}. Set "
                "MODEL.WEIGHTS to weights of this architecture, or to '' to train from scratch."
            )

    def extra_state(self) -> dict[str, dict[str, Any]]:
        """Return the attributes that training changes outside the state dict, by module name."""
        return {}

    def save(self, directory: Path) -> dict[str, Any]:
        """Write the `saved_files`, which the model's own library loads, into `directory`.

        Returns:
            The config overrides that apply to the copy in `directory`.
        """
        return {}

    # Optional hooks: feature maps, RoIs and one forward pass that losses and methods share.

    @cached_property
    def layout(self) -> DetectorOutputSpec:
        """The outputs that `run` provides in addition to losses."""
        return DetectorOutputSpec(classes=get_num_classes(self.cfg), domains=self.domains)

    def run(self, batch: Batch, rois_per_image: int | None = None) -> ForwardPass:
        """Return a forward pass with the labelled images' losses and the outputs in `layout`.

        Args:
            batch: labelled and unlabelled images, in any order.
            rois_per_image: the number of top proposals that become RoIs, or None for all.
        """
        forward_pass = ForwardPass.from_batch(batch, self.layout, self.device)
        labelled_images = forward_pass.batch[forward_pass.labelled]
        if labelled_images:
            forward_pass.losses = self.losses(labelled_images)
        return forward_pass

    def read_boxes(self, forward_pass: ForwardPass) -> list[Instances]:
        """Return the detections of `forward_pass` within `test_limits`, with the model's scores."""
        score_threshold, max_detections = self.test_limits
        results = []
        for detections in self.detect(forward_pass.batch):
            detections = detections[detections.scores > score_threshold]
            order = detections.scores.argsort(descending=True, stable=True)
            results.append(detections[order[:max_detections]])
        return results

    def pseudo_losses(
        self, forward_pass: ForwardPass, labels: list[Instances], ignore_boxes: list[Boxes]
    ) -> dict[str, Tensor]:
        """Return the losses of the unlabelled images against pseudo-labels.

        Args:
            forward_pass: a result of `run`.
            labels: `gt_boxes` and `gt_classes` for each unlabelled image.
            ignore_boxes: for each unlabelled image, regions that count as neither object nor
                background, if `supports_ignore_boxes`.
        """
        images = forward_pass.batch[forward_pass.unlabelled]
        pairs = zip(images, labels, strict=True)
        return self.losses([image | {"instances": instances} for image, instances in pairs])

    def can_compute_joint_losses(self, forward_pass: ForwardPass) -> bool:
        """Return whether `compute_joint_losses` would save work for `forward_pass`."""
        return False

    def compute_joint_losses(
        self, forward_pass: ForwardPass, labels: list[Instances], ignore_boxes: list[Boxes]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the labelled images' losses and `pseudo_losses`, whose arguments it takes."""
        return forward_pass.losses, self.pseudo_losses(forward_pass, labels, ignore_boxes)

    def is_box_loss(self, name: str) -> bool:
        """Return whether the loss `name` trains box regression, as opposed to classification."""
        return not self.box_loss_words.isdisjoint(re.findall(r"[a-z]+", name.lower()))

    def override_test_limits(self, threshold: float, capped: bool) -> AbstractContextManager[Any]:
        """Return a context manager that overrides the limits on detections.

        Args:
            threshold: the score threshold, on the model's own scale.
            capped: whether the maximum number of detections per image still applies.
        """
        max_detections = self.test_limits[1] if capped else None
        return override_attributes([self], test_limits=(threshold, max_detections))

    def invert_loss(self, scores: Tensor) -> Tensor:
        """Return the probabilities at which the classification loss is minimal for `scores`.

        This monotone formula applies while `calibration` is not fitted, as without a source.
        """
        if self.focal_loss is None:
            return scores
        return invert_focal_loss(scores, *self.focal_loss)

    def trace_detections(self, image: Tensor) -> Instances:
        """Return the detections in one (C, H, W) `image`, by code that `torch.jit` can trace."""
        return self.detect([{"image": image}])[0]

    # Services for the rest of the package.

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def preprocessors(self) -> dict[str, nn.Module]:
        """The model's `Preprocessor` children, by name."""
        children = self.model.named_children()
        return {name: child for name, child in children if isinstance(child, Preprocessor)}

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context manager in which the model runs at its CPU precision."""
        return torch.autocast("cpu", torch.bfloat16) if self.uses_bfloat16 else nullcontext()

    def calibrate_scores(self, scores: Tensor) -> Tensor:
        """Return the probability of being a true positive for each of the model's `scores`."""
        if self.calibration.is_fitted:
            return self.calibration(scores)
        return self.invert_loss(scores)

    def get_calibrated_detections(
        self, forward_pass: ForwardPass, capped: bool = True
    ) -> list[Instances]:
        """Return the detections down to `MIN_SCORE_THRESHOLD`, with probabilities as scores.

        Args:
            forward_pass: a result of `run`.
            capped: whether the maximum number of detections per image applies.
        """
        with self.override_test_limits(self._find_min_score(), capped):
            return self._calibrate_detections(self.read_boxes(forward_pass))

    def predict(self, batch: Batch) -> list[Instances]:
        """Return the deployed model's detections, at each "height" and "width" in `batch`."""
        with self.autocast():
            forward_pass = self.run([{"image": record["image"]} for record in batch])
            batch_detections = self.read_boxes(forward_pass)
        results = []
        for record, detections in zip(batch, batch_detections, strict=True):
            height = record.get("height") or detections.image_size[0]
            width = record.get("width") or detections.image_size[1]
            results.append(detector_postprocess(detections, height, width))
        return results

    def predict_low_confidence(self, batch: Batch) -> list[Instances]:
        """Return `predict(batch)` down to `MIN_SCORE_THRESHOLD`, with probabilities as scores."""
        with self.override_test_limits(self._find_min_score(), capped=True):
            return self._calibrate_detections(self.predict(batch))

    def make_frozen_copy(self) -> "Detector":
        """Return a copy in evaluation mode, without gradients and without adaptation methods."""
        substitutes: dict[int, Any] = {
            id(self.cfg): self.cfg,
            id(self.calibration): self.calibration,
        }
        methods = getattr(self.model, "methods", None)
        if methods is not None:
            substitutes[id(methods)] = nn.ModuleDict()
        detector = copy.deepcopy(self, substitutes)
        detector.model.eval().requires_grad_(False)
        vars(detector).pop("layout", None)  # it records which features are trainable
        return detector

    def _find_min_score(self) -> float:
        """Return the score, rounded down to 0.01, whose probability is `MIN_SCORE_THRESHOLD`."""
        if not self.needs_calibration and not self.calibration.is_fitted:
            return MIN_SCORE_THRESHOLD
        scores = torch.linspace(0, 1, 101)
        is_below_threshold = self.calibrate_scores(scores) <= MIN_SCORE_THRESHOLD
        return scores.where(is_below_threshold, 0).max().item()

    def _calibrate_detections(self, batch_detections: list[Instances]) -> list[Instances]:
        for detections in batch_detections:
            detections.scores = self.calibrate_scores(detections.scores)
        return batch_detections


def resolve_speedups(setting: bool | None, device: str | None = None) -> bool:
    """Return whether the faster replacement modules are used.

    Args:
        setting: `DA.SPEEDUPS`. None means True on a CPU and False on a GPU.
        device: `MODEL.DEVICE`. None means the GPU if there is one.
    """
    if setting not in (True, False, None):
        raise SetupError(f"DA.SPEEDUPS must be True, False or None; got {setting!r}.")
    if setting is not None:
        return bool(setting)
    if device is None:
        return not torch.cuda.is_available()
    return device.startswith("cpu")


def _count_domains(cfg: CfgNode | None) -> int:
    if not cfg or cfg.DA.POOL_DOMAINS:
        return 2
    return max(len(cfg.DATASETS.TRAIN), 1) + max(len(cfg.DATASETS.TARGET), 1)
