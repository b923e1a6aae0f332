import pytest
import timm
import torch
from helpers import build_tiny_model, make_mapped_record, make_tiny_config
from torch.testing import assert_close

from da_det import SetupError
from da_det.models.checkpoint import Checkpointer


def make_timm_config(name, *overrides, **arguments):
    cfg = make_tiny_config(
        "fpn", "MODEL.BACKBONE.NAME", "build_timm_fpn_backbone", "DA.TIMM.NAME", name, *overrides
    )
    cfg.DA.TIMM.ARGUMENTS.update(arguments)
    return cfg


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resnet10t", {}),
        ("convnext_atto", {}),
        ("mobilenetv3_small_050", {}),
        ("swin_tiny_patch4_window7_224", {"strict_img_size": False, "depths": (1, 1, 1, 1)}),
    ],
)
def test_each_family_adapts_with_its_first_stages_frozen(name, arguments, storage):
    model = build_tiny_model(
        make_timm_config(name, "DA.METHODS", ["maf", "mean_teacher"], **arguments)
    )
    feature_maps = model.backbone.bottom_up(torch.randn(1, 3, 64, 96))
    assert [feature_map.shape[2] for feature_map in feature_maps.values()] == [16, 8, 4, 2]
    assert [feature_map.requires_grad for feature_map in feature_maps.values()] == [
        False,
        True,
        True,
        True,
    ]
    sum(model([make_mapped_record(), make_mapped_record(domain=1)]).values()).backward()
    assert not [
        key
        for key, parameter in model.named_parameters()
        if parameter.requires_grad and parameter.grad is None
    ]


def test_hub_weights_give_timms_own_features_even_in_training(monkeypatch):
    reference = timm.create_model("mobilenetv3_small_050", features_only=True)
    reference(torch.randn(4, 3, 64, 64))  # updates the running statistics
    model = build_tiny_model(make_timm_config("mobilenetv3_small_050"))
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: reference)
    Checkpointer(model).load("timm/mobilenetv3_small_050")
    pixels = torch.randn(1, 3, 64, 64)
    actual = list(model.train().backbone.bottom_up(pixels).values())
    assert_close(actual, reference.eval()(pixels)[1:], atol=1e-5, rtol=1e-3)
    with pytest.raises(SetupError, match=r"but DA\.TIMM\.NAME is"):
        Checkpointer(model).load("timm/resnet18")


@pytest.mark.parametrize(
    ("name", "message"), [("test_vit", "a pyramid needs"), ("resnet19", "Check the name")]
)
def test_a_model_without_a_pyramid_or_an_unknown_one_raises_an_error(name, message):
    with pytest.raises(SetupError, match=message):
        build_tiny_model(make_timm_config(name))


def test_a_discriminator_on_a_frozen_stage_raises_an_error():
    with pytest.raises(SetupError, match="res2 is frozen"):
        build_tiny_model(
            make_timm_config("resnet10t", "DA.METHODS", ["maf"], "DA.MAF.BLOCKS", ["res2"])
        )
