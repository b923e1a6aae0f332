"""The methods train in the plain loop, the LazyConfig and the custom detector of examples/."""

import runpy
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from detectron2.config import LazyCall, LazyConfig
from detectron2.data import MetadataCatalog
from detectron2.data.transforms import RandomContrast
from detectron2.layers import ShapeSpec
from detectron2.modeling.backbone.resnet import BasicBlock, ResNet
from helpers import ALL_METHODS, ROOT, SELF_CONTAINED, unload_module, write_config
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

import da_det

WEIGHT_KEY = "roi_heads.box_head.fc1.weight"


def assert_methods_trained(checkpoint, num_steps):
    """The saved model is the teacher, which lags behind the student."""
    training_state = checkpoint["training"]
    weights = checkpoint["model"]
    assert training_state["methods.MeanTeacher.steps"] == num_steps
    assert not torch.equal(weights[WEIGHT_KEY], training_state[WEIGHT_KEY])
    assert weights["translator.change.weight"].any()  # it is initialised to zero
    assert {"DAFaster", "MAF"} <= {key.split(".")[1] for key in training_state}


def test_plain_loop_trains_every_method(run_config, tmp_path, monkeypatch):
    cfg = run_config("DA.METHODS", ALL_METHODS, "DA.MEAN_TEACHER.MEMORY", 1.0, "SOLVER.MAX_ITER", 2)
    monkeypatch.setattr(sys, "argv", ["", "--config-file", str(write_config(cfg, tmp_path))])
    variables = runpy.run_path(str(ROOT / "examples/plain_loop.py"))
    assert_methods_trained(torch.load(Path(cfg.OUTPUT_DIR, "model_final.pth")), 2)
    assert {"loss_outside_cls", "loss_da_instance", "loss_translator"} <= variables["losses"].keys()
    augmentations = variables["loader"].dataset.mapper.mapper.augmentations.augs
    assert isinstance(augmentations[-1], RandomContrast)


def load_tiny_lazy_config(shapes):
    cfg = LazyConfig.load(str(ROOT / "examples/lazy_config.py"))
    cfg.model.backbone.bottom_up.stages = [
        LazyCall(ResNet.make_stage)(
            block_class=BasicBlock,
            num_blocks=1,
            in_channels=in_channels,
            out_channels=out_channels,
            stride=stride,
        )
        for in_channels, out_channels, stride in (
            (64, 16, 1),
            (16, 24, 2),
            (24, 32, 2),
            (32, 40, 2),
        )
    ]
    cfg.model.update(pixel_std=[64.0] * 3, rois_per_image=4)
    cfg.model.proposal_generator.post_nms_topk = 8, 8
    cfg.model.roi_heads.box_head.fc_dims = [16]
    cfg.model.roi_heads.box_predictor.input_shape = ShapeSpec(channels=16)
    cfg.model.methods[-1].update(memory=4.0, burn_in=0.0)
    other_methods = set(SELF_CONTAINED) - {method.name for method in cfg.model.methods}
    cfg.model.methods.extend([LazyCall(da_det.method)(name=name) for name in sorted(other_methods)])
    loader = cfg.dataloader.train
    loader.update(target=shapes.target_directory, total_batch_size=2, num_workers=0)
    loader.dataset.update(json_file=shapes.source, image_root=shapes.source.removesuffix(".json"))
    loader.mapper.augmentations[0].short_edge_length = 64
    return cfg


@pytest.mark.filterwarnings("ignore:pkg_resources")
def test_lazy_config_trains_and_resumes(shapes, tmp_path):
    train = runpy.run_path(str(ROOT / "examples/lazy_train_net.py"))["train"]
    for max_iter in (1, 2):
        cfg = load_tiny_lazy_config(shapes)
        cfg.train.update(device="cpu", max_iter=max_iter, output_dir=str(tmp_path))
        train(cfg, resume=True)
        MetadataCatalog.remove("source")
    checkpoint = torch.load(tmp_path / "model_final.pth")
    assert_methods_trained(checkpoint, 2)
    assert len(checkpoint["labelled_digests"]) == 10


@pytest.mark.slow
def test_custom_detector_adapts_and_torchvision_loads_result(shapes, tmp_path, monkeypatch):
    unload_module("own_detector", monkeypatch)
    build_model = partial(
        fasterrcnn_mobilenet_v3_large_320_fpn, num_classes=4, weights_backbone=None
    )
    torch.save(build_model().state_dict(), tmp_path / "your.pth")
    overrides = ["INPUT.MIN_SIZE_TRAIN", [64], "INPUT.MIN_SIZE_TEST", 64, "SOLVER.IMS_PER_BATCH", 2]
    overrides += ["DA.SURVEY.IMAGES", 0, "DA.SELECTION.IMAGES", 2, "DA.MEAN_TEACHER.BURN_IN", 0.0]
    with patch.dict(da_det.DETECTORS):
        summary = da_det.adapt(
            config="mobile_rcnn",
            weights=tmp_path / "your.pth",
            imports=[ROOT / "examples/own_detector.py"],
            overrides=overrides,
            source=shapes.source,
            target=shapes.target_directory,
            steps=1,
            output=tmp_path / "run",
        )
    assert summary["classes"] == ["disc", "square", "triangle"]
    assert "loss_target_classifier" in (tmp_path / "run/adaptation/metrics.json").read_text()
    build_model().load_state_dict(torch.load(summary["model"])["model"])
