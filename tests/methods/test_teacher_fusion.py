"""Calibration, reliability and label fusion, which all precomputed teachers share."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from detectron2.structures import BitMasks, Instances
from helpers import make_batch, make_detections, make_mapped_record, make_tiny_config
from torch.testing import assert_close

from da_det.detectors.rcnn import RCNN
from da_det.methods.outside_teacher import OutsideTeacher
from da_det.methods.teacher_fusion.calibration import TeacherCalibration, discount_uncalibrated
from da_det.methods.teacher_fusion.fusion import compute_consensus, fuse_detections
from da_det.methods.teacher_fusion.method import RELIABILITY_KEY
from da_det.methods.teacher_fusion.reliability import DetectionPair, estimate_reliability
from da_det.models.adaptive_model import make_method_factory
from da_det.models.meta_arch import DomainAdaptiveRCNN
from da_det.structures import (
    PSEUDO_LABEL_THRESHOLD,
    TEACHER_DETECTIONS_KEY,
    BoxTable,
    DetectorOutputSpec,
    ForwardPass,
)

EMPTY = BoxTable.from_rows([])
BOX = [10, 10, 40, 40]


def make_objects(num_images=200):
    """Return four objects in each image, two of each class."""
    rows = [
        [image, index % 2, 1, index / 4, 0.1, index / 4 + 0.2, 0.5]
        for image in range(num_images)
        for index in range(4)
    ]
    return BoxTable.from_rows(rows)


def set_scores(table, score):
    return replace(table, score=torch.full_like(table.score, score))


def swap_classes(table):
    return replace(table, label=1 - table.label)


def randomize_boxes(table):
    corners = 0.8 * torch.rand(len(table), 2)
    return replace(table, boxes=torch.cat([corners, corners + 0.2], 1))


def attach_detections(record, detections):
    return record | {TEACHER_DETECTIONS_KEY: detections, RELIABILITY_KEY: [1.0, 1.0, 0.0]}


def make_box(score, class_id=0, box=BOX):
    """Return one detection, or none for a score of 0."""
    detections = make_detections([box], [float(score)], [class_id])
    return detections[detections.scores > 0]


def test_calibration_corrects_overconfidence_and_box_bias():
    ground_truth = make_objects(1000)
    probabilities = torch.rand(len(ground_truth)) * 0.9 + 0.05
    is_wrong = torch.rand(len(ground_truth)) > probabilities
    boxes = ground_truth.boxes + torch.tensor([0, -0.04, 0.02, 0])
    boxes += is_wrong[:, None] * torch.tensor([0, 0.45, 0, 0.45])
    teacher = replace(ground_truth, boxes=boxes, score=(2 * probabilities.logit() + 1).sigmoid())

    corrected = TeacherCalibration.fit(teacher, ground_truth, 2).apply(teacher)
    assert_close(corrected.score, probabilities, atol=0.05, rtol=0)
    assert_close(corrected.boxes[~is_wrong], ground_truth.boxes[~is_wrong], atol=1e-5, rtol=0)
    uncalibrated = TeacherCalibration.fit(EMPTY, EMPTY, 2).apply(teacher)
    expected = replace(teacher, boxes=boxes.clamp(0, 1))
    assert_close(vars(uncalibrated), vars(expected), atol=1e-3, rtol=0)

    discounted = discount_uncalibrated(teacher, ground_truth[ground_truth.label == 0])
    thresholds = torch.where(teacher.label == 0, PSEUDO_LABEL_THRESHOLD, 0.5)
    assert torch.equal(discounted.score > PSEUDO_LABEL_THRESHOLD, teacher.score > thresholds)


def test_calibration_keeps_decision_boundary_and_does_not_sharpen_scores():
    ground_truth = make_objects(1000)
    scores = 0.3 + 0.6 * torch.rand(len(ground_truth))
    is_wrong = scores < 0.6
    boxes = ground_truth.boxes + is_wrong[:, None] * torch.tensor([0, 0.45, 0, 0.45])
    teacher = replace(ground_truth, boxes=boxes, score=scores)
    actual = TeacherCalibration.fit(teacher, ground_truth, 2).apply(teacher).score
    expected = (scores.logit() - torch.tensor(0.6).logit()).sigmoid()
    assert_close(actual, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("is_perfect_on_source", [False, True])
@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (lambda table: table, [1, 1]),
        (lambda table: table[table.image % 3 > 0], [1, 1]),
        (swap_classes, [0, 0]),
        (randomize_boxes, [0, 0]),
        (lambda table: table[table.label == 1], [0, 1]),
    ],
    ids=["better", "other misses", "swapped", "random", "missing class"],
)
def test_reliability_follows_agreement_on_target(corrupt, expected, is_perfect_on_source):
    objects = make_objects()
    source = objects if is_perfect_on_source else EMPTY
    target = DetectionPair(corrupt(objects), objects[objects.image < 120])
    assert (
        estimate_reliability(target, DetectionPair(source, source), source, 2).tolist() == expected
    )


def test_teacher_that_merges_two_classes_is_unreliable_for_both():
    objects = make_objects()
    target = DetectionPair(replace(objects, label=0 * objects.label), objects)
    assert estimate_reliability(target, DetectionPair(EMPTY, EMPTY), EMPTY, 2).tolist() == [0, 0]


def test_mean_teacher_keeps_object_of_class_that_teacher_lacks():
    ema = make_box(0.6, class_id=1)
    labels, _ = fuse_detections(make_box(0.99), ema, torch.tensor([1.0, 0.0]))
    assert labels.gt_classes.tolist() == [1]


def test_source_decides_reliability_if_initial_model_finds_nothing():
    objects = make_objects()
    target = DetectionPair(objects, set_scores(randomize_boxes(objects), 0.1))
    for teacher, expected in ((objects, 1), (swap_classes(objects), 0)):
        actual = estimate_reliability(target, DetectionPair(teacher, objects), objects, 2)
        assert actual.tolist() == pytest.approx([expected] * 2, abs=0.2)


def test_unsure_initial_model_cannot_discredit_teacher():
    objects = make_objects()
    target = DetectionPair(objects, set_scores(swap_classes(objects), 0.15))
    assert estimate_reliability(target, DetectionPair(objects, objects), objects, 2).min() == 1


def test_unconfirmed_boxes_of_low_precision_teacher_are_not_labels():
    objects = make_objects()
    false_positives = replace(objects, boxes=objects.boxes + torch.tensor([0, 0.45, 0, 0.45]))
    teacher = set_scores(BoxTable.cat([objects, false_positives]), 0.9)
    score = TeacherCalibration.fit(teacher, objects, 2).apply(teacher).score[0]
    assert len(fuse_detections(make_box(score), make_box(0), torch.ones(1))[0]) == 0
    assert len(fuse_detections(make_box(score), make_box(0.9), torch.ones(1))[0]) == 1


@pytest.mark.parametrize(
    ("teacher_score", "ema_score", "reliability", "expected"),
    [
        (0.35, 0.5, 1, "label"),
        (0.6, 0, 1, "label"),
        (0.4, 0, 1, "ignored"),
        (1 / 3, 0.99, 1, "ignored"),
        (0.2, 0.99, 1, "background"),
        (0, 0.99, 1, "background"),
        (0, 0, 1, "background"),
        (0.9, 0, 0.3, "ignored"),
        (0, 0.6, 0, "label"),
        (0, 0.4, 0, "background"),
    ],
)
def test_mean_teacher_confirms_boxes_and_adds_none_in_reliable_class(
    teacher_score, ema_score, reliability, expected
):
    labels, ignore_boxes = fuse_detections(
        make_box(teacher_score), make_box(ema_score), torch.tensor([float(reliability)])
    )
    assert (len(labels), len(ignore_boxes)) == (expected == "label", expected == "ignored")


def test_matched_boxes_are_averaged_by_weighted_score():
    ema = make_box(0.8, box=[14, 10, 44, 40])
    labels, _ = fuse_detections(make_box(0.4), ema, torch.ones(1))  # 2/3 x 0.4 = 1/3 x 0.8
    assert_close(labels.gt_boxes.tensor, torch.tensor([[12.0, 10, 42, 40]]))


def test_consensus_weights_each_box_by_the_models_that_report_it():
    teacher = BoxTable.from_rows([[0, 0, 0.6, 0, 0, 0.4, 0.4], [2, 0, 0.9, 0, 0, 0.4, 0.4]])
    student = BoxTable.from_rows(
        [[0, 0, 0.6, 0.06, 0, 0.46, 0.4], [0, 1, 0.8, 0, 0, 0.4, 0.4], [1, 0, 0.9, 0, 0, 0.4, 0.4]]
    )
    expected = BoxTable.from_rows(
        [
            [0, 0, 0.6, 0.02, 0, 0.42, 0.4],
            [0, 1, 0.8, 0, 0, 0.4, 0.4],  # the teacher has no weight in this class
            [1, 0, 0.3, 0, 0, 0.4, 0.4],
            [2, 0, 0.6, 0, 0, 0.4, 0.4],
        ]
    )
    actual = compute_consensus(teacher, student, torch.tensor([1.0, 0.0]))
    assert_close(vars(actual), vars(expected))
    assert len(compute_consensus(EMPTY, EMPTY, torch.ones(2))) == 0


def test_object_with_conflicting_classes_gets_one_label():
    labels, _ = fuse_detections(
        Instances.cat([make_box(0.8, class_id=1), make_box(0.6)]), make_box(0), torch.ones(2)
    )
    assert labels.gt_classes.tolist() == [1]


def test_fused_labels_replace_those_of_mean_teacher(monkeypatch, storage):
    boxes = [[12 * index, 10, 12 * index + 10, 30] for index in range(4)]
    teacher = make_detections(boxes[:3], [0.9, 0.4, 0.4], [0, 0, 0])
    ema = make_detections(boxes[2:], [0.4, 0.6], [0, 2])
    calls = []

    def record_labels(_detector, _forward_pass, labels, _ignore_boxes):
        calls.append(labels)
        return {}

    monkeypatch.setattr(RCNN, "read_boxes", lambda *_: [ema])
    monkeypatch.setattr(RCNN, "pseudo_losses", record_labels)
    methods = [
        make_method_factory("mean_teacher", run_steps=1, flip=False),
        make_method_factory("outside_teacher", zoom=1.0),
    ]
    model = DomainAdaptiveRCNN(make_tiny_config("fpn"), methods=methods, speedups=False)
    model.prepare()
    source, target = make_batch()
    model([source, attach_detections(target, teacher)])
    ((labels,),) = calls
    assert sorted(labels.gt_boxes.tensor.tolist()) == [boxes[0], boxes[2], boxes[3]]


def attach_to_detector(method, **attributes):
    """Give `method` an owner whose detector has only `attributes`."""
    method.owner = torch.nn.Identity()
    vars(method.owner).update(detector=SimpleNamespace(**attributes), methods={})
    method.set_owner(method.owner)
    return method


@pytest.mark.parametrize("supports_ignore_boxes", [True, False])
def test_unsure_objects_are_erased_if_the_loss_would_make_them_negatives(supports_ignore_boxes):
    record = make_mapped_record(domain=1)
    record["image"] = torch.rand(record["image"].shape)
    detections = make_detections([[10, 10, 30, 30], [25, 10, 45, 30]], [0.9, 0.3], [0, 0])
    method = attach_to_detector(
        OutsideTeacher(zoom=1.0), supports_ignore_boxes=supports_ignore_boxes
    )
    (actual,) = method.change_batch([attach_detections(record, detections)])
    expected = record["image"].clone()
    if not supports_ignore_boxes:
        expected[:, 10:30, 30:45] = record["image"].mean((1, 2), keepdim=True)
    assert_close(actual["image"], expected)


def test_labels_follow_student_transform(storage):
    record = make_mapped_record(domain=1)
    record["image"].zero_()[:, 24:40, 40:56] = 255
    record = attach_detections(record, make_detections([[40, 24, 56, 40]], [0.6], [0]))
    method = attach_to_detector(OutsideTeacher(), supports_ignore_boxes=True)
    widths = []
    for _ in range(20):
        batch = method.change_batch([record])
        forward_pass = ForwardPass.from_batch(batch, DetectorOutputSpec(), torch.device("cpu"))
        (labels,) = method.get_pseudo_labels(forward_pass).instances
        expected = BitMasks(batch[0]["image"][:1] > 127).get_bounding_boxes().tensor
        assert_close(labels.gt_boxes.tensor, expected, atol=1, rtol=0)
        widths.append(expected[0, 2] - expected[0, 0])
    assert 11 <= min(widths) < 14
    assert 19 < max(widths) <= 24
