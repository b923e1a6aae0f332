import families
import pytest
import torch
from detectron2.modeling import RetinaNet
from helpers import call_with_seed, make_mapped_record
from torch.testing import assert_close

from da_det import export
from da_det.engine.run import load_config


@pytest.fixture
def retinanet(tmp_path):
    return families.build_detector("dense", tmp_path / "model")


def test_the_model_zoos_anchor_size_expression_is_evaluated():
    sizes = load_config(families.MODEL_ZOO / "Base-RetinaNet.yaml").MODEL.ANCHOR_GENERATOR.SIZES
    base_sizes = (32, 64, 128, 256, 512)
    assert sizes == [[size, size * 2 ** (1 / 3), size * 2 ** (2 / 3)] for size in base_sizes]


def test_retinanet_has_the_losses_and_detections_of_detectron2(retinanet, storage):
    reference_model = RetinaNet(retinanet.cfg)
    reference_model.load_state_dict(retinanet.model.state_dict())
    batch = [make_mapped_record(), make_mapped_record(56, 72, boxes=())]
    expected_losses = call_with_seed(reference_model, batch)
    assert_close(call_with_seed(retinanet.losses, batch), expected_losses, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        for actual, expected in zip(
            retinanet.predict(batch), reference_model.eval()(batch), strict=True
        ):
            assert_close(actual.scores, expected["instances"].scores, atol=1e-4, rtol=0)


def test_retinanets_formula_uses_its_focal_loss(retinanet):
    # At a score of 0.5 the focusing terms cancel, and the odds are (1 - alpha) / alpha.
    assert retinanet.calibrate_scores(torch.tensor(0.5)).item() == pytest.approx(0.75)


def test_pseudo_labels_do_not_update_the_loss_normalizer(retinanet, storage):
    forward_pass = retinanet.run([make_mapped_record(), make_mapped_record(domain=1)])
    expected = retinanet.model.loss_normalizer
    retinanet.pseudo_losses(forward_pass, [make_mapped_record(boxes=())["instances"]], [])
    assert retinanet.model.loss_normalizer == expected


def test_fcos_treats_an_image_without_objects_as_background(tmp_path, storage):
    fcos = families.build_detector("lazy_config", tmp_path / "model")
    losses = fcos.losses([make_mapped_record(boxes=())])
    assert losses["loss_fcos_cls"] > 0
    assert losses["loss_fcos_loc"] == losses["loss_fcos_ctr"] == 0
    assert [name for name in losses if fcos.is_box_loss(name)] == ["loss_fcos_loc", "loss_fcos_ctr"]


@pytest.mark.slow
def test_retinanet_exports_as_onnx(tmp_path):
    model = families.write_model("dense", tmp_path / "model")
    check = export(**vars(model), output=tmp_path / "model.onnx")["check"]
    assert check["agreed"] >= 0.95 * check["detections"] > 0


def test_the_coarsest_pyramid_levels_run_in_float32(retinanet):
    top_block = retinanet.model.backbone.top_block
    with torch.autocast("cpu", torch.bfloat16):
        levels = top_block(torch.rand(2, top_block.p6.in_channels, 2, 2).bfloat16())
    assert [level.dtype for level in levels] == [torch.float32] * 2
