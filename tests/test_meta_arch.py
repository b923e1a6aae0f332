from functools import partial

import pytest
import torch
from detectron2.modeling import GeneralizedRCNN, build_model
from helpers import (
    ALL_METHODS,
    ARCHITECTURES,
    build_model_pair,
    build_tiny_model,
    call_with_seed,
    make_batch,
    make_mapped_record,
    make_tiny_config,
)
from torch.testing import assert_close

from da_det import DomainAdaptiveRCNN, SetupError
from da_det.methods.da_faster import DAFaster

pytestmark = pytest.mark.usefixtures("storage")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_without_methods_outputs_equal_generalized_rcnn(architecture):
    cfg = make_tiny_config(architecture, "DA.METHODS", [], "DA.SPEEDUPS", False)
    stock_model, model = build_model_pair(cfg)
    source = [make_mapped_record(), make_mapped_record(48, 64)]
    losses = call_with_seed(model, [*source, make_mapped_record(80, 80, domain=1)])
    assert_close(losses, call_with_seed(stock_model, source), atol=0, rtol=0)
    expected = stock_model.eval()(source)[0]["instances"]
    actual = model.eval()(source)[0]["instances"]
    assert len(actual) > 0
    assert torch.equal(actual.pred_boxes.tensor, expected.pred_boxes.tensor)
    assert torch.equal(actual.scores, expected.scores)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("method", ALL_METHODS)
def test_every_parameter_gets_gradient(method, architecture):
    """DistributedDataParallel requires this in every step."""
    model = build_model(make_tiny_config(architecture, "DA.METHODS", [method]))
    model.prepare()
    targets = [make_mapped_record(48, 64, domain=1), make_mapped_record(domain=2)]
    losses = model([make_mapped_record(), *targets])
    assert all(name.startswith("loss_") and loss.isfinite() for name, loss in losses.items())
    assert ("loss_mask" in losses) == (architecture == "mask")
    sum(losses.values()).backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None or not parameter.requires_grad, name


@pytest.mark.parametrize("method", ["da_faster", "maf", "mean_teacher", "restyle"])
def test_target_image_affects_backbone_gradient(method):
    model = build_tiny_model(make_tiny_config("fpn", "DA.METHODS", [method]))
    source, first_target = make_batch()
    weight = model.backbone.bottom_up.res3[0].conv1.weight
    gradients = []
    for target in (first_target, make_mapped_record(domain=1)):
        losses = call_with_seed(model, [source, target])
        gradients += torch.autograd.grad(sum(losses.values()), weight)
    assert not torch.allclose(*gradients)


@pytest.mark.parametrize("paper", [False, True])
def test_losses_are_float32_and_gradients_finite_under_autocast(paper):
    overrides = ("DA.PAPER_DISCRIMINATORS", paper, "DA.ROIS_PER_IMAGE", 1)
    model = build_tiny_model(make_tiny_config("fpn", "DA.METHODS", ALL_METHODS, *overrides))
    with torch.autocast("cpu"):
        losses = model(make_batch())
    assert all(loss.dtype == torch.float32 for loss in losses.values())
    sum(losses.values()).backward()
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


def test_model_builds_from_explicit_arguments():
    arguments = GeneralizedRCNN.from_config(make_tiny_config("fpn"))
    model = DomainAdaptiveRCNN(methods=[partial(DAFaster, features=[])], **arguments)
    assert "loss_da_instance" in model(make_batch())


def test_batch_without_target_raises_unless_gradients_are_disabled():
    model = build_tiny_model(make_tiny_config("fpn"))
    with pytest.raises(SetupError, match="no target image"):
        model([make_mapped_record()])
    with torch.no_grad():
        assert "loss_cls" in model([make_mapped_record()])


def test_visualization_gets_labelled_image_first(monkeypatch):
    model = build_tiny_model(make_tiny_config("fpn", "VIS_PERIOD", 1, "DA.RESCALE.MARGIN", 1.0))
    source, target = make_batch()
    visualized = []
    monkeypatch.setattr(model, "visualize_training", lambda batch, _: visualized.append(batch[0]))
    model([target, source])
    assert len(visualized) == 1
    assert visualized[0]["instances"] is source["instances"]
