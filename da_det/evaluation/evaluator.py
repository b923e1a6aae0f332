"""A Detectron2 evaluator for any labelled dataset, under named protocols."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import BoxMode
from detectron2.utils import comm
from tabulate import tabulate

from da_det.data.reading.records import XYWH, XYXY, Dataset, Record
from da_det.data.reading.shapes import add_box_polygon
from da_det.errors import SetupError
from da_det.evaluation.protocols import PROTOCOLS, Json, get_result_key
from da_det.evaluation.tiled_inference import convert_to_coco
from da_det.structures import Batch, BoxTable

logger = logging.getLogger(f"detectron2.{__name__}")

_AP75_INDEX = 5


class ProtocolEvaluator(DatasetEvaluator):
    """Computes AP overall and AP50 per class, from a model's outputs or from stored detections.

    The results of "coco" are under Detectron2's keys, "bbox" and "segm". Those of another protocol
    include its name, as in "bbox_voc07". Images without objects count like any other. Masks are
    scored if the detections have masks and at least one object has a mask.

    Args:
        dataset: the labelled images, whose records have unique "image_id" values.
        protocols: keys of `PROTOCOLS`.
    """

    def __init__(self, dataset: Dataset, protocols: Sequence[str] = ("coco",)) -> None:
        if not protocols or not set(protocols) <= set(PROTOCOLS):
            raise SetupError(f"DA.PROTOCOLS is {protocols}. Choose from {', '.join(PROTOCOLS)}.")
        self.dataset = dataset
        self.protocols = protocols
        self._image_indices = {
            record["image_id"]: index for index, record in enumerate(dataset.records)
        }
        if len(self._image_indices) < len(dataset.records):
            raise SetupError("Two test images have the same image_id. Make the ids unique.")
        self.reset()

    def reset(self) -> None:
        self._detections: list[Json] = []
        self._has_predicted_masks = False

    def process(self, inputs: Batch, outputs: list[dict[str, Any]]) -> None:
        """Add the "instances" in `outputs`, a model's results for the images `inputs`."""
        for image, output in zip(inputs, outputs, strict=True):
            instances = output["instances"]
            if instances.has("pred_masks") or instances.has("pred_rles"):
                self._has_predicted_masks = True
            self.add_detections(convert_to_coco(instances, image["image_id"]))

    def add_detections(self, detections: Iterable[Json]) -> None:
        """Add detections that were computed elsewhere.

        Args:
            detections: dicts with "image_id" (that of a record), "category_id" (an index into
                `dataset.classes`), "bbox" (XYWH in pixels), "score" and optionally "segmentation".
        """
        for detection in detections:
            image_index = self._image_indices[detection["image_id"]]
            self._detections.append(detection | {"image_id": image_index})
            if detection.get("segmentation"):
                self._has_predicted_masks = True

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Return the scores of all processes' detections, or {} outside the main process."""
        shards = comm.gather((self._detections, self._has_predicted_masks))
        if not comm.is_main_process():
            return {}
        detections = []
        for shard_detections, _ in shards:
            detections += shard_detections
        ground_truth = self._build_ground_truth()
        task_inputs = {"bbox": (ground_truth, detections)}
        has_predicted_masks = any(has_masks for _, has_masks in shards)
        if has_predicted_masks and any(map(_is_masked_object, ground_truth["annotations"])):
            mask_detections = [box for box in detections if box.get("segmentation")]
            task_inputs["segm"] = _ignore_unmasked_objects(ground_truth), mask_detections

        results = {}
        for name in self.protocols:
            protocol = PROTOCOLS[name]
            for task, inputs in task_inputs.items():
                scores = self._summarize_ap(protocol.compute_ap(*inputs, task))
                table = tabulate(scores.items(), floatfmt=".1f", tablefmt="plain")
                logger.info(
                    "%s under protocol %s (%s):\n%s", task, name, protocol.description, table
                )
                results[get_result_key(task, name)] = scores
        return results

    def get_tables(self) -> tuple[BoxTable, BoxTable]:
        """Return this process's detections and the ground truth, with boxes in pixels."""
        annotations = self._build_ground_truth()["annotations"]
        return _build_table(self._detections), _build_table(annotations)

    def _summarize_ap(self, ap: np.ndarray) -> dict[str, float]:
        """Name the values of `ap`, of shape (IoU thresholds, classes)."""
        class_ids = np.flatnonzero(~np.isnan(ap[0]))
        if not len(class_ids):
            return {}
        mean_ap = ap[:, class_ids].mean(axis=1)
        scores = {"AP50": mean_ap[0]}
        if len(mean_ap) > 1:
            scores = {"AP": mean_ap.mean(), "AP50": mean_ap[0], "AP75": mean_ap[_AP75_INDEX]}
        for class_id in class_ids:
            scores[f"AP50-{self.dataset.classes[class_id]}"] = ap[0, class_id]
        return {name: float(value) for name, value in scores.items()}

    def _build_ground_truth(self) -> Json:
        images = []
        annotations = []
        for index, record in enumerate(self.dataset.records):
            images.append(
                {"id": index, "height": record.get("height"), "width": record.get("width")}
            )
            annotations += [_convert_annotation(box, index) for box in record["annotations"]]
        categories = [{"id": class_id} for class_id in range(len(self.dataset.classes))]
        return {"images": images, "annotations": annotations, "categories": categories}


def _convert_annotation(annotation: Record, image_index: int) -> Json:
    box = list(annotation["bbox"])
    if annotation["bbox_mode"] == XYXY:  # `BoxMode.convert` is slow, and rounds to float32.
        left, top, right, bottom = box
        box = [left, top, right - left, bottom - top]
    elif annotation["bbox_mode"] != XYWH:
        corners = BoxMode.convert(box, annotation["bbox_mode"], BoxMode.XYXY_ABS)
        box = BoxMode.convert(corners, BoxMode.XYXY_ABS, BoxMode.XYWH_ABS)
    is_crowd = int(annotation.get("iscrowd", 0))
    return annotation | {
        "image_id": image_index,
        "bbox": box,
        "bbox_mode": XYWH,
        "iscrowd": is_crowd,
    }


def _is_masked_object(annotation: Json) -> bool:
    return bool(annotation.get("segmentation")) and not annotation["iscrowd"]


def _ignore_unmasked_objects(ground_truth: Json) -> Json:
    """Return a copy in which each annotation without a mask is a rectangular ignore region."""
    annotations = [
        box if box.get("segmentation") else add_box_polygon(box) | {"iscrowd": 1}
        for box in ground_truth["annotations"]
    ]
    return ground_truth | {"annotations": annotations}


def _build_table(boxes: list[Json]) -> BoxTable:
    rows = [
        [box["image_id"], box["category_id"], box.get("score", 1), *box["bbox"]] for box in boxes
    ]
    table = torch.tensor(rows, dtype=torch.float64).view(-1, 7)
    table[:, 5:] += table[:, 3:5]  # XYWH to XYXY.
    return BoxTable.from_rows(table, [box.get("iscrowd", 0) for box in boxes])
