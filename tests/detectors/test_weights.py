import json

import pytest
import torch
import torchvision
from helpers import ROOT, make_tiny_config
from safetensors.torch import save_file
from torch.testing import assert_close

from da_det import DomainAdaptiveRCNN, SetupError
from da_det.detectors import weights
from da_det.engine.run import load_config
from da_det.models.checkpoint import Checkpointer

R18 = ("MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.RES2_OUT_CHANNELS", 64)


@pytest.fixture
def publish_weights(tmp_path, monkeypatch):
    """Return a function that makes the mocked download serve a state dict."""
    imagenet = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": imagenet}))
    monkeypatch.setattr(
        weights, "hf_hub_download", lambda _name, file_name: str(tmp_path / file_name)
    )
    return lambda state: save_file(state, tmp_path / "model.safetensors")


def build_pretrained_model(cfg):
    model = DomainAdaptiveRCNN(cfg).eval()
    Checkpointer(model).load("timm/anything")
    return model


def build_torchvision_resnet(name):
    network = getattr(torchvision.models, name)()
    network(torch.randn(2, 3, 64, 64))  # so that its norms have statistics
    return network.eval()


def assert_relatively_close(actual, expected):
    assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()


@torch.no_grad()
def test_resnet_fpn_computes_what_torchvision_does(publish_weights):
    network = build_torchvision_resnet("resnet18")
    images = torch.randn(1, 3, 64, 64)
    publish_weights(network.state_dict())
    model = build_pretrained_model(load_config(ROOT / "configs/base_r50_fpn.yaml", R18))
    expected = torch.nn.Sequential(*list(network.children())[:8])(images)
    assert_relatively_close(model.backbone.bottom_up(images)["res5"], expected)


@torch.no_grad()
def test_under_c4_the_last_stage_goes_to_the_roi_head(publish_weights):
    network = build_torchvision_resnet("resnet50")
    images = torch.randn(1, 3, 64, 64)
    publish_weights(network.state_dict())
    widths = ["MODEL.RESNETS.STEM_OUT_CHANNELS", 64, "MODEL.RESNETS.RES2_OUT_CHANNELS", 256]
    widths += ["MODEL.RESNETS.WIDTH_PER_GROUP", 64]
    model = build_pretrained_model(make_tiny_config("c4", *widths))
    expected = torch.nn.Sequential(*list(network.children())[:8])(images)
    assert_relatively_close(model.roi_heads.res5(model.backbone(images)["res4"]), expected)


@torch.no_grad()
def test_vgg16_gets_its_convolutions_and_fc6_and_fc7(publish_weights):
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    fc6 = torch.nn.Conv2d(512, 32, 7)
    fc7 = torch.nn.Conv2d(32, 32, 1)
    parts = {"features": features, "pre_logits": torch.nn.ModuleDict({"fc1": fc6, "fc2": fc7})}
    publish_weights(torch.nn.ModuleDict(parts).state_dict())
    model = build_pretrained_model(make_tiny_config("vgg"))
    images = torch.randn(1, 3, 48, 70)
    assert_relatively_close(model.backbone(images)["vgg5"], features[:-1](images))
    pooled = torch.randn(3, 512, 7, 7)
    assert_close(model.roi_heads.box_head(pooled), fc7(fc6(pooled).relu()).relu().flatten(1))
    parameters = model.backbone.named_parameters()
    frozen = {name.split(".")[0] for name, parameter in parameters if not parameter.requires_grad}
    assert frozen == {"vgg1", "vgg2"}


@pytest.mark.parametrize(
    "override",
    [
        ("INPUT.FORMAT", "BGR"),
        ("MODEL.PIXEL_STD", [1.0, 1.0, 1.0]),
        ("MODEL.RESNETS.STRIDE_IN_1X1", True),
    ],
)
def test_caffe_conventions_raise_an_error(publish_weights, override):
    publish_weights({"conv1.weight": torch.zeros(1)})
    with pytest.raises(SetupError, match=r"INPUT.FORMAT RGB, MODEL.PIXEL_MEAN \[123.675"):
        build_pretrained_model(make_tiny_config("fpn", *override))


def test_weights_of_another_network_raise_an_error(publish_weights):
    publish_weights(build_torchvision_resnet("resnet18").state_dict())
    with pytest.raises(SetupError, match="no weights for most of the backbone"):
        build_pretrained_model(make_tiny_config("vgg"))


def test_a_failed_download_names_the_model(publish_weights):
    with pytest.raises(SetupError, match="Cannot download timm/anything"):
        build_pretrained_model(make_tiny_config("fpn"))
