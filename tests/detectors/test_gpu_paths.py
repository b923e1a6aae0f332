"""The replacement modules' GPU code against Detectron2. Without a GPU, it is forced on the CPU."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from calls import force_gpu_paths
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import EventStorage
from helpers import (
    ARCHITECTURES,
    build_model_pair,
    build_tiny_model,
    call_with_seed,
    make_mapped_record,
    make_tiny_config,
)
from torch import nn
from torch.testing import assert_close

from da_det.detectors.optimized import batched
from da_det.detectors.optimized.resnet import has_fused_convolution
from da_det.detectors.optimized.speedups import REPLACEMENTS, replace_modules
from da_det.detectors.rcnn import RCNN

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# With these, every anchor and RoI is sampled, so that random numbers do not affect the losses.
SAMPLE_ALL = (
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE",
    10_000,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE",
    1000,
)
GIOU = ("MODEL.RPN.BBOX_REG_LOSS_TYPE", "giou", "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE", "giou")


@pytest.fixture(autouse=True)
def _use_gpu_paths(monkeypatch, storage):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with force_gpu_paths() if DEVICE == "cpu" else nullcontext():
        yield


def build_models(architecture, *overrides):
    """Return a stock model, and one with the replacement modules and the same weights."""
    cfg = make_tiny_config(architecture, "DA.METHODS", [], *overrides)
    return [model.to(DEVICE) for model in build_model_pair(cfg)]


def make_pyramid(num_images=2):
    image_sizes = [(64, 128), (50, 70), (9, 9)][:num_images]
    features = {
        f"p{level}": torch.randn(num_images, 16, 64 >> level, 128 >> level, device=DEVICE)
        for level in range(2, 7)
    }
    return ImageList(torch.zeros(num_images, 3, 64, 128), image_sizes), features


def make_proposals(image_sizes, counts):
    proposals = []
    for size, count in zip(image_sizes, counts, strict=True):
        corners = torch.rand(count, 2) * 30
        boxes = Boxes(torch.cat([corners, corners + 10 + 25 * torch.rand(count, 2)], 1))
        instances = Instances(size, proposal_boxes=boxes, objectness_logits=torch.randn(count))
        proposals.append(instances.to(DEVICE))
    return proposals


def make_labelled_batch():
    return [
        make_mapped_record(),
        make_mapped_record(56, 72, boxes=((3, 5, 40, 50),)),
        make_mapped_record(boxes=()),
    ]


def run_training_step(model, batch):
    """Run forward and backward, and return the losses and the logged scalars."""
    with EventStorage() as storage:
        losses = model(batch)
    sum(losses.values()).backward()
    histories = storage.histories().items()
    return losses | {name: float(history.global_avg()) for name, history in histories}


def assert_same_gradients(stock, optimized):
    pairs = zip(stock.named_parameters(), optimized.parameters(), strict=True)
    for (name, expected), actual in pairs:
        if expected.requires_grad:
            # A ReLU whose input is within rounding of 0 may be active in only one model.
            assert (actual.grad - expected.grad).norm() <= 1e-2 * expected.grad.norm() + 1e-7, name


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        *((name, ()) for name in ARCHITECTURES),
        ("fpn", ("MODEL.RPN.BOUNDARY_THRESH", 0, "MODEL.ROI_HEADS.PROPOSAL_APPEND_GT", False)),
        ("fpn", ("MODEL.RPN.SMOOTH_L1_BETA", 0.1, "MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA", 1.0)),
        ("fpn", ("MODEL.RPN.LOSS_WEIGHT", 2.0, "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT", 3.0)),
        ("fpn", GIOU),
    ],
)
def test_a_whole_model_has_stock_losses_statistics_and_gradients(architecture, overrides):
    stock, optimized = build_models(architecture, *SAMPLE_ALL, *overrides)
    for model in (stock, optimized):
        getattr(model.roi_heads, "box_head", nn.Identity()).eval()  # VGG's has dropout
    batch = make_labelled_batch()
    expected = run_training_step(stock, batch)
    assert_close(run_training_step(optimized, batch), expected, atol=1e-4, rtol=1e-4)
    assert_same_gradients(stock, optimized)


@pytest.mark.parametrize("group", REPLACEMENTS)
def test_each_group_of_replacements_works_alone(group):
    stock, optimized = build_models("mask", *SAMPLE_ALL, "DA.SPEEDUPS", False)
    replace_modules(optimized, [group])
    assert set(map(type, optimized.modules())) & set(REPLACEMENTS[group].values())
    batch = make_labelled_batch()
    expected = run_training_step(stock, batch)
    assert_close(run_training_step(optimized, batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("MODEL.RESNETS.NUM_GROUPS", 2, "MODEL.RESNETS.STRIDE_IN_1X1", True),
        ("MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.RES2_OUT_CHANNELS", 64),
        ("MODEL.RESNETS.RES5_DILATION", 2, "MODEL.RESNETS.OUT_FEATURES", ["res4", "res5"]),
        ("MODEL.BACKBONE.FREEZE_AT", 0),
        ("MODEL.RESNETS.NORM", "BN"),
    ],
)
def test_resnets_match_stock(overrides):
    stock, optimized = (model.backbone for model in build_models("c4", *overrides))
    images = torch.randn(2, 3, 64, 96, device=DEVICE)
    expected = stock(images)
    actual = optimized(images)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    for features in (expected, actual):
        sum(feature.square().mean() for feature in features.values()).backward()
    assert_same_gradients(stock, optimized)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_resnet_under_autocast_is_as_close_to_float32_as_stock(dtype):
    widths = ("MODEL.RESNETS.RES2_OUT_CHANNELS", 64, "MODEL.RESNETS.WIDTH_PER_GROUP", 16)
    stock, optimized = (model.backbone for model in build_models("c4", *widths))
    images = torch.randn(2, 3, 32, 64, device=DEVICE)
    expected = stock(images)["res4"]
    # Fill freed memory with NaN, to expose a kernel that reads its output before writing it.
    [torch.full((2**14,), torch.nan, dtype=dtype, device=DEVICE) for _ in range(1000)]
    with torch.autocast(DEVICE, dtype):
        stock_error = (stock(images)["res4"] - expected).norm()
        error = (optimized(images)["res4"] - expected).norm()
    assert error <= 2 * stock_error


@pytest.mark.parametrize("nms_threshold", [0.05, 0.7])  # at 0.05, the top boxes leave too few
@pytest.mark.parametrize("min_size", [0, 20])
@pytest.mark.parametrize("max_nms_boxes", [100, 4096])
def test_proposals_match_stock(nms_threshold, min_size, max_nms_boxes, monkeypatch):
    monkeypatch.setattr(batched, "MAX_NMS_BOXES", max_nms_boxes)
    models = build_models(
        "fpn", "MODEL.RPN.NMS_THRESH", nms_threshold, "MODEL.PROPOSAL_GENERATOR.MIN_SIZE", min_size
    )
    stock, optimized = (model.proposal_generator.eval() for model in models)
    for parameter in stock.parameters():
        parameter.data.normal_(0, 0.1)
    optimized.load_state_dict(stock.state_dict())
    inputs = make_pyramid(3)
    for actual, expected in zip(optimized(*inputs)[0], stock(*inputs)[0], strict=True):
        assert_close(
            actual.proposal_boxes.tensor, expected.proposal_boxes.tensor, atol=1e-3, rtol=0
        )
        assert_close(actual.objectness_logits, expected.objectness_logits)

    optimized.rpn_head.anchor_deltas.bias.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError):
        optimized.train().propose(*inputs)


@pytest.mark.parametrize("num_samples", [8, 64, 10_000])
def test_rois_are_sampled_by_the_stock_rule(num_samples, monkeypatch):
    monkeypatch.setattr(batched, "MAX_IOU_PAIRS", 500)
    models = build_models("fpn", "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", num_samples)
    stock, optimized = (model.roi_heads for model in models)
    records = [make_mapped_record(), make_mapped_record(boxes=()), make_mapped_record()]
    ground_truth = [record["instances"].to(DEVICE) for record in records]
    proposals = make_proposals([(64, 96)] * 3, [200, 30, 0])
    samples = optimized.label_and_sample_proposals(proposals, ground_truth)
    stock_samples = stock.label_and_sample_proposals(proposals, ground_truth)
    stock.batch_size_per_image = 10_000
    all_rois = stock.label_and_sample_proposals(proposals, ground_truth)

    def get_rows(rois):
        boxes = map(tuple, rois.proposal_boxes.tensor.tolist())
        return set(zip(boxes, rois.gt_classes.tolist(), strict=True))

    for actual, expected, candidates in zip(samples, stock_samples, all_rois, strict=True):
        assert actual.get_fields().keys() == expected.get_fields().keys()
        assert torch.equal(actual.gt_classes == 3, expected.gt_classes == 3)
        assert len(get_rows(actual)) == len(actual)
        assert get_rows(actual) <= get_rows(candidates)


def test_sampling_is_uniform_among_positives_and_among_negatives():
    labels = torch.tensor([1] * 10 + [0] * 20 + [-1] * 5, device=DEVICE).expand(4000, -1)
    indices, _ = batched.sample_labels(labels, 8, 0.25)
    frequencies = indices.flatten().bincount(minlength=35).cpu() / 4000
    assert_close(frequencies, torch.tensor([0.2] * 10 + [0.3] * 20 + [0] * 5), atol=0.03, rtol=0)


@pytest.mark.parametrize("num_levels", [1, 4])
def test_pooling_matches_stock(num_levels):
    names = ["p2", "p3", "p4", "p5"][:num_levels]
    models = build_models("fpn", "MODEL.ROI_HEADS.IN_FEATURES", names)
    _, features = make_pyramid()
    feature_maps = [features[name].requires_grad_() for name in names]
    boxes = [rois.proposal_boxes for rois in make_proposals([(64, 128)] * 2, [40, 7])]
    boxes[0].tensor[:, 2:] *= torch.linspace(1, 20, 40, device=DEVICE)[:, None]
    expected, actual = (model.roi_heads.box_pooler(feature_maps, boxes) for model in models)
    assert_close(actual, expected)
    grad_output = torch.randn_like(actual)
    assert_close(
        torch.autograd.grad(actual, feature_maps, grad_output),
        torch.autograd.grad(expected, feature_maps, grad_output),
    )


@pytest.mark.parametrize("is_class_agnostic", [False, True])
@pytest.mark.parametrize(("threshold", "max_detections"), [(0.05, -1), (0.3, 5), (1.0, 100)])
def test_detections_match_stock(is_class_agnostic, threshold, max_detections):
    models = build_models(
        "fpn",
        *("MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", is_class_agnostic),
        *("TEST.DETECTIONS_PER_IMAGE", max_detections),
        *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", threshold),
    )
    stock, optimized = (model.roi_heads.box_predictor for model in models)
    proposals = make_proposals([(64, 96), (64, 96), (30, 40)], [50, 0, 20])
    logits = 2 * torch.randn(70, 4, device=DEVICE)
    deltas = 2 * torch.randn(70, 4 if is_class_agnostic else 12, device=DEVICE)
    logits[-1] = torch.nan
    deltas[-2, 0] = torch.inf
    detections, indices = optimized.inference((logits.clone(), deltas.clone()), proposals)
    stock_detections, stock_indices = stock.inference((logits, deltas), proposals)
    assert_close(indices, stock_indices)
    for actual, expected in zip(detections, stock_detections, strict=True):
        assert_close(actual.pred_boxes.tensor, expected.pred_boxes.tensor, atol=1e-3, rtol=0)
        assert_close((actual.scores, actual.pred_classes), (expected.scores, expected.pred_classes))


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        *((name, ()) for name in ("fpn", "c4", "mask", "cascade")),
        ("fpn", ("DA.MEAN_TEACHER.SOFT", True, "DA.MEAN_TEACHER.ZOOM", 1.0)),
    ],
)
def test_self_training_is_the_same_with_and_without_the_replacements(architecture, overrides):
    overrides += (*SAMPLE_ALL, "DA.METHODS", ["mean_teacher"])
    overrides += ("DA.MEAN_TEACHER.THRESHOLDS", (0.2, 0.2), "DA.MEAN_TEACHER.REGRESS", True)
    stock = build_tiny_model(make_tiny_config(architecture, *overrides, "DA.SPEEDUPS", False))
    optimized = build_tiny_model(make_tiny_config(architecture, *overrides, "DA.SPEEDUPS", True))
    for name, parameter in stock.named_parameters():
        if "cls_score" in name or "objectness" in name:  # otherwise rounding decides the ranking
            parameter.data.normal_(0, 0.1)
    optimized.load_state_dict(stock.state_dict())
    batch = [make_mapped_record(), make_mapped_record(boxes=())]
    batch += [make_mapped_record(domain=1), make_mapped_record(56, 72, domain=1)]

    # The anchors that contain a small box tie for its best IoU, and the box's last bit decides
    # which are positive. So both students get the stock teacher's detections.
    teacher_outputs = []
    get_detections = RCNN.read_boxes

    def share_detections(detector, forward_pass):
        teacher_outputs.append(get_detections(detector, forward_pass))
        return copy.deepcopy(teacher_outputs[0])

    results = []
    for model in (stock, optimized):
        model.to(DEVICE).prepare()
        with mock.patch.object(RCNN, get_detections.__name__, share_detections):
            results.append(call_with_seed(run_training_step, model, batch))
    for expected, actual in zip(*teacher_outputs, strict=True):
        assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)
    expected, actual = results
    assert expected["loss_target_rpn_loc"] > 0
    assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert_same_gradients(stock, optimized)


def test_joint_losses_equal_the_separate_losses_with_ignored_boxes():
    detector = build_models("fpn", *SAMPLE_ALL)[1].detector
    batch = [make_mapped_record(), make_mapped_record(domain=1)]
    labels = [make_mapped_record(boxes=[(4, 6, 30, 36)])["instances"].to(DEVICE)]
    forward_pass = detector.run(batch)
    ignore_boxes = [forward_pass.proposals[1].proposal_boxes[:5]]
    assert detector.can_compute_joint_losses(forward_pass)
    actual = detector.compute_joint_losses(forward_pass, labels, ignore_boxes)
    expected = (forward_pass.losses, detector.pseudo_losses(forward_pass, labels, ignore_boxes))
    assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert actual[1]["loss_cls"] != detector.pseudo_losses(forward_pass, labels, [])["loss_cls"]


@torch.no_grad()
def test_inference_bounds_the_pooled_features_in_the_box_head():
    detector = build_models("c4")[1].eval().detector
    batch_sizes = []
    detector.model.roi_heads.pooler.register_forward_hook(
        lambda _pooler, inputs, _output: batch_sizes.append(len(inputs[1]))
    )
    forward_pass = detector.run([make_mapped_record(domain=1) for _ in range(3)])
    expected = [
        detections.scores for detections in detector.get_calibrated_detections(forward_pass)
    ]
    detector.max_pooled_elements = 1
    actual = [detections.scores for detections in detector.get_calibrated_detections(forward_pass)]
    assert batch_sizes == [3, 1, 1, 1]
    assert_close(actual, expected)


def test_matching_is_retried_when_the_gpu_runs_out_of_memory(monkeypatch):
    errors = [torch.OutOfMemoryError("CUDA out of memory. ")] * 2
    compute_pairwise_iou = batched.compute_pairwise_iou

    def fail_twice(*boxes):
        if errors:
            raise errors.pop()
        return compute_pairwise_iou(*boxes)

    monkeypatch.setattr(batched, "compute_pairwise_iou", fail_twice)
    losses = build_models("fpn")[1]([make_mapped_record()])
    assert all(loss.isfinite() for loss in losses.values())
    assert not errors


def add_shortcut(x, weight, shortcut, _alpha, *arguments):
    return (torch.conv2d(x, weight, *arguments) + shortcut).relu()


def omit_shortcut(x, weight, _shortcut, _alpha, *arguments):
    return torch.conv2d(x, weight, *arguments).relu()


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [(add_shortcut, True), (omit_shortcut, False), (mock.Mock(side_effect=RuntimeError), False)],
)
def test_a_fused_kernel_that_is_wrong_or_missing_is_not_used(kernel, expected, monkeypatch):
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *args: torch.conv2d(*args).relu())
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", kernel)
    assert has_fused_convolution.__wrapped__(torch.device("cpu"), torch.float32) == expected
