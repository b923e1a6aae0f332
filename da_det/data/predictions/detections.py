"""Converting a predictions file to the detections that an evaluator scores."""

import logging
from collections.abc import Sequence
from typing import Any

from da_det.data.predictions.reader import Predictions
from da_det.data.predictions.rows import (
    Row,
)
from da_det.data.reading.records import Dataset, Record
from da_det.errors import SetupError

logger = logging.getLogger(f"detectron2.{__name__}")


def load_detections(
    path: str, dataset: Dataset, dataset_name: str, class_names: Sequence[str] = ()
) -> list[Row]:
    """Read a predictions file as the detections that `ProtocolEvaluator.add_detections` takes.

    Detections of images or classes that the dataset lacks are skipped with a warning.

    Args:
        path: a file that `Predictions` reads.
        dataset: the labelled images, whose records have an "image_id".
        dataset_name: the path or registered name of `dataset`.
        class_names: as in `Predictions`. The default is `dataset.classes`.
    """
    predictions = Predictions(path, dataset_name, class_names or dataset.classes, is_labelled=True)
    matches = predictions.match_files([record["file_name"] for record in dataset.records], [])
    matched_names = set(matches.values())
    unknown_images = [name for name, boxes in predictions.boxes.items() if boxes]
    unknown_images = [name for name in unknown_images if name not in matched_names]
    class_ids = {name: class_id for class_id, name in enumerate(dataset.classes)}

    detections = []
    unknown_classes = set()
    for record in dataset.records:
        for prediction in predictions.boxes.get(matches.get(record["file_name"], ""), ()):
            class_name = predictions.classes[prediction.class_id]
            if class_name not in class_ids:
                unknown_classes.add(class_name)
                continue
            detection = {
                "image_id": record["image_id"],
                "category_id": class_ids[class_name],
                "bbox": list(prediction.box),
                "score": prediction.score,
            }
            if prediction.segmentation:
                _check_mask_size(path, prediction.segmentation, record)
                detection["segmentation"] = prediction.segmentation
            detections.append(detection)

    messages = []
    if unknown_images:
        messages.append(
            f"{path} has boxes in {len(unknown_images):,} images that are not scored in "
            f"{dataset_name}, such as {unknown_images[0]}."
        )
    if unknown_classes:
        messages.append(
            f"{path} has the classes {sorted(unknown_classes)}, but those of {dataset_name} are "
            f"{dataset.classes}."
        )
    if messages and not detections:
        raise SetupError(f"{' '.join(messages)} No box is left to score. Make the names agree.")
    for message in messages:
        logger.warning("%s Those boxes are skipped.", message)
    return detections


def _check_mask_size(path: str, segmentation: Any, record: Record) -> None:
    image_size = [record.get("height"), record.get("width")]
    if isinstance(segmentation, dict) and all(image_size):
        mask_size = segmentation.get("size")
        if mask_size != image_size:
            raise SetupError(
                f"{path} has a mask of size {mask_size} in {record['file_name']}, whose height "
                f"and width are {image_size}. Save the masks at the size of the image."
            )
