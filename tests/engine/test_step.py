import copy

import pytest
import torch
from detectron2.engine import SimpleTrainer
from detectron2.solver import build_optimizer
from detectron2.structures import Boxes, Instances
from helpers import (
    build_tiny_model,
    call_with_seed,
    make_batch,
    make_mapped_record,
    make_tiny_config,
)
from torch import nn
from torch.testing import assert_close

from da_det import Detector, Method
from da_det.engine.optimizer import FusedAdamW, FusedSGD
from da_det.engine.step import TrainingStep, get_amp_dtype, translate_out_of_memory
from da_det.errors import SetupError, TrainingDivergedError
from da_det.models.adaptive_model import AdaptiveModel
from da_det.structures import PseudoLabels

pytestmark = pytest.mark.usefixtures("storage")
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


class LinearModel(nn.Module):
    """Its loss is a mean over images, so splitting a batch must not change the gradient."""

    def __init__(self, extra_loss=lambda weight: weight.sum() * 0):
        super().__init__()
        self.layer = nn.Linear(3, 1)
        self.extra_loss = extra_loss
        self.batch_domains = []
        self.output_dtype = None

    def forward(self, batch):
        inputs = torch.stack([record["input"] for record in batch])
        output = self.layer(inputs.to(self.layer.weight.device))
        self.batch_domains.append([record["domain"] for record in batch])
        self.output_dtype = output.dtype
        return {
            "loss_fit": output.float().square().mean(),
            "loss_extra": self.extra_loss(self.layer.weight),
        }


class LinearDetector(Detector):
    """Like a real detector's, its loss is a mean over the images that it is given."""

    def losses(self, batch):
        colours = torch.stack([record["image"].float().mean((1, 2)) for record in batch])
        return {"loss_cls": self.model(colours / 255).square().mean()}


class EmptyPseudoLabels(Method):
    def get_pseudo_labels(self, forward_pass):
        count = len(forward_pass.batch[forward_pass.unlabelled])
        if not count:
            return None
        boxes = [Boxes(torch.zeros(0, 4))] * count
        return PseudoLabels([Instances((2, 2))] * count, boxes, "loss_target_", loss_weight=0.5)


def build_step(model, batch=None, step_class=TrainingStep, **options):
    batch = batch or [{"input": torch.ones(3), "domain": 0}]
    return step_class(model, [batch] * 40, torch.optim.SGD(model.parameters(), 0.1), **options)


def test_accumulation_equals_full_batch_and_keeps_domain_mix(storage):
    batch = [{"input": torch.randn(3), "domain": domain} for domain in (0, 0, 1, 2, 1, 2)]
    expected_model = call_with_seed(LinearModel)
    model = call_with_seed(LinearModel)
    build_step(expected_model, batch, SimpleTrainer).run_step()
    build_step(model, batch, accumulation_steps=2).run_step()
    assert_close(model.state_dict(), expected_model.state_dict())
    assert model.batch_domains == [[0, 1, 2]] * 2
    for name in ("loss_fit", "total_loss"):
        (expected, _), (actual, _) = storage.history(name).values()
        assert actual == pytest.approx(expected)
    for accumulation_steps in (0, 3):
        with pytest.raises(SetupError, match="must divide the 2 source and 4 target"):
            build_step(model, batch, accumulation_steps=accumulation_steps).run_step()


@pytest.mark.parametrize(
    ("num_source", "num_labelled", "num_unlabelled", "accumulation_steps"),
    [(2, 1, 1, 2), (4, 2, 2, 2), (4, 2, 2, 4), (2, 1, 3, 2), (0, 3, 1, 2)],
)
def test_accumulation_with_labelled_target_images_keeps_gradient(
    num_source, num_labelled, num_unlabelled, accumulation_steps
):
    batch = [make_mapped_record(2, 2) for _ in range(num_source)]
    batch += [make_mapped_record(2, 2) | {"domain": 1} for _ in range(num_labelled)]
    batch += [make_mapped_record(2, 2, domain=1) for _ in range(num_unlabelled)]
    layer = nn.Linear(3, 1)
    detector = LinearDetector(layer, make_tiny_config("fpn"))
    labelled_loss = detector.losses(batch[:-num_unlabelled])["loss_cls"]
    pseudo_label_loss = detector.losses(batch[-num_unlabelled:])["loss_cls"]
    (expected,) = torch.autograd.grad(labelled_loss + 0.5 * pseudo_label_loss, layer.weight)
    model = AdaptiveModel(detector, methods=[EmptyPseudoLabels])
    build_step(model, batch, accumulation_steps=accumulation_steps).run_step()
    assert_close(layer.weight.grad, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("amp_dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_step_approximates_float32(device, amp_dtype):
    expected_model = call_with_seed(LinearModel)
    model = call_with_seed(LinearModel).to(device)
    stock_step = build_step(expected_model, step_class=SimpleTrainer)
    stock_step.run_step()
    step = build_step(model, amp_dtype=amp_dtype)
    step.load_state_dict(stock_step.state_dict())  # which has no gradient scaler
    initial_bias = model.layer.bias.item()
    for _ in range(10):  # float16 overflows at the first loss scales, and skips those steps
        if model.layer.bias.item() == initial_bias:
            step.run_step()
    assert model.output_dtype == amp_dtype
    assert_close(model.cpu().state_dict(), expected_model.state_dict(), atol=3e-3, rtol=0)


@pytest.mark.parametrize(("amp_dtype", "expected"), [(torch.float16, 8), (torch.bfloat16, 1)])
def test_loss_scale_is_restored_only_for_float16(amp_dtype, expected):
    state = build_step(LinearModel(), amp_dtype=torch.float16).state_dict()
    state["grad_scaler"]["scale"] = 8.0
    step = build_step(LinearModel(), amp_dtype=amp_dtype)
    step.load_state_dict(state)
    assert step.grad_scaler.get_scale() == expected


@pytest.mark.parametrize(
    ("capability", "expected"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_amp_dtype_is_bfloat16_from_ampere_on(capability, expected, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
    assert get_amp_dtype(torch.device("cuda")) == expected
    assert get_amp_dtype(torch.device("cpu")) is None


@pytest.mark.parametrize("amp_dtype", [None, torch.float16])
@pytest.mark.parametrize(
    ("extra_loss", "message"),
    [
        (lambda weight: weight.sum() * 0 + torch.inf, "loss_extra is inf"),
        (lambda weight: (weight.sum() * 0).sqrt() + 99, "gradient is not finite.*loss_extra"),
    ],
)
def test_non_finite_loss_or_gradient_is_named_and_not_applied(extra_loss, message, amp_dtype):
    model = LinearModel(extra_loss)
    initial_weights = copy.deepcopy(model.state_dict())
    step = build_step(model, amp_dtype=amp_dtype)
    with pytest.raises(TrainingDivergedError, match=f"{message}.*Lower SOLVER.BASE_LR"):
        for _ in range(20):
            step.run_step()
    assert_close(model.state_dict(), initial_weights, atol=0, rtol=0)


def test_only_allocation_errors_are_translated():
    with pytest.raises(SetupError, match="Lower it"), translate_out_of_memory("Lower it."):
        raise torch.OutOfMemoryError("CUDA")
    with pytest.raises(RuntimeError, match="size"), translate_out_of_memory("Lower it."):
        torch.ones(2) + torch.ones(3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("use_fused_kernel", [True, False])
@pytest.mark.parametrize(
    "solver",
    [
        {"CLIP_GRADIENTS.ENABLED": False, "NESTEROV": True, "BIAS_LR_FACTOR": 2.0},
        {"CLIP_GRADIENTS.CLIP_TYPE": "value", "CLIP_GRADIENTS.CLIP_VALUE": 0.5, "MOMENTUM": 0.0},
        {"CLIP_GRADIENTS.NORM_TYPE": 1.0, "WEIGHT_DECAY": 0.1, "WEIGHT_DECAY_NORM": 0.0},
        {},
    ],
)
def test_optimizer_matches_detectron2_in_any_memory_format(device, use_fused_kernel, solver):
    overrides = [token for key, value in solver.items() for token in (f"SOLVER.{key}", value)]
    cfg = make_tiny_config("fpn", "SOLVER.BASE_LR", 0.1, *overrides)
    stock_model = nn.Sequential(nn.Conv2d(4, 6, 3), nn.GroupNorm(2, 6), nn.Conv2d(6, 5, 1))
    model = copy.deepcopy(stock_model.to(device)).to(memory_format=torch.channels_last)
    stock_optimizer = build_optimizer(cfg, stock_model)
    optimizer = FusedSGD(cfg, model, use_fused_kernel)
    for step in range(4):
        pairs = list(zip(stock_model.parameters(), model.parameters(), strict=True))
        if step == 0 and cfg.SOLVER.MOMENTUM:  # the others get their momentum buffers later
            pairs = pairs[:1]
        for stock_parameter, parameter in pairs:
            stock_parameter.grad = torch.randn_like(stock_parameter)
            parameter.grad = stock_parameter.grad.clone()
        if step == 2:
            optimizer.load_state_dict(copy.deepcopy(stock_optimizer.state_dict()))
        stock_optimizer.step()
        optimizer.step()
        assert_close(model.state_dict(), stock_model.state_dict())


def test_adamw_matches_pytorch_in_any_memory_format():
    overrides = ["SOLVER.BASE_LR", 0.1, "SOLVER.WEIGHT_DECAY", 0.2, "SOLVER.CLIP_GRADIENTS.ENABLED"]
    overrides += [True, "SOLVER.CLIP_GRADIENTS.CLIP_TYPE", "value"]
    cfg = make_tiny_config("fpn", *overrides, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE", 0.5)
    stock_model = nn.Conv2d(4, 6, 3, bias=False)
    model = copy.deepcopy(stock_model).to(memory_format=torch.channels_last)
    stock_optimizer = torch.optim.AdamW(stock_model.parameters(), 0.1, (0.9, 0.99), 1e-8, 0.2)
    optimizer = FusedAdamW(cfg, model)
    for step in range(4):
        model.weight.grad = torch.randn_like(stock_model.weight)
        stock_model.weight.grad = model.weight.grad.clamp(-0.5, 0.5)
        if step == 2:
            optimizer.load_state_dict(copy.deepcopy(stock_optimizer.state_dict()))
        stock_optimizer.step()
        optimizer.step()
        assert_close(model.weight, stock_model.weight)


def test_detector_steps_match_simple_trainer():
    cfg = make_tiny_config("fpn", "DA.METHODS", ["maf"])
    expected_model = call_with_seed(build_tiny_model, cfg)
    model = call_with_seed(build_tiny_model, cfg)
    batches = [make_batch()] * 2
    stock_step = SimpleTrainer(expected_model, batches, build_optimizer(cfg, expected_model))
    step = TrainingStep(model, batches, FusedSGD(cfg, model))
    for _ in range(2):
        call_with_seed(stock_step.run_step)
        call_with_seed(step.run_step)
    assert_close(model.state_dict(), expected_model.state_dict(), atol=1e-6, rtol=0)
