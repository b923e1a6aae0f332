"""Checking the order of a model's class names against labels, since Detectron2 stores no names."""

import shlex
from dataclasses import replace

import numpy as np
import torch

from da_det.detectors import Detector, build_mapper
from da_det.errors import SetupError
from da_det.evaluation.disagreement import find_best_matches
from da_det.evaluation.inference import (
    build_ground_truth_table,
    iter_rank_inputs,
    run_inference,
    sample_records,
)
from da_det.evaluation.matching import Matches
from da_det.models.checkpoint import read_checkpoint
from da_det.structures import BoxTable, Record
from da_det.utils.class_flag import format_class_names

_MIN_SAMPLE_SIZE = 30
_PILOT_IMAGES_PER_CLASS = 3
_MIN_PILOT_VOTES = 1.5  # the score sum of a class's correct detections: two boxes or more
# Another order must multiply the AP50 of the classes that it moves by this, and add the margin.
_MIN_AP50_RATIO = 1.25
_MIN_AP50_MARGIN = 5


def check_class_order(detector: Detector, dataset_name: str, records: list[Record]) -> None:
    """Raise `SetupError` if another order of the class names scores a far higher AP50.

    Args:
        detector: in evaluation mode. If its checkpoint stores class names, nothing is checked.
        dataset_name: for the error message.
        records: labelled images, with class ids in the order of `detector.classes`.
    """
    cfg = detector.cfg
    class_names = detector.classes
    if len(class_names) < 2 or read_checkpoint(cfg.MODEL.WEIGHTS).get("classes"):
        return
    num_classes = len(class_names)
    sample_size = max(_MIN_SAMPLE_SIZE, 2 * num_classes)
    pilot_size = _PILOT_IMAGES_PER_CLASS * num_classes
    if 2 * pilot_size <= sample_size and _is_order_confirmed(detector, records, pilot_size):
        return
    detections, ground_truth, votes = _detect_in_sample(detector, records, sample_size)

    from scipy.optimize import linear_sum_assignment  # Slow to import, and rarely needed.

    order = linear_sum_assignment(votes, maximize=True)[1]

    reordered = replace(detections, label=torch.as_tensor(order)[detections.label])
    current_ap50 = Matches.from_tables(detections, ground_truth).compute_ap50()
    reordered_ap50 = Matches.from_tables(reordered, ground_truth).compute_ap50()
    moved_ids = [class_id for class_id in current_ap50 if order[class_id] != class_id]
    # If the model only confuses two classes, just one of them gains.
    num_improved = sum(reordered_ap50[k] > current_ap50[k] for k in moved_ids)
    required_ap50 = sum(_MIN_AP50_RATIO * current_ap50[k] + _MIN_AP50_MARGIN for k in moved_ids)
    if (
        2 * num_improved <= len(moved_ids)
        or sum(map(reordered_ap50.__getitem__, moved_ids)) <= required_ap50
    ):
        return
    scores = ", ".join(
        f"{class_names[k]} {current_ap50[k]:.0f} (then {reordered_ap50[k]:.0f})" for k in moved_ids
    )
    flag_value = format_class_names([class_names[class_id] for class_id in order])
    raise SetupError(
        f"{cfg.MODEL.WEIGHTS} does not order its classes as {', '.join(class_names)}. Another "
        f"order scores a far higher AP50 on {dataset_name}: {scores}. If that is the model's, "
        f"pass --classes {shlex.quote(flag_value)}"
    )


def _is_order_confirmed(detector: Detector, records: list[Record], sample_size: int) -> bool:
    """Return whether, in a sample, each class is detected mostly on objects of that class."""
    _, _, votes = _detect_in_sample(detector, records, sample_size)
    correct_votes = votes.diagonal()
    return bool(((correct_votes >= _MIN_PILOT_VOTES) & (2 * correct_votes > votes.sum(1))).all())


def _detect_in_sample(
    detector: Detector, records: list[Record], sample_size: int
) -> tuple[BoxTable, BoxTable, np.ndarray]:
    """Return the detections, the ground truth and `_count_class_votes` of a sample of `records`."""
    num_classes = len(detector.classes)
    sample = _sample_each_class(records, num_classes, sample_size)
    detections = run_inference(detector, iter_rank_inputs(sample, build_mapper(detector.cfg)))
    ground_truth = build_ground_truth_table(sample)
    votes = _count_class_votes(detections, ground_truth, len(sample), num_classes)
    return detections, ground_truth, votes


def _sample_each_class(records: list[Record], num_classes: int, sample_size: int) -> list[Record]:
    records_by_class: list[list[Record]] = [[] for _ in range(num_classes)]
    for record in records:
        for class_id in {box["category_id"] for box in record["annotations"]}:
            records_by_class[class_id].append(record)
    sample = sample_records(records_by_class, sample_size)
    return list({id(record): record for record in sample}.values())


def _count_class_votes(
    detections: BoxTable, ground_truth: BoxTable, num_images: int, num_classes: int
) -> np.ndarray:
    """Return the (predicted class, true class) sums of the scores of detections on objects."""
    votes = 1e-3 * np.eye(num_classes)  # so that a class without votes keeps its index
    image_pairs = zip(
        detections.split_by_image(num_images), ground_truth.split_by_image(num_images), strict=True
    )
    for predicted, true in image_pairs:
        matches = find_best_matches(_remove_classes(predicted), _remove_classes(true), 0.5)
        matched = predicted[matches >= 0]
        true_labels = true.label[matches[matches >= 0]]
        np.add.at(votes, (matched.label.numpy(), true_labels.numpy()), matched.score.numpy())
    return votes


def _remove_classes(table: BoxTable) -> BoxTable:
    return replace(table, label=torch.zeros_like(table.label))
