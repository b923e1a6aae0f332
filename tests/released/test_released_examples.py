"""The docs and examples of release 0.4.0 run against the current package."""

import json
import pkgutil
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import yaml
from detectron2.config import LazyCall, LazyConfig
from detectron2.data import MetadataCatalog
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from detectron2.modeling.backbone.resnet import BasicBlock, ResNet
from helpers import unload_module
from pycocotools.coco import COCO
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

import da_det
from da_det.cli import main
from da_det.engine.run import load_config

pytestmark = pytest.mark.usefixtures("project_directory")

DATASETS = ["DATASETS.TRAIN", "['data/source.json']", "DATASETS.TARGET", "['data/new_site']"]
ONE_STEP = ["SOLVER.MAX_ITER", "1"]
COMMANDS = ["adapt", "sweep", "suggest", "compare", "check", "predict", "evaluate", "export"]


@pytest.fixture(autouse=True)
def restore_registries():
    with (
        patch.dict(da_det.METHODS),
        patch.dict(da_det.VALIDATORS),
        patch.dict(da_det.DETECTORS),
        patch.dict(ROI_BOX_HEAD_REGISTRY._obj_map),  # Detectron2 cannot unregister a class.
    ):
        yield


def run_script(path, *arguments):
    with patch.object(sys, "argv", [path, *arguments]):
        return runpy.run_path(path, run_name="__main__")


def run_shell_block(code):
    """Run the commands that need only the archived files. Training is limited to one step."""
    for line in code.replace("\\\n", "").splitlines():
        match shlex.split(line, comments=True):
            case ["da-det", "adapt" | "sweep" as command, *arguments]:
                main([command, *arguments, *ONE_STEP])
            case ["da-det", *arguments]:
                main(arguments)
            case ["python", "tools/train_net.py", *arguments] if "MODEL.WEIGHTS" in arguments:
                run_script("tools/train_net.py", *arguments, *ONE_STEP)


def run_page(path):
    """Run the Python and shell blocks of a Markdown file, and return the Python namespace."""
    namespace = {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", Path(path).read_text(), re.S):
        if language == "python":
            exec(code, namespace)
        else:
            run_shell_block(code)
    return namespace


def read_documentation():
    return "".join(path.read_text() for path in Path().rglob("*.md"))


@pytest.mark.slow
def test_readme_commands_run():
    run_page("README.md")
    assert COCO("to_label/labels.json").imgs
    assert json.loads(Path("measured/summary.json").read_text())["evidence"]["basis"] == "labelled"
    assert COCO("found/predictions.json").anns


@pytest.mark.slow
def test_commands_page_runs(restore_run):
    restore_run("finished/train_net", "output/new_site")
    namespace = run_page("docs/commands.md")
    best_detection = COCO("output/found/predictions.json").imgToAnns[1][0]
    onnx_boxes = namespace["boxes"]
    assert onnx_boxes[0, :2] == pytest.approx(best_detection["bbox"][:2], abs=0.01)
    assert len(namespace["predictor"](namespace["pixels"].transpose(1, 2, 0))["instances"]) > 0


def test_training_page_runs():
    namespace = run_page("docs/training.md")
    assert namespace["class_names"] == ["disc", "square", "triangle"]
    assert len(namespace["found"][0]) > 0


def test_custom_method_trains():
    cfg = load_config("your.yaml", ["MODEL.WEIGHTS", "your.pth", *ONE_STEP])
    Path("your.yaml").write_text(cfg.dump())
    trainer = run_page("docs/plugging_in.md")["trainer"]
    assert trainer.storage.history("loss_mean_match").latest() > 0


def test_custom_validator_receives_documented_fields():
    count_objects = run_page("docs/selection.md")["objects"]
    box_tables = []

    @da_det.VALIDATORS.register("recording")
    def record_detections(outputs):
        box_tables.append(outputs.found)
        return count_objects(outputs)

    overrides = ["DA.SELECTION.VALIDATOR", "recording", "MODEL.WEIGHTS", "your.pth"]
    overrides += [*DATASETS, *ONE_STEP, "OUTPUT_DIR", "run"]
    run_script("tools/train_net.py", "--config-file", "your.yaml", *overrides)
    assert json.loads(Path("run/summary.json").read_text())["validator"] == "recording"
    table = box_tables[0]
    assert len(table.image) == len(table.label) == len(table.score) == len(table.crowd) > 0
    assert 0 <= table.boxes.min() < table.boxes.max() <= 1


def test_documented_names_can_be_imported():
    names = set(re.findall(r"\bda_det(?:\.\w+)+", read_documentation()))
    assert "da_det.data.images.read_image" in names
    for name in names:
        assert pkgutil.resolve_name(name) is not None, name


def test_documented_config_keys_can_be_overridden():
    keys = set(re.findall(r"(?<!cfg\.)\b(?:DA|DATASETS)(?:\.[A-Z_0-9]+)+", read_documentation()))
    assert len(keys) > 30
    released_config = yaml.safe_load(Path("your.yaml").read_text())
    overrides = []
    for key in keys:
        value = released_config
        for part in key.split("."):
            value = value[part]
        if not isinstance(value, dict):
            overrides += [key, repr(value)]
    cfg = load_config("", overrides)
    assert released_config["DA"]["SURVEY"]["IMAGES"] == cfg.DA.SURVEY.IMAGES == 4


def test_documented_flags_exist(capsys):
    for command in COMMANDS:
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
    flag_pattern = r"--[a-z][a-z-]+"
    documented_flags = set(re.findall(flag_pattern, Path("docs/commands.md").read_text()))
    assert documented_flags <= set(re.findall(flag_pattern, capsys.readouterr().out))


@pytest.mark.parametrize(("script", "weights"), [("plain_loop", "your.pth"), ("plug_in", "")])
def test_example_script_adapts(script, weights):
    """plug_in.py has a custom box head, which your.pth does not fit."""
    overrides = ["MODEL.WEIGHTS", weights, "DA.MEAN_TEACHER.BURN_IN", "0.0", "OUTPUT_DIR", "run"]
    overrides += [*DATASETS, "SOLVER.MAX_ITER", "2"]
    namespace = run_script(f"examples/{script}.py", "--config-file", "your.yaml", *overrides)
    losses = namespace.get("losses") or namespace["trainer"].storage.histories()
    assert "loss_target_cls" in losses
    assert torch.load("run/model_final.pth")["model"]


@pytest.mark.slow
def test_custom_detector_adapts(monkeypatch):
    unload_module("own_detector", monkeypatch)
    model = fasterrcnn_mobilenet_v3_large_320_fpn(num_classes=4, weights_backbone=None)
    torch.save(model.state_dict(), "mobile.pth")
    overrides = ["INPUT.MIN_SIZE_TRAIN", [64], "INPUT.MIN_SIZE_TEST", 64, "DA.SURVEY.IMAGES", 0]
    overrides += ["DA.SELECTION.IMAGES", 2, "SOLVER.IMS_PER_BATCH", 2]
    summary = da_det.adapt(
        config="mobile_rcnn",
        weights="mobile.pth",
        imports=["examples/own_detector.py"],
        overrides=overrides,
        source="data/source.json",
        target="data/labelled",
        steps=1,
        output="run",
    )
    assert "loss_classifier" in Path("run/adaptation/metrics.json").read_text()
    model.load_state_dict(torch.load(summary["model"])["model"], strict=True)


@pytest.mark.filterwarnings("ignore:pkg_resources")
def test_lazy_config_trains():
    cfg = LazyConfig.load("examples/lazy_config.py")
    cfg.train.update(device="cpu", max_iter=2, output_dir="run")
    cfg.model.backbone.bottom_up.stages = [
        LazyCall(ResNet.make_stage)(
            block_class=BasicBlock,
            num_blocks=1,
            in_channels=in_channels,
            out_channels=out_channels,
            stride=stride,
        )
        for in_channels, out_channels, stride in ((64, 8, 1), (8, 12, 2), (12, 16, 2), (16, 20, 2))
    ]
    cfg.model.pixel_std = [64.0] * 3
    cfg.model.proposal_generator.post_nms_topk = 8, 8
    cfg.model.roi_heads.box_head.fc_dims = [16]
    cfg.model.roi_heads.box_predictor.input_shape = ShapeSpec(channels=16)
    cfg.dataloader.train.update(total_batch_size=2, num_workers=0)
    cfg.dataloader.train.mapper.augmentations[0].short_edge_length = 64
    runpy.run_path("examples/lazy_train_net.py")["train"](cfg)
    MetadataCatalog.remove("source")
    assert torch.load("run/model_final.pth")["iteration"] == 1
