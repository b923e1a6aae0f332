"""How the default methods respond to the domain-shift estimate."""

import pytest
import torch
from detectron2.structures import Boxes, Instances
from helpers import build_tiny_model, make_batch, make_mapped_record, make_tiny_config, run_training
from torch.testing import assert_close

from da_det.detectors.rcnn import RCNN
from da_det.domain_shift.types import Shift, Survey
from da_det.methods.copy_paste import CopyPaste
from da_det.methods.rescale import Rescale
from da_det.methods.restyle import Restyle

pytestmark = pytest.mark.usefixtures("storage")


def set_survey(method, survey):
    method.survey = survey
    return method


def make_square_record():
    """Return a black source image with one white, labelled 20 x 20 square."""
    record = make_mapped_record(boxes=[(40, 20, 60, 40)])
    record["instances"].remove("gt_masks")
    record["image"].zero_()[:, 20:40, 40:60] = 255
    return record


@pytest.mark.parametrize(
    ("scale", "small_size", "min_side", "max_side"),
    [(1.05, 0, 16, 25), (0.7, 0, 7.8, 22.4), (0.7, 20, 14, 22.4), (1.2, 0, 17.9, 36)],
)
def test_rescale_covers_source_and_target_sizes(scale, small_size, min_side, max_side):
    method = set_survey(Rescale(), Survey([Shift(scale)], small_object_size=small_size))
    records = method.change_batch([make_square_record()] * 300)
    sides = torch.cat([record["instances"].gt_boxes.area().sqrt() for record in records])
    assert sides.max() == pytest.approx(max_side, abs=1)
    assert sides.min() == pytest.approx(min_side, abs=1)


@pytest.mark.parametrize(("class_id", "expected"), [(0, 0.5**2), (1, 0.8**2)])
def test_rescale_uses_class_scale_if_known(class_id, expected):
    method = set_survey(Rescale(margin=1.0), Survey([Shift(0.8, [0.5, None])]))
    record = make_square_record()
    record["instances"].gt_classes.fill_(class_id)
    assert method.sample_factor_range(record)[0] == pytest.approx(expected)


def test_pasted_copies_are_smaller_labelled_and_behind_original():
    source = make_square_record()
    method = set_survey(CopyPaste(), Survey(source_labels_per_image=1.0, small_object_size=8.0))
    records = method.change_batch([source] * 9)
    for record in records:
        boxes = record["instances"].gt_boxes
        assert (record["image"][:, 20:40, 40:60] == 255).all()
        assert (boxes.area()[1:] < 400).all()
        unlabelled_pixels = record["image"].clone()
        for left, top, right, bottom in boxes.tensor.long():
            assert record["image"][:, top:bottom, left:right].mean() > 25
            unlabelled_pixels[:, top:bottom, left:right] = 0
        assert not unlabelled_pixels.any()
    assert sum(len(record["instances"]) for record in records) > 27
    assert len(source["instances"]) == 1


def test_dense_source_gets_no_copies():
    method = set_survey(CopyPaste(), Survey(source_labels_per_image=8.0, small_object_size=8.0))
    source = make_square_record()
    assert method.change_batch([source])[0] is source


@pytest.mark.parametrize(("z_score", "expected"), [(0.7, 0), (-0.875, 0.5), (1.5, 1)])
def test_a_shift_within_the_sampling_error_of_a_slight_one_has_no_weight(z_score, expected):
    shift = Shift(appearance_z_scores={"brightness": z_score, "contrast": 0.1})
    assert shift.appearance_shift == expected


def test_no_appearance_shift_disables_restyle_copies_and_pseudo_labels():
    shift = Shift(appearance_z_scores={"brightness": 0.3})
    survey = Survey([shift], source_labels_per_image=1.0, small_object_size=8.0)
    batch = [make_square_record(), make_mapped_record(domain=1)]
    for method in (Restyle(), CopyPaste()):
        assert set_survey(method, survey).change_batch(batch)[0] is batch[0]
    model = build_tiny_model(make_tiny_config("fpn"))
    assert "loss_target_cls" in model(batch)
    model.prepare(survey)
    assert not any("target" in name for name in model(batch))


@pytest.mark.parametrize(
    ("overrides", "regresses"),
    [((), False), (("DA.MEAN_TEACHER.REGRESS", True), True), (("DATASETS.TARGET", ["site"]), True)],
    ids=["default", "requested", "source-free"],
)
def test_pseudo_labels_train_box_regression_only_without_source(overrides, regresses):
    model = build_tiny_model(make_tiny_config("fpn", *overrides))
    model.prepare(Survey())
    losses = model(make_batch())
    assert "loss_target_cls" in losses
    assert ("loss_target_box_reg" in losses) == regresses
    assert ("loss_target_rpn_loc" in losses) == regresses


def run_source_free_pass(monkeypatch, survey, scores, num_images):
    """Return the teacher's input heights and the pseudo-labels, if it detects each centre."""
    input_heights = []
    pseudo_labels = []

    def detect_centres(_detector, forward_pass):
        detections = []
        for height, width in forward_pass.images.image_sizes:
            input_heights.append(height)
            boxes = torch.tensor([[width, height, 3 * width, 3 * height]] * len(scores)) / 4
            fields = {"scores": torch.tensor(scores), "pred_classes": torch.arange(len(scores))}
            detections.append(Instances((height, width), pred_boxes=Boxes(boxes), **fields))
        return detections

    def record_labels(_detector, _forward_pass, labels, _ignore_boxes):
        pseudo_labels.extend(labels)
        return {}

    monkeypatch.setattr(RCNN, "read_boxes", detect_centres)
    monkeypatch.setattr(RCNN, "pseudo_losses", record_labels)
    overrides = ["DA.MEAN_TEACHER.ZOOM", 1.0, "DA.MEAN_TEACHER.THRESHOLDS", (0.5, 0.8)]
    model = build_tiny_model(make_tiny_config("fpn", "DATASETS.TARGET", ["site"], *overrides))
    model.prepare(survey)
    model([make_mapped_record(domain=1)] * num_images)
    return input_heights, pseudo_labels


def test_source_free_teacher_input_is_resized_to_training_scale(monkeypatch):
    input_heights, (labels,) = run_source_free_pass(monkeypatch, Survey([Shift(0.5)]), [0.9], 1)
    assert input_heights == [128, 128]
    assert labels.gt_boxes.tensor.tolist() == [[24, 16, 72, 48]]


def test_source_free_weak_class_is_sampled_by_score(monkeypatch):
    _, labels = run_source_free_pass(monkeypatch, Survey(), [0.9, 0.3], 60)
    counts = torch.cat([instances.gt_classes for instances in labels]).bincount()
    assert counts[0] == 60
    assert 10 <= counts[1] <= 26


@pytest.mark.parametrize("architecture", ["fpn", "mask"])
def test_keep_classes_labels_only_missing_classes(architecture):
    model = build_tiny_model(make_tiny_config(architecture))
    model.roi_heads.box_predictor.cls_score.bias.data[:] = torch.tensor([0, 3.0, 3, 0])
    model.prepare(Survey(missing_classes=[2]))
    batch = make_batch()
    class_ids = model.methods["KeepClasses"].change_batch(batch)[0]["instances"].gt_classes
    assert class_ids[:2].tolist() == [0, 1]
    assert set(class_ids[2:].tolist()) == {2}
    assert all(loss.isfinite() for loss in model(batch).values())


def test_resume_restores_survey_and_initial_model(run_config, tmp_path):
    overrides = ["DA.CLASSES", ["disc", "square", "triangle"], "DA.CLASS_MAP", [["triangle", ""]]]
    overrides += ["DA.MEAN_TEACHER.MEMORY", 0.01, "DA.SELECTION.PERIOD", 0]
    expected = run_training(run_config(*overrides, "OUTPUT_DIR", str(tmp_path / "uninterrupted")))
    run_training(run_config(*overrides, "SOLVER.MAX_ITER", 2))
    resumed = run_training(run_config(*overrides), resume=True)
    assert resumed["survey"] == expected["survey"]
    assert expected["survey"]["missing_classes"] == [2]
    assert_close(resumed["training"], expected["training"], atol=0, rtol=0)


@pytest.mark.parametrize("speedups", [True, False])
def test_sync_bn_mask_head_trains_on_images_without_objects(speedups):
    cfg = make_tiny_config("mask", "MODEL.ROI_MASK_HEAD.NORM", "SyncBN", "DA.SPEEDUPS", speedups)
    model = build_tiny_model(cfg)
    sum(model([make_mapped_record(boxes=()), make_mapped_record(domain=1)]).values()).backward()
    assert all(value.isfinite().all() for value in model.state_dict().values())
