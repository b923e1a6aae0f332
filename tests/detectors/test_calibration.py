import families
import pytest
import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances
from fvcore.nn import sigmoid_focal_loss
from helpers import make_tiny_config
from torch.testing import assert_close

from da_det import Detector
from da_det.detectors.calibration import (
    ScoreCalibration,
    invert_background_weight,
    invert_focal_loss,
)
from da_det.evaluation.score_calibration import fit_score_calibration
from da_det.models.builder import build_model
from da_det.models.checkpoint import Checkpointer

SCORES = torch.linspace(0.001, 0.999, 5000)


class TableDetector(Detector):
    """Detects the rows (x, class, score) that the mapper has put into the image's first pixels."""

    def detect(self, batch):
        results = []
        for record in batch:
            left, classes, scores = record["image"][:, 0, :4]
            boxes = Boxes(torch.stack([left, 0 * left, left + 10, 0 * left + 10], 1))
            fields = {"pred_boxes": boxes, "scores": scores, "pred_classes": classes.long()}
            results.append(Instances((10, 100), **fields))
        return results


def draw_detections(record):
    """A score of 0.9 is correct in half of the images, and a score of 0.6 in a tenth."""
    index = record["image_id"]
    rows = [
        (0 if index % 2 == 0 else 40, 0, 0.9),
        (20 if index % 10 == 0 else 60, 0, 0.6),
        (80, 1, 0.9),  # of a class that the source does not annotate
        (80, 2, 0.6),
    ]
    image = torch.zeros(3, 10, 100)
    image[:, 0, :4] = torch.tensor(rows).T
    return record | {"image": image}


@pytest.fixture
def records():
    annotations = [
        {"bbox": [left, 0, left + 10, 10], "bbox_mode": 0, "category_id": 0} for left in (0, 20)
    ]
    image = {"height": 10, "width": 100, "annotations": annotations}
    return [image | {"image_id": index, "file_name": f"{index}.png"} for index in range(100)]


@pytest.fixture
def detector():
    detector = TableDetector(torch.nn.Linear(1, 1), make_tiny_config("fpn"))
    detector.is_trained = True
    return detector


@pytest.mark.parametrize(("slope", "intercept"), [(1.0, -2.3), (2.5, 1.0)])
def test_fitting_recovers_the_map_that_generated_the_outcomes(slope, intercept):
    scores = SCORES.repeat(4)
    expected = (slope * scores.logit() + intercept).sigmoid()
    calibration = ScoreCalibration()
    assert calibration.fit(scores, torch.rand(len(scores)) < expected)
    assert_close(calibration(scores), expected, atol=0.02, rtol=0)


def test_separable_outcomes_give_finite_coefficients():
    scores = torch.tensor([0.2] * 18 + [0.8] * 18)
    calibration = ScoreCalibration()
    assert calibration.fit(scores, scores > 0.5)
    assert calibration(scores[[0, -1]]).tolist() == pytest.approx([1 / 20, 19 / 20], abs=1e-3)


@pytest.mark.parametrize(
    ("scores", "is_true_positive"),
    [
        (SCORES[:0], SCORES[:0] > 0),
        (SCORES, SCORES > 0.998),  # too few true positives
        (SCORES, SCORES < 0.5),  # a decreasing map
        (torch.full_like(SCORES, 0.5), SCORES > 0.5),
    ],
)
def test_uninformative_outcomes_leave_it_unfitted(scores, is_true_positive):
    calibration = ScoreCalibration()
    assert not calibration.fit(scores, is_true_positive)
    assert calibration.state_dict() == {}


def test_calibrated_scores_are_the_measured_precision_in_teacher_copies_too(detector, records):
    teacher = detector.make_frozen_copy()
    fit_score_calibration(detector, records, draw_detections)
    assert detector.model.training
    batch = [draw_detections(records[0])]
    for model in (detector, teacher):
        (detections,) = model.predict_low_confidence(batch)
        assert detections.scores.tolist() == pytest.approx([0.5, 0.5, 0.1, 0.1], abs=0.02)
    assert detector.predict(batch)[0].scores.tolist() == pytest.approx([0.9, 0.9, 0.6, 0.6])


def test_the_formula_applies_without_source_images(detector):
    detector.focal_loss = (0.25, 2.0)
    fit_score_calibration(detector, [], draw_detections)
    assert detector.calibrate_scores(torch.tensor(0.5)).item() == pytest.approx(0.75)


def test_an_rcnn_keeps_its_scores(records, tmp_path):
    detector = families.build_detector("rcnn", tmp_path / "model")
    fit_score_calibration(detector, records, lambda _: pytest.fail("An image was read."))
    assert torch.equal(detector.calibrate_scores(SCORES), SCORES)


def test_a_checkpoint_restores_the_calibration(tmp_path):
    cfg = families.build_detector("dense", tmp_path / "model").cfg
    model = build_model(cfg)
    model.detector.calibration.load_state_dict({"slope": 2.0, "intercept": -1.0})
    Checkpointer(model, str(tmp_path)).save("calibrated")
    restored = build_model(cfg)
    Checkpointer(restored).load(str(tmp_path / "calibrated.pth"))
    assert_close(restored.detector.calibrate_scores(SCORES), (2 * SCORES.logit() - 1).sigmoid())


@pytest.mark.parametrize("probability", [0.05, 0.3, 0.5, 0.9])
def test_the_formulas_invert_the_score_that_minimises_each_loss(probability):
    def find_best_score(positive_loss, negative_loss):
        return SCORES[(probability * positive_loss + (1 - probability) * negative_loss).argmin()]

    logits = SCORES.logit()
    focal_score = find_best_score(
        sigmoid_focal_loss(logits, torch.ones_like(logits), 0.25, 2),
        sigmoid_focal_loss(logits, torch.zeros_like(logits), 0.25, 2),
    )
    assert invert_focal_loss(focal_score, 0.25, 2).item() == pytest.approx(probability, abs=0.005)
    weighted_score = find_best_score(-F.logsigmoid(logits), -0.1 * F.logsigmoid(-logits))
    actual = invert_background_weight(weighted_score, 0.1).item()
    assert actual == pytest.approx(probability, abs=0.005)
