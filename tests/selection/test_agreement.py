"""The validators other than SND, and their input."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.structures import Boxes, BoxMode, Instances

from da_det import VALIDATORS, Detector, add_da_config
from da_det.data.domain_data import DomainData, TargetDomain
from da_det.domain_shift.types import Shift, Survey
from da_det.evaluation.matching import Matches
from da_det.selection.scores import score_model
from da_det.selection.validation_set import TargetSample, ValidationSet
from da_det.selection.validators import TargetOutputs
from da_det.selection.validators.agreement import compute_agreement
from da_det.structures import BoxTable

TOP_LEFT = [0.1, 0.1, 0.4, 0.4]
BOTTOM_RIGHT = [0.6, 0.6, 0.9, 0.9]
ANNOTATION = {"bbox": [12, 8, 48, 24], "bbox_mode": BoxMode.XYXY_ABS, "category_id": 0}
SOURCE_RECORD = {"width": 96, "height": 64, "annotations": [ANNOTATION]}


def build_table(*rows):
    return BoxTable.from_rows([[image, 0, score, *box] for image, score, box in rows])


def build_config():
    cfg = get_cfg()
    add_da_config(cfg)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 1
    return cfg


def map_rectangle(record):
    pixels = torch.zeros(3, 64, 96)
    pixels[:, 8:24, 12:48] = 255
    return {"image": pixels}


class RectangleDetector(Detector):
    """Finds the bright rectangle `num_boxes` times, and records each input."""

    def __init__(self, num_boxes=1):
        super().__init__(torch.nn.Linear(1, 1).eval(), build_config())
        self.num_boxes = num_boxes
        self.inputs = []

    def detect(self, batch):
        return [self.detect_rectangle(image["image"]) for image in batch]

    def detect_rectangle(self, pixels):
        self.inputs.append(pixels)
        grey = pixels.float().sum(0)
        rows, columns = (grey >= (grey.min() + grey.max()) / 2).nonzero().T
        box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        return Instances(
            grey.shape,
            pred_boxes=Boxes(box.repeat(self.num_boxes, 1)),
            scores=torch.full((self.num_boxes,), 0.75),
            pred_classes=torch.zeros(self.num_boxes).long(),
        )


def build_validation_set(**fields):
    return ValidationSet((TargetSample("site", [{}] * 3),), map_rectangle, **fields)


def test_agreement_follows_its_formula():
    ground_truth = build_table((0, 1, TOP_LEFT), (1, 1, TOP_LEFT))
    restyled = build_table((0, 0.9, TOP_LEFT), (0, 0.6, BOTTOM_RIGHT), (1, 0.4, TOP_LEFT))
    # The third detection is not confirmed, and the fourth is not among the best three.
    detections = build_table(
        (0, 0.9, TOP_LEFT), (1, 0.5, TOP_LEFT), (2, 0.3, TOP_LEFT), (0, 0.2, BOTTOM_RIGHT)
    )
    reference = build_table((0, 0.8, TOP_LEFT), (1, 0.8, TOP_LEFT), (0, 0.8, BOTTOM_RIGHT))
    counts = torch.tensor([3])
    matches = Matches.from_tables(restyled, ground_truth)
    ap50 = 100 * (51 + 50 * 2 / 3) / 101
    expected = np.array([math.sqrt(ap50 * 100 * 2 / 3)])
    assert compute_agreement(detections, reference, counts, matches) == pytest.approx(expected)
    assert compute_agreement(detections, reference, counts, None) == pytest.approx(100 * 2 / 3)
    overconfident = replace(detections, score=detections.score**0.05)
    assert compute_agreement(overconfident, reference, counts, matches) == pytest.approx(expected)


@pytest.mark.parametrize("allows_flip", [True, False])
def test_enlarged_detections_are_mapped_back_to_the_original_image(allows_flip):
    detector = RectangleDetector()
    outputs = TargetOutputs(detector, build_validation_set(allows_flip=allows_flip))
    for table in (outputs.found, outputs.enlarged_detections):
        assert table.image.tolist() == [0, 1, 2]
        assert table.boxes[0].tolist() == pytest.approx([1 / 8, 1 / 8, 1 / 2, 3 / 8], abs=0.01)
    assert bool(detector.inputs[-1][:, :, -30:].any()) == allows_flip


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_baseline_provides_the_reference_detections_under_a_scale_shift(scale):
    baseline_detections = build_table((0, 0.9, TOP_LEFT))
    validation_set = build_validation_set(survey=Survey([Shift(scale)]))
    outputs = TargetOutputs(
        RectangleDetector(), validation_set, baseline_detections=baseline_detections
    )
    expected = outputs.enlarged_detections if scale == 1 else baseline_detections
    assert outputs.reference_detections is expected


@pytest.mark.parametrize(("num_boxes", "expected"), [(0, 3), (8, 18)])
def test_expected_counts_allow_a_denser_target_than_the_source(num_boxes, expected):
    validation_set = build_validation_set(source=[SOURCE_RECORD])
    outputs = TargetOutputs(RectangleDetector(num_boxes), validation_set)
    assert outputs.expected_counts.tolist() == [expected]


def test_restyling_is_independent_of_the_mappers_normalisation():
    def restyle(normalize):
        def map_noise(record):
            generator = torch.Generator().manual_seed(len(record["file_name"]))
            pixels = torch.randint(20 * len(record["file_name"]), (3, 64, 96), generator=generator)
            pixels[:, 0, :2] = torch.tensor([0, 255])
            return {"image": normalize(pixels.byte())}

        targets = (TargetSample("site", [{"file_name": "dark"}]),)
        source = [SOURCE_RECORD | {"file_name": "much brighter"}]
        detector = RectangleDetector()
        assert TargetOutputs(
            detector, ValidationSet(targets, map_noise, source)
        ).restyled_detections
        return detector.inputs[-1]

    expected = (restyle(lambda pixels: pixels) - 128) / 64
    actual = restyle(lambda pixels: (pixels - 128.0) / 64)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_targets_of_unequal_size_keep_their_own_sample_and_scale():
    targets = [TargetDomain("small", "", [{}] * 10), TargetDomain("large", "", [{}] * 1000)]
    data = DomainData(source_holdout=[SOURCE_RECORD] * 30, targets=targets)
    survey = Survey([Shift(0.5), Shift(2.0)])
    validation_set = ValidationSet.from_domain_data(build_config(), data, survey, map_rectangle)
    assert [record["domain"] for record in validation_set.records] == [1] * 10 + [2] * 50
    for target_index, expected_height in enumerate([32, 128]):
        detector = RectangleDetector()
        assert len(TargetOutputs(detector, validation_set, target_index).restyled_detections) == 30
        assert {pixels.shape[1] for pixels in detector.inputs[-30:]} == {expected_height}


def test_unshifted_targets_share_one_pass_over_the_source():
    shift = Shift(appearance_z_scores={"brightness": 0.1})
    targets = (TargetSample("first", [{}] * 3), TargetSample("second", [{}] * 3))
    validation_set = ValidationSet(
        targets, map_rectangle, [SOURCE_RECORD] * 5, survey=Survey([shift, shift])
    )
    detector = RectangleDetector()
    scores = score_model(detector, validation_set)
    assert len(detector.inputs) == 2 * (3 + 3) + 5
    assert scores.compute_restyled_ap50() == {0: 100}
    assert scores.detections.image.tolist() == list(range(6))


def test_reference_validators_follow_their_formulas():
    ground_truth = build_table(*((index, 1, TOP_LEFT) for index in range(40)))
    features = torch.arange(40.0)[:, None]
    outputs = SimpleNamespace(
        probabilities=torch.tensor([[0.5, 0.5], [1.0, 0.0]]),
        source=SimpleNamespace(detections=ground_truth[:20], features=features),
        source_truth=ground_truth,
    )
    assert VALIDATORS["c_ent"](outputs) == pytest.approx(-math.log(2) / 2)
    assert VALIDATORS["source_risk"](outputs) == pytest.approx(100 * 51 / 101)
    # DEV's risk is the error on the source images that resemble the target.
    risks = []
    for target_features in (features[:20], features, features[20:]):
        outputs.features = target_features
        risks.append(-VALIDATORS["dev"](outputs))
    assert risks == pytest.approx([0, 0.5, 1], abs=0.15)
