"""The survey's scale estimate, its stored form and its description."""

import math

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.structures import Boxes, Instances

from da_det import Detector, add_da_config
from da_det.domain_shift.description import describe_survey
from da_det.domain_shift.estimation import compute_shift, measure_domain
from da_det.domain_shift.types import Shift, Survey

IMAGE_SIZE = 100


class ScriptedDetector(Detector):
    """Finds boxes whose side is `side` percent of the image's, most confidently at `best_zoom`."""

    def __init__(self, best_zoom, side, boxes_per_image):
        cfg = get_cfg()
        add_da_config(cfg)
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = 1
        super().__init__(torch.nn.Linear(1, 1).eval(), cfg)
        self.best_zoom = best_zoom
        self.side = side
        self.boxes_per_image = boxes_per_image

    def detect(self, batch):
        size = batch[0]["image"].shape[1]
        logit = 9 - 4 * abs(math.log2(size / IMAGE_SIZE / self.best_zoom))
        box = torch.tensor([0, 0, self.side, self.side]) * size / 100
        instances = Instances(
            (size, size),
            pred_boxes=Boxes(box.repeat(self.boxes_per_image, 1)),
            scores=torch.full((self.boxes_per_image,), logit).sigmoid(),
            pred_classes=torch.zeros(self.boxes_per_image).long(),
        )
        return [instances] * len(batch)


@pytest.mark.parametrize(
    ("best_zoom", "side", "boxes_per_image", "expected"),
    [
        (0.5, 40, 3, 2),  # both estimates say larger
        (0.5, 20, 3, 1),  # a noisy target whose objects have the source's size
        (0.5, 10, 3, 1),  # the estimates contradict each other
        (0.5, 20, 1, 2),  # too few boxes for their sizes to count
        (2, 20, 3, 0.5),  # small objects that are drawn too large
        (2, 8, 3, 0.4),
        (1, 10, 3, 1),  # box sizes alone are no shift
    ],
)
def test_box_sizes_only_lower_a_scale_shift(best_zoom, side, boxes_per_image, expected):
    images = [{"image": torch.zeros(3, IMAGE_SIZE, IMAGE_SIZE)}] * 10
    source = measure_domain(ScriptedDetector(1, 20, 3), images)
    target = measure_domain(ScriptedDetector(best_zoom, side, boxes_per_image), images)
    shift = compute_shift(source, target)
    assert [shift.scale, shift.get_class_scale(0)] == pytest.approx([expected] * 2, rel=0.02)


def test_survey_keeps_the_stored_keys_of_release_0_4_0():
    shift = {"scale": 0.5, "class_scales": [None], "objects": [2.0], "look_gaps": {"tint": 1.0}}
    stored = {
        "shifts": [shift],
        "source_objects": [3.0],
        "source_labels": 4.0,
        "small_object": 9.0,
        "missing_classes": [0],
    }
    removed_keys = {"taught_classes": [0], "shifts": [shift | {"best_zoom": 2.0}]}
    survey = Survey.from_dict(stored | removed_keys)
    assert (survey.small_object_size, survey.shifts[0].detections_per_image) == (9, [2])
    assert survey.to_dict() == stored


def test_description_names_each_of_several_targets():
    shifts = [Shift(0.5, [0.5], [2.0]), Shift(appearance_z_scores={"brightness": -2.0})]
    description = describe_survey(Survey(shifts), ["car"], ["drone", "night"])
    assert list(description) == ["Scale (drone)", "Objects (drone)", "Look (night)"]
    assert "smaller, about 0.5 times" in description["Scale (drone)"]
    assert description["Look (night)"] == "the target's images are darker"
    assert list(describe_survey(Survey(shifts[1:]), ["car"], ["night"])) == ["Look"]


class RecordingDetector(ScriptedDetector):
    """Records the input sizes. An image's pixel value is added to log2 of its best zoom."""

    def __init__(self, best_zoom):
        super().__init__(best_zoom, side=20, boxes_per_image=2)
        self.central_zoom = best_zoom
        self.input_sizes = []

    def detect(self, batch):
        results = []
        for image in batch:
            self.input_sizes.append(image["image"].shape[1])
            self.best_zoom = self.central_zoom * 2 ** image["image"].mean().item()
            results += super().detect([image])
        return results


def make_images(offsets):
    return [{"image": torch.full((3, IMAGE_SIZE, IMAGE_SIZE), float(x))} for x in offsets]


def test_precise_estimate_uses_24_images_and_no_zoom_beyond_the_peak():
    detector = RecordingDetector(best_zoom=1)
    statistics = measure_domain(detector, make_images([0] * 48))
    assert statistics.best_zoom == pytest.approx(1, rel=0.01)
    assert statistics.detections_per_image == [2]
    assert (max(detector.input_sizes), detector.input_sizes.count(IMAGE_SIZE)) == (141, 24)


def test_imprecise_estimate_uses_all_images():
    detector = RecordingDetector(best_zoom=0.5)
    offsets = [0, 0, 0, 1, 1, 1, *[0.5 + 8 * (index % 2) - 4 for index in range(42)]]
    measure_domain(detector, make_images(offsets))
    assert detector.input_sizes.count(IMAGE_SIZE) == 48


@pytest.mark.parametrize(("best_zoom", "max_size"), [(2**0.5, 200), (2, 283), (2**1.5, 283)])
def test_zoom_increases_until_the_confidence_falls(best_zoom, max_size):
    detector = RecordingDetector(best_zoom)
    statistics = measure_domain(detector, make_images([0] * 30))
    assert statistics.best_zoom == pytest.approx(best_zoom, rel=0.02)
    assert max(detector.input_sizes) == max_size
