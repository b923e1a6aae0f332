"""Self-training with a mean teacher."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from da_det.config import get_default_options, is_source_free
from da_det.data.batches import strong_augmentation
from da_det.data.batches.scale_jitter import (
    ScaleJitter,
    rescale_labelled_image,
    resize_image,
    sample_log_uniform,
)
from da_det.detectors.rcnn.distillation import compute_distillation_losses
from da_det.domain_shift.types import is_scale_shifted
from da_det.errors import SetupError
from da_det.layers.box_ops import average_with_flipped
from da_det.methods.base import METHODS, Method
from da_det.methods.ema import EMA, create_ema_on_load
from da_det.methods.pseudo_labels import weight_pseudo_label_losses
from da_det.methods.thresholds import AdaptiveThresholds
from da_det.structures import (
    TEACHER_DETECTIONS_KEY,
    Batch,
    DetectorOutputSpec,
    ForwardPass,
    PseudoLabels,
    Record,
    get_original_pixels,
    is_target,
    replace_pixels,
)
from da_det.utils.device import copy_instances_to_device

_STUDENT_TRANSFORM_KEY = "student_transform"  # maps the teacher's boxes into the student's input
_LOGGED_IMAGES = 200  # pseudo-label counts are averaged, since a median would hide rare classes


@METHODS.register("mean_teacher")
class MeanTeacher(Method):
    """Tarvainen and Valpola 2017, "Mean teachers are better role models".

    The teacher is an EMA of the student, and is the model that a run outputs. It pseudo-labels each
    target image as the mapper returned it. The student trains on a strongly augmented copy:

        L = L_det(source, labels) + weight L_det(augmented target, pseudo-labels)
    """

    needs_source = False
    favours_common_classes = True
    supports_adamw = True
    without_burn_in: ClassVar = {"DA.MEAN_TEACHER.BURN_IN": 0.0}
    record_keys = (_STUDENT_TRANSFORM_KEY,)
    # These names, and `teacher` and `thresholds`, are checkpoint keys.
    steps: Tensor
    burn_in: Tensor

    @configurable
    def __init__(
        self,
        *,
        layout: DetectorOutputSpec,
        run_steps: int,
        source_free: bool = False,
        class_names: Sequence[str] = (),
        **options: Any,
    ) -> None:
        """
        Args:
            layout: the detector's outputs.
            run_steps: the length of the run, as `SOLVER.MAX_ITER`.
            source_free: whether the run has no source.
            class_names: the names under which statistics are logged. By default, the class ids.
            options: the keys of `DA.MEAN_TEACHER`, in lower case.
        """
        super().__init__()
        self.options = _validate_options(options)
        if self.options.soft:
            layout.require(["rois"], "DA.MEAN_TEACHER.SOFT", "Set it to False.")
        self.ema_rate = 1 / max(self.options.memory * run_steps, 1)
        self.source_free = source_free
        self.class_names = list(class_names) or [str(index) for index in range(layout.classes)]
        self.thresholds = AdaptiveThresholds(
            layout.domains, layout.classes, tuple(self.options.thresholds)
        )
        self.recent_label_counts: deque[Tensor] = deque(maxlen=_LOGGED_IMAGES)
        self.teacher: Any = None
        self.register_buffer("steps", torch.tensor(0))
        # A buffer, so that resuming with a larger SOLVER.MAX_ITER does not re-enter the burn-in.
        self.register_buffer("burn_in", torch.tensor(round(self.options.burn_in * run_steps)))
        self.register_load_state_dict_post_hook(_invalidate_step_counters)

    @classmethod
    def from_config(cls, cfg: CfgNode, layout: DetectorOutputSpec) -> dict[str, Any]:
        options = {
            name: cfg.DA.MEAN_TEACHER[name.upper()] for name in get_default_options("MEAN_TEACHER")
        }
        if cfg.INPUT.RANDOM_FLIP != "horizontal":  # a flip may then change an object's class
            options["flip"] = False
        if is_source_free(cfg):
            options.update(burn_in=0.0, memory=options["source_free_memory"], source_free=True)
        if options["distort_source"] is None:
            other_methods = [METHODS[name] for name in cfg.DA.METHODS if METHODS[name] is not cls]
            options["distort_source"] = any(other.reads_target is True for other in other_methods)
        return {
            "layout": layout,
            "run_steps": cfg.SOLVER.MAX_ITER,
            "class_names": cfg.DA.CLASSES,
            **options,
        }

    @property
    def reads_target(self) -> bool:  # type: ignore[override]
        num_steps, burn_in_steps = self._step_counters
        return num_steps >= burn_in_steps and self._shift_weight > 0

    @cached_property
    def _step_counters(self) -> tuple[int, int]:
        """Host copies of `steps` and `burn_in`, since reading those synchronises with a GPU."""
        return int(self.steps), int(self.burn_in)

    @property
    def _shift_weight(self) -> float:
        """Without an appearance shift, pseudo-labels add nothing to the source's annotations."""
        return self.survey.appearance_shift if self.options.weight_by_survey else 1.0

    def attach(self, model: nn.Module) -> None:
        create_ema_on_load(self, "teacher")

    def prepare(self, model: nn.Module) -> None:
        self.teacher = EMA(self.detector)

    def change_batch(self, batch: Batch) -> Batch:
        if self.teacher is None:
            raise SetupError(
                "mean_teacher has no teacher yet. Call model.prepare() after loading the weights, "
                "and model.after_step() after each optimiser step."
            )
        return [self._augment_record(record) for record in batch]

    def _augment_record(self, record: Record) -> Record:
        """Return the student's input for a source or target `record`."""
        options = self.options
        is_supervised = "instances" in record or TEACHER_DETECTIONS_KEY in record
        needs_pseudo_labels = is_target(record) and self.reads_target and not is_supervised
        if options.source_zoom > 1 and "instances" in record:
            record = rescale_labelled_image(record, sample_log_uniform(1, options.source_zoom))
        if not (needs_pseudo_labels or options.distort_source):
            return record

        pixels = record["image"]
        if needs_pseudo_labels:
            transform = ScaleJitter.sample_for_student(
                pixels, options.zoom, centred=not self.source_free
            )
            gamma = options.gamma ** strong_augmentation.sample_uniform(-1, 1)
            pixels = strong_augmentation.adjust_gamma(transform.apply_image(pixels), gamma)
            record = record | {_STUDENT_TRANSFORM_KEY: transform}
        pixels = strong_augmentation.distort_image(pixels)
        if is_target(record) and options.mask_patches:
            pixels = strong_augmentation.mask_patches(pixels)
        else:
            pixels = strong_augmentation.erase_rectangles(pixels)
        return replace_pixels(record, pixels)

    def get_teacher_detections(self, records: Batch) -> list[Instances]:
        _, detections = self._run_teacher(records, uses_flip=False)  # the caller averages anyway
        device = records[0]["image"].device
        return [copy_instances_to_device(instances, device) for instances in detections]

    @torch.no_grad()
    def _run_teacher(self, records: Batch, uses_flip: bool) -> tuple[ForwardPass, list[Instances]]:
        """Return the teacher's pass over the original pixels, and its detections in them.

        The detections are on the CPU, where filtering them needs no GPU synchronisation.
        """
        images = [self._get_teacher_input(record) for record in records]
        if uses_flip:
            images += [pixels.flip(2) for pixels in images]
        teacher_pass = self.teacher.detector.run([{"image": pixels} for pixels in images])
        detections = self.teacher.detector.get_calibrated_detections(teacher_pass, capped=False)
        if uses_flip:
            detections = average_with_flipped(
                detections[: len(records)], detections[len(records) :]
            )
        detections = [
            detector_postprocess(instances.to("cpu"), *get_original_pixels(record).shape[1:])
            for instances, record in zip(detections, records, strict=True)
        ]
        return teacher_pass, detections

    def _get_teacher_input(self, record: Record) -> Tensor:
        """Without a source, no annotation supervises the target's scale, so undo the shift."""
        pixels = get_original_pixels(record)
        scale = self.survey.get_shift(record["domain"]).scale
        if self.source_free and not self.options.soft and is_scale_shifted(scale):
            return resize_image(pixels, 1 / scale)
        return pixels

    def get_pseudo_labels(self, forward_pass: ForwardPass) -> PseudoLabels | None:
        if self.options.soft or not self._supervises_pass(forward_pass):
            return None
        _, pseudo_labels = self._label_images(forward_pass)
        return pseudo_labels

    def losses(self, forward_pass: ForwardPass) -> dict[str, Tensor]:
        """Return the distillation losses, which replace hard pseudo-labels if `SOFT` is set."""
        if not (self.options.soft and self._supervises_pass(forward_pass)):
            return {}
        teacher_pass, pseudo_labels = self._label_images(forward_pass)
        with get_event_storage().name_scope("target"):
            losses = compute_distillation_losses(
                self.detector.model,
                forward_pass,
                self.teacher.model,
                teacher_pass,
                pseudo_labels.instances,
            )
        return weight_pseudo_label_losses(losses, pseudo_labels, forward_pass, self.detector)

    def _supervises_pass(self, forward_pass: ForwardPass) -> bool:
        """Return whether the unlabelled images of `forward_pass` were augmented for this method."""
        records = forward_pass.batch[forward_pass.unlabelled]
        return bool(records) and _STUDENT_TRANSFORM_KEY in records[0]

    def _label_images(self, forward_pass: ForwardPass) -> tuple[ForwardPass, PseudoLabels]:
        """Return the teacher's pass and its labels, and update and log the thresholds."""
        records = forward_pass.batch[forward_pass.unlabelled]
        uses_flip = self.options.flip and not self.options.soft
        teacher_pass, detections = self._run_teacher(records, uses_flip)
        domain_index = forward_pass.domain_index[forward_pass.unlabelled].cpu()
        score_thresholds = self.thresholds(detections, domain_index).cpu()[domain_index]
        labels = []
        for index, record in enumerate(records):
            selected = self._select_labels(detections[index], score_thresholds[index])
            labels.append(record[_STUDENT_TRANSFORM_KEY].apply_instances(selected))
        self._log_statistics(labels, score_thresholds.mean(0))

        device = forward_pass.domains.device
        labels = [copy_instances_to_device(instances, device) for instances in labels]
        regress = self.options.regress
        return teacher_pass, PseudoLabels(
            labels,
            ignore_boxes=[instances.gt_boxes[:0] for instances in labels],
            loss_prefix="loss_target_",
            loss_weight=self.options.weight * self._shift_weight,
            trains_box_regression=self.source_free if regress is None else regress,
        )

    def _select_labels(self, detections: Instances, score_thresholds: Tensor) -> Instances:
        """Return the `detections` that become labels, given (K,) `score_thresholds`."""
        scores = detections.scores
        class_ids = detections.pred_classes
        keep = scores > score_thresholds[class_ids]
        is_stochastic = self._get_stochastic_label_mask(score_thresholds)
        if is_stochastic.any():
            keep = torch.where(is_stochastic[class_ids], torch.rand_like(scores) < scores, keep)
        return Instances(
            detections.image_size, gt_boxes=detections.pred_boxes[keep], gt_classes=class_ids[keep]
        )

    def _get_stochastic_label_mask(self, score_thresholds: Tensor) -> Tensor:
        """Return a (K,) mask of the classes whose pseudo-labels are sampled, not thresholded.

        A class qualifies if the source has no annotation of it and its entry in `score_thresholds`
        is at the lower bound. A threshold would turn most of its objects into negatives, whereas
        sampling each detection by its score leaves the expected scores unchanged.
        """
        min_threshold, max_threshold = self.thresholds.bounds
        is_unannotated = torch.full_like(score_thresholds, self.source_free, dtype=torch.bool)
        is_unannotated[self.survey.missing_classes] = True
        is_adaptive = min_threshold < max_threshold
        return is_unannotated & (score_thresholds <= min_threshold) & is_adaptive

    def _log_statistics(self, labels: list[Instances], score_thresholds: Tensor) -> None:
        for instances in labels:
            counts = instances.gt_classes.bincount(minlength=len(score_thresholds))
            self.recent_label_counts.append(counts)
        mean_counts = torch.stack(list(self.recent_label_counts)).float().mean(0)
        storage = get_event_storage()
        for name, count, threshold in zip(
            self.class_names, mean_counts.tolist(), score_thresholds.tolist(), strict=True
        ):
            storage.put_scalar(f"pseudo_labels/{name}", count)
            storage.put_scalar(f"threshold/{name}", threshold)

    def after_step(self, model: nn.Module) -> None:
        num_steps, burn_in_steps = self._step_counters
        num_steps += 1
        self._step_counters = (num_steps, burn_in_steps)
        self.steps.fill_(num_steps)
        # With a burn-in, the EMA starts as a cumulative mean, so untrained weights decay quickly.
        ema_rate = max(self.ema_rate, 1 / num_steps) if burn_in_steps else self.ema_rate
        self.teacher.update(model, ema_rate)
        if self.options.restart and num_steps == burn_in_steps:
            model.load_state_dict(model.state_dict() | self.evaluation_weights())

    def evaluation_weights(self) -> dict[str, Tensor]:
        return {} if self.teacher is None else self.teacher.model.state_dict()


def _invalidate_step_counters(method: nn.Module, _incompatible_keys: object) -> None:
    vars(method).pop("_step_counters", None)


def _validate_options(user_options: dict[str, Any]) -> SimpleNamespace:
    """Return the defaults of `DA.MEAN_TEACHER`, updated with `user_options`."""
    defaults = get_default_options("MEAN_TEACHER")
    unknown_names = user_options.keys() - defaults.keys()
    if unknown_names:
        raise SetupError(f"mean_teacher has no option {min(unknown_names)}.")
    options = SimpleNamespace(**(defaults | user_options))

    def require(name: str, is_valid: bool, requirement: str) -> None:
        if not is_valid:
            value = getattr(options, name)
            raise SetupError(f"DA.MEAN_TEACHER.{name.upper()} must be {requirement}; got {value}.")

    require("burn_in", 0 <= options.burn_in <= 1, "from 0 to 1")
    require("memory", options.memory > 0, "greater than 0")
    for name in ("zoom", "source_zoom", "gamma"):
        require(name, getattr(options, name) >= 1, "at least 1")
    bounds = options.thresholds
    are_bounds_valid = len(bounds) == 2 and 0 <= bounds[0] <= bounds[1] <= 1
    require("thresholds", are_bounds_valid, "(minimum, maximum), each from 0 to 1")
    require("zoom", not options.soft or options.zoom == 1, "1.0 with SOFT, which pairs anchors")
    for name in ("distort_source", "regress"):
        require(name, getattr(options, name) in (True, False, None), "True, False or None")
    return options
