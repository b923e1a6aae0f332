import pickle

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import hooks
from detectron2.structures import Boxes
from helpers import (
    ARCHITECTURES,
    build_model_pair,
    build_tiny_model,
    call_with_seed,
    make_batch,
    make_detections,
    make_mapped_record,
    make_tiny_config,
    read_metrics,
    run_training,
)
from torch.testing import assert_close

from da_det import DomainAdaptiveRCNN, SetupError, add_da_config
from da_det.data.batches import strong_augmentation
from da_det.detectors.rcnn import RCNN
from da_det.detectors.rcnn.distillation import compute_distillation_losses
from da_det.engine import run
from da_det.layers.box_ops import average_with_flipped
from da_det.methods.thresholds import AdaptiveThresholds

pytestmark = pytest.mark.usefixtures("storage")
WEIGHT_KEY = "roi_heads.box_predictor.cls_score.weight"


def make_overrides(**options):
    overrides = ["DA.METHODS", ["mean_teacher"]]
    for name, value in options.items():
        overrides += [f"DA.MEAN_TEACHER.{name.upper()}", value]
    return overrides


def build_student(*overrides, architecture="fpn", **options):
    return build_tiny_model(make_tiny_config(architecture, *make_overrides(**options), *overrides))


def test_saved_model_is_cumulative_mean_then_ema_of_student(run_config):
    cfg = run_config(*make_overrides(burn_in=0.5, memory=0.5), "SOLVER.MAX_ITER", 6)
    student_weights = []

    def record_weights(trainer):
        student_weights.append(trainer.model.state_dict()[WEIGHT_KEY].clone())

    run.train(cfg, hooks=[hooks.CallbackHook(after_step=record_weights)])
    expected = sum(student_weights[:3]) / 3
    for weight in student_weights[3:]:
        expected = 2 / 3 * expected + 1 / 3 * weight
    checkpoint = torch.load(f"{cfg.OUTPUT_DIR}/model_final.pth")
    assert_close(checkpoint["model"][WEIGHT_KEY], expected, atol=1e-7, rtol=0)
    assert torch.equal(checkpoint["training"][WEIGHT_KEY], student_weights[-1])
    assert not torch.allclose(expected, student_weights[-1], atol=1e-6)
    logged = read_metrics(cfg)[-1].keys()
    assert {"pseudo_labels/disc", "threshold/square", "loss_target_cls"} <= logged


@pytest.mark.parametrize("restart", [False, True])
def test_burn_in_omits_target_losses_and_restart_copies_teacher(restart):
    model = build_student("SOLVER.MAX_ITER", 4, burn_in=0.5, memory=1.0, restart=restart)
    for _ in range(2):
        assert not any("target" in name for name in model(make_batch()))
        model.state_dict()[WEIGHT_KEY].normal_(0, 0.01)
        model.after_step()
    assert "loss_target_cls" in model(make_batch())
    teacher_weights = model.methods["MeanTeacher"].evaluation_weights()
    assert torch.equal(teacher_weights[WEIGHT_KEY], model.state_dict()[WEIGHT_KEY]) == restart


def test_thresholds_are_clamped_score_weighted_means_per_class_and_domain():
    thresholds = AdaptiveThresholds(num_domains=3, num_classes=3, bounds=(0.5, 0.8))
    detections = [
        make_detections([[0, 0, 1, 1]] * 4, [0.9, 0.3, 0.2, 0.99], [0, 0, 1, 2]),
        make_detections([[0, 0, 1, 1]], [0.6], [0]),
    ]
    actual = thresholds(detections, torch.tensor([1, 2]))
    assert_close(actual[1:], torch.tensor([[(0.81 + 0.09) / 1.2, 0.5, 0.8], [0.6, 0.5, 0.5]]))


def test_teacher_sees_original_and_labels_follow_student_transform(monkeypatch):
    teacher_inputs = []
    student_calls = []

    def detect_square(_detector, forward_pass):
        teacher_inputs.append(forward_pass.batch[0]["image"])
        return [make_detections([[40, 24, 56, 40], [44, 28, 52, 36]], [0.9, 0.3], [2, 0])]

    def record_call(_detector, forward_pass, labels, _ignore_boxes):
        student_calls.append((forward_pass.batch[1]["image"][0], labels[0]))
        return {}

    monkeypatch.setattr(RCNN, "read_boxes", detect_square)
    monkeypatch.setattr(RCNN, "pseudo_losses", record_call)
    monkeypatch.setattr(strong_augmentation, "erase_rectangles", lambda pixels: pixels)
    model = build_student("DA.SPEEDUPS", False, flip=False, thresholds=(0.5, 0.8))
    source, target = make_batch()
    target["image"].zero_()[:, 24:40, 40:56] = 255
    for step in range(5):
        model([source, target])
        pixels, labels = student_calls[step]
        assert torch.equal(teacher_inputs[step], target["image"])
        assert labels.gt_classes.tolist() == [2]
        rows, columns = (pixels > (pixels.min() + pixels.max()) / 2).nonzero().T
        square = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (labels.gt_boxes.tensor[0] - square).abs().max() <= 1


def test_flip_averaging_merges_matches_and_halves_unmatched_scores():
    original = make_detections([[10, 10, 30, 30], [50, 10, 70, 30]], [0.6, 0.8], [0, 1])
    flipped = make_detections([[62, 10, 82, 30], [26, 10, 46, 30]], [0.2, 0.9], [0, 2])
    averaged, empty = average_with_flipped([original, original[:0]], [flipped, flipped[:1]])
    assert len(empty) == 0
    assert_close(averaged.pred_boxes.tensor, torch.tensor([[11.0, 10, 31, 30], [50, 10, 70, 30]]))
    assert_close(averaged.scores, torch.tensor([0.4, 0.4]))


@pytest.mark.parametrize(("random_flip", "num_inputs"), [("horizontal", 2), ("none", 1)])
def test_teacher_flips_only_if_training_does(random_flip, num_inputs, monkeypatch):
    teacher_inputs = []
    read_boxes = RCNN.read_boxes

    def record_inputs(detector, forward_pass):
        teacher_inputs.extend(record["image"] for record in forward_pass.batch)
        return read_boxes(detector, forward_pass)

    monkeypatch.setattr(RCNN, "read_boxes", record_inputs)
    source, target = make_batch()
    build_student("INPUT.RANDOM_FLIP", random_flip)([source, target])
    assert_close(teacher_inputs, [target["image"], target["image"].flip(2)][:num_inputs])


def test_source_zoom_enlarges_image_and_boxes():
    model = build_student(source_zoom=1.5)
    source = make_mapped_record(boxes=[(40, 24, 56, 40)])
    source["image"].zero_()[:, 24:40, 40:56] = 255
    (record,) = model.methods["MeanTeacher"].change_batch([source])
    area = record["instances"].gt_boxes.area().item()
    assert 16 * 16 < area == pytest.approx(record["image"][0].sum().item() / 255, rel=0.02)


@pytest.mark.parametrize(("other_methods", "is_distorted"), [([], False), (["maf"], True)])
def test_source_is_distorted_only_with_discriminator(other_methods, is_distorted):
    model = build_student("DA.METHODS", ["mean_teacher", *other_methods])
    source = make_mapped_record()
    records = model.methods["MeanTeacher"].change_batch([source] * 5)
    assert any((record["image"] != source["image"]).any() for record in records) == is_distorted


@pytest.mark.parametrize("architecture", ["fpn", "cascade", "c4"])
def test_pseudo_label_losses_equal_detectron2_losses(architecture):
    stock_model, model = build_model_pair(make_tiny_config(architecture, "DA.METHODS", []))
    record = make_mapped_record()
    forward_pass = model.detector.run([{"image": record["image"], "domain": 1}])
    arguments = forward_pass, [record["instances"]], [Boxes(torch.zeros(0, 4))]
    actual = call_with_seed(model.detector.pseudo_losses, *arguments)
    assert_close(actual, call_with_seed(stock_model, [record]), atol=1e-4, rtol=1e-4)


def test_proposal_on_ignore_box_is_not_a_negative():
    model = build_tiny_model(make_tiny_config("fpn", "DA.METHODS", []))
    forward_pass = model.detector.run([make_mapped_record(domain=1)])
    top_proposal = forward_pass.proposals[0].proposal_boxes[:1]
    head_inputs = []
    model.roi_heads.register_forward_pre_hook(
        lambda _, inputs: head_inputs.append(inputs[2][0].proposal_boxes.tensor)
    )
    labels = make_mapped_record(boxes=())["instances"]
    for ignore_boxes in (top_proposal[:0], top_proposal):
        model.detector.pseudo_losses(forward_pass, [labels], [ignore_boxes])
    assert [(boxes == top_proposal.tensor).all(1).any() for boxes in head_inputs] == [True, False]


@pytest.mark.parametrize("architecture", ["fpn", "cascade", "c4"])
def test_distillation_gradient_is_zero_if_student_equals_teacher(architecture):
    student = build_student(architecture=architecture)
    teacher = student.methods["MeanTeacher"].teacher.model
    source, target = make_batch()

    def measure_distillation():
        student_pass = student.detector.run([source, target])
        teacher_pass = teacher.detector.run([target])
        losses = compute_distillation_losses(
            student, student_pass, teacher, teacher_pass, [source["instances"]]
        )
        assert losses["loss_cls"] > 0.5  # at least the teacher's entropy
        parameters = [weight for weight in student.backbone.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(losses["loss_cls"] + losses["loss_rpn_cls"], parameters)
        max_gradient = max(gradient.abs().max() for gradient in gradients)
        return torch.stack([max_gradient, losses["loss_box_reg"], losses["loss_rpn_loc"]])

    assert measure_distillation().max() < 1e-5
    for parameter in (*teacher.proposal_generator.parameters(), *teacher.roi_heads.parameters()):
        parameter.add_(0.1 * torch.randn_like(parameter))
    for name, parameter in teacher.named_parameters():
        if name.endswith("cls_score.bias"):
            parameter[0] += 100  # box deltas are distilled only for the teacher's foreground
    assert measure_distillation().min() > 1e-4


def test_rpn_distillation_reaches_exactly_the_sampled_anchors(monkeypatch):
    overrides = "DA.SPEEDUPS", False, "MODEL.RPN.BATCH_SIZE_PER_IMAGE", 9
    student = build_student(*overrides, architecture="c4")
    teacher = student.methods["MeanTeacher"].teacher.model
    teacher.proposal_generator.rpn_head.objectness_logits.bias += 1
    rpn = student.proposal_generator
    sample_anchors = rpn.label_and_sample_anchors
    anchor_labels = []
    logits = []

    def record_anchor_labels(*arguments):
        labels, boxes = sample_anchors(*arguments)
        anchor_labels.extend(labels)
        return labels, boxes

    monkeypatch.setattr(rpn, "label_and_sample_anchors", record_anchor_labels)
    rpn.rpn_head.register_forward_hook(
        lambda _module, _inputs, outputs: logits.append(outputs[0][0])
    )
    batch = [make_mapped_record(domain=1), make_mapped_record(domain=1)]
    labels = [make_mapped_record()["instances"]] * 2
    losses = compute_distillation_losses(
        student, student.detector.run(batch), teacher, teacher.detector.run(batch), labels
    )
    (gradient,) = torch.autograd.grad(losses["loss_rpn_cls"], logits)
    num_images, num_anchors, height, width = gradient.shape
    is_sampled = torch.stack(anchor_labels).view(num_images, height, width, num_anchors) >= 0
    assert torch.equal(gradient != 0, is_sampled.permute(0, 3, 1, 2))


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "vgg"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_losses_are_finite_with_many_or_no_pseudo_labels(architecture, soft, threshold):
    options = {"soft": soft, "zoom": 1.0, "thresholds": (threshold, threshold), "regress": False}
    model = build_student(architecture=architecture, **options)
    losses = model([make_mapped_record(96, 128), make_mapped_record(domain=1)])
    assert all(loss.isfinite() for loss in losses.values())
    target_losses = [name for name in losses if "target" in name]
    assert len(target_losses) >= 2
    assert all("cls" in name for name in target_losses)


def test_default_methods_adapt_without_source(run_config, shapes, tmp_path):
    class_names = ["triangle", "disc", "square"]
    initial = torch.load(shapes.weights) | {"classes": class_names}
    torch.save(initial, tmp_path / "named.pth")
    cfg = run_config(
        *("DATASETS.TRAIN", [], "DATASETS.TEST", [shapes.source]),
        *("MODEL.WEIGHTS", str(tmp_path / "named.pth")),
    )
    results = run.train(cfg).test
    checkpoint = torch.load(f"{cfg.OUTPUT_DIR}/model_final.pth")
    metrics = read_metrics(cfg)[0]
    assert checkpoint["classes"] == class_names
    assert "pseudo_labels/disc" in metrics
    assert not torch.equal(checkpoint["model"][WEIGHT_KEY], initial["model"][WEIGHT_KEY])
    assert all("target" in name for name in metrics if name.startswith("loss_"))
    assert results["bbox"]["AP50"] > 0
    assert results == run.test(cfg, resume=True)


def test_source_free_run_needs_trained_weights(run_config):
    with pytest.raises(SetupError, match="has nothing for"):
        run_training(run_config("DATASETS.TRAIN", [], "MODEL.WEIGHTS", ""))


def test_teacher_includes_modules_and_losses_added_after_construction():
    def add_custom_loss(_module, inputs, outputs):
        return outputs[0], outputs[1] | {"custom": torch.tensor(float(len(inputs[0])))}

    model = build_student()
    model.roi_heads.box_head.fc_relu1 = torch.nn.GELU()
    model.roi_heads.register_forward_hook(add_custom_loss)
    model.prepare()
    teacher = model.methods["MeanTeacher"].teacher.model
    assert type(teacher.roi_heads.box_head.fc_relu1) is torch.nn.GELU
    losses = model([make_mapped_record(), *make_batch()])
    assert losses["custom"] == 2
    assert losses["loss_target_custom"] == 0.5


def test_longer_run_resumes_with_teacher_after_burn_in():
    short_run = build_student("SOLVER.MAX_ITER", 2, burn_in=0.5)
    short_run.after_step()
    cfg = make_tiny_config("fpn", *make_overrides(burn_in=0.5), "SOLVER.MAX_ITER", 99)
    long_run = DomainAdaptiveRCNN(cfg)
    long_run.load_state_dict(short_run.state_dict())
    assert_close(long_run.state_dict(), short_run.state_dict())
    assert "loss_target_cls" in long_run(make_batch())


def test_imagenet_keys_match_by_suffix(tmp_path):
    model = DomainAdaptiveRCNN(make_tiny_config("fpn", *make_overrides()))
    weight = model.backbone.bottom_up.stem.conv1.weight
    weights = {"stem.conv1.weight": torch.ones(weight.shape).numpy()}
    content = {"model": weights, "__author__": "test", "matching_heuristics": True}
    (tmp_path / "imagenet.pkl").write_bytes(pickle.dumps(content))
    DetectionCheckpointer(model).load(str(tmp_path / "imagenet.pkl"))
    assert (weight == 1).all()


def test_training_before_prepare_raises():
    model = DomainAdaptiveRCNN(make_tiny_config("fpn", *make_overrides()))
    with pytest.raises(SetupError, match=r"Call model\.prepare"):
        model(make_batch())


def test_config_with_removed_key_loads(tmp_path):
    cfg = get_cfg()
    add_da_config(cfg)
    (tmp_path / "old.yaml").write_text("DA: {MEAN_TEACHER: {IGNORE_UNSURE: true, ZOOM: 1.2}}")
    cfg.merge_from_file(str(tmp_path / "old.yaml"))
    cfg.merge_from_list(["DA.MEAN_TEACHER.IGNORE_UNSURE", False])
    assert cfg.DA.MEAN_TEACHER.ZOOM == 1.2
    assert "IGNORE_UNSURE" not in cfg.DA.MEAN_TEACHER
