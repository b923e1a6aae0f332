"""Preventing the forgetting of classes that the source does not annotate."""

import torch
from detectron2.structures import BitMasks, Instances, Keypoints, PolygonMasks
from torch import nn

from da_det.layers.box_ops import compute_max_iou
from da_det.methods.base import METHODS, Method
from da_det.methods.ema import EMA, create_ema_on_load
from da_det.structures import Batch, Record, is_target

_ANNOTATED_IOU = 0.5  # a detection that overlaps an annotation this much is the same object


@METHODS.register("keep_classes")
class KeepClasses(Method):
    """The initial model pseudo-labels, in each source image, the classes that the source lacks.

    Otherwise their objects would be treated as negatives. A detection becomes a label with a
    probability equal to its score, so the expected gradient on the class's scores is zero. If the
    source has every class, this method does nothing.
    """

    reads_target = False
    supports_adamw = True
    start: EMA | None  # the frozen initial model. The name is a checkpoint key.

    def attach(self, model: nn.Module) -> None:
        self.start = None
        create_ema_on_load(self, "start")

    def prepare(self, model: nn.Module) -> None:
        self.start = EMA(self.detector) if self.survey.missing_classes else None

    def change_batch(self, batch: Batch) -> Batch:
        if self.start is None:
            return batch
        return [
            record if is_target(record) else self._add_missing_classes(record, self.start)
            for record in batch
        ]

    @torch.no_grad()
    def _add_missing_classes(self, record: Record, initial_model: EMA) -> Record:
        inputs = [{"image": record["image"]}]
        detections = initial_model.detector.predict_low_confidence(inputs)[0].to("cpu")
        ground_truth = record["instances"].to("cpu")
        missing_classes = torch.tensor(self.survey.missing_classes)
        is_missing_class = torch.isin(detections.pred_classes, missing_classes)
        max_iou = compute_max_iou(detections.pred_boxes, ground_truth.gt_boxes)
        is_sampled = torch.rand(len(detections)) < detections.scores
        detections = detections[is_missing_class & (max_iou < _ANNOTATED_IOU) & is_sampled]
        if not len(detections):
            return record
        return record | {"instances": _append_detections(ground_truth, detections)}


def _append_detections(ground_truth: Instances, detections: Instances) -> Instances:
    """Append `detections` to `ground_truth` as labels, with zeros in any other tensor field."""
    gt_fields = dict(ground_truth.get_fields())
    new_fields = {"gt_boxes": detections.pred_boxes, "gt_classes": detections.pred_classes}
    if detections.has("pred_masks"):
        # An image without objects has no "gt_masks" field.
        gt_masks = gt_fields.get("gt_masks", BitMasks(detections.pred_masks[:0]))
        if isinstance(gt_masks, PolygonMasks):
            gt_masks = BitMasks.from_polygon_masks(gt_masks, *ground_truth.image_size)
        gt_fields["gt_masks"] = gt_masks
        new_fields["gt_masks"] = BitMasks(detections.pred_masks)
    if detections.has("pred_keypoints"):
        # The visibility 0 excludes them from the keypoint loss.
        new_fields["gt_keypoints"] = Keypoints(torch.zeros_like(detections.pred_keypoints))
        gt_fields.setdefault("gt_keypoints", new_fields["gt_keypoints"][:0])
    for name, value in gt_fields.items():
        if name not in new_fields and isinstance(value, torch.Tensor):
            new_fields[name] = value.new_zeros(len(detections), *value.shape[1:])
    gt_fields = {name: gt_fields[name] for name in new_fields}
    image_size = ground_truth.image_size
    return Instances.cat([Instances(image_size, **gt_fields), Instances(image_size, **new_fields)])
