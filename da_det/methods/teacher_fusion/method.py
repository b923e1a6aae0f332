"""The training-time part of a method whose job labels the target before the run."""

import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import get_event_storage

from da_det.data.batches.scale_jitter import ScaleJitter
from da_det.data.batches.strong_augmentation import erase_boxes
from da_det.methods.base import Method
from da_det.methods.teacher_fusion.fusion import fuse_detections
from da_det.structures import (
    TEACHER_DETECTIONS_KEY,
    Batch,
    DetectorOutputSpec,
    ForwardPass,
    PseudoLabels,
    Record,
    replace_pixels,
)
from da_det.utils.device import copy_instances_to_device, copy_to_device

RELIABILITY_KEY = "teacher_reliability"
"""The record key of the teacher's reliability, a list with one value for each class."""

# The pseudo-labels and the ignore boxes, in the coordinates of the student's input.
_LABELS_KEY = "pseudo_labels"
_IGNORE_BOXES_KEY = "ignore_boxes"


class FusedTeacher(Method):
    """Trains on target images with a precomputed teacher's boxes, fused with the mean teacher's.

    The subclass's job attaches the detections to each target record. The fused labels replace the
    mean teacher's own losses. If the teacher is reliable for no class, nothing is attached, and the
    run is bit-identical to one without the method.
    """

    reads_target = False  # records with attached detections enter the forward pass regardless
    supports_adamw = True
    record_keys = (RELIABILITY_KEY, _LABELS_KEY, _IGNORE_BOXES_KEY)
    log_name: str
    """The teacher's name in the metrics, as in "loss_<log_name>_cls"."""

    def __init__(
        self, *, layout: DetectorOutputSpec | None = None, weight: float = 1.0, zoom: float = 2.0
    ) -> None:
        """
        Args:
            layout: unused.
            weight: the factor on the losses of the target images.
            zoom: the ratio of the largest to the smallest scale of the student's input. The
                range is centred on 1, since enlarging alone makes the student's boxes grow.
        """
        super().__init__()
        self.weight = weight
        self.zoom_range = zoom

    def change_batch(self, batch: Batch) -> Batch:
        indices = [index for index, record in enumerate(batch) if RELIABILITY_KEY in record]
        if not indices:
            return batch
        ema_detections = self._get_ema_detections([batch[index] for index in indices])
        batch = list(batch)
        for index, detections in zip(indices, ema_detections, strict=True):
            batch[index] = self._label_record(batch[index], detections)
        return batch

    def _get_ema_detections(self, records: Batch) -> list[Instances]:
        """Return the mean teacher's detections. Without one, the teacher is fused with itself."""
        for method in self.others:
            detections = method.get_teacher_detections(records)
            if detections:
                return detections
        return [record[TEACHER_DETECTIONS_KEY] for record in records]

    def _label_record(self, record: Record, ema_detections: Instances) -> Record:
        """Return the student's input with its pseudo-labels and ignore boxes."""
        pixels = record["image"]
        labels, ignore_boxes = fuse_detections(
            record[TEACHER_DETECTIONS_KEY].to("cpu"),
            ema_detections.to("cpu"),
            torch.tensor(record[RELIABILITY_KEY]),
        )
        if not self.detector.supports_ignore_boxes:
            pixels = erase_boxes(pixels, ignore_boxes.tensor, labels.gt_boxes.tensor)
        transform = ScaleJitter.sample_for_student(pixels, self.zoom_range, centred=True)
        ignored = transform.apply_instances(Instances(labels.image_size, gt_boxes=ignore_boxes))
        return replace_pixels(record, transform.apply_image(pixels)) | {
            _LABELS_KEY: copy_instances_to_device(transform.apply_instances(labels), pixels.device),
            _IGNORE_BOXES_KEY: Boxes(copy_to_device(ignored.gt_boxes.tensor, pixels.device)),
        }

    def get_pseudo_labels(self, forward_pass: ForwardPass) -> PseudoLabels | None:
        unlabelled = forward_pass.batch[forward_pass.unlabelled]
        records = [record for record in unlabelled if _LABELS_KEY in record]
        if not records:
            return None
        labels = [record[_LABELS_KEY] for record in records]
        mean_count = sum(len(instances) for instances in labels) / len(labels)
        get_event_storage().put_scalar(f"pseudo_labels/{self.log_name}", mean_count)
        return PseudoLabels(
            labels,
            ignore_boxes=[record[_IGNORE_BOXES_KEY] for record in records],
            loss_prefix=f"loss_{self.log_name}_",
            loss_weight=self.weight,
        )
