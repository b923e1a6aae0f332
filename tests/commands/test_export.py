import errno
import json
import os
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from families import write_detr
from helpers import build_tiny_model, make_tiny_config, write_config

from da_det import Checkpointer, SetupError, add_da_config, export
from da_det.models.model_spec import resolve_model
from da_det.reporting.model_files import describe_da_det_dependency

CLASS_NAMES = ["disc", "square", "triangle"]
# Tracing time grows with the number of layers.
SHALLOW_BACKBONE = [
    *("MODEL.BACKBONE.NAME", "build_resnet_backbone", "MODEL.RESNETS.OUT_FEATURES", ["res2"]),
    *("MODEL.RPN.IN_FEATURES", ["res2"], "MODEL.ROI_HEADS.IN_FEATURES", ["res2"]),
    *("MODEL.ANCHOR_GENERATOR.SIZES", [[24]]),
]


def write_untrained_model(cfg, directory, **checkpoint_entries):
    Checkpointer(build_tiny_model(cfg), str(directory)).save_weights("saved")
    weights_path = directory / "saved.pth"
    torch.save(torch.load(weights_path) | checkpoint_entries, weights_path)
    return {"config": write_config(cfg, directory), "weights": weights_path}


def test_detectron2_loads_the_export(model, predict_with_detectron2, shapes, tmp_path):
    assert export(model, output=tmp_path)["needs"] == ""
    cfg = get_cfg()
    cfg.merge_from_file(str(tmp_path / "config.yaml"))
    assert (cfg.MODEL.META_ARCHITECTURE, cfg.MODEL.DEVICE) == ("GeneralizedRCNN", "cuda")
    assert not re.search(r"elsewhere|[ ']/\w", (tmp_path / "config.yaml").read_text())
    cfg.MODEL.WEIGHTS = str(tmp_path / cfg.MODEL.WEIGHTS)
    cfg.MODEL.DEVICE = "cpu"
    path = str(min(Path(shapes.target_directory).iterdir()))
    instances = DefaultPredictor(cfg)(read_image(path, "BGR"))["instances"]
    assert len(instances)
    assert instances.scores.allclose(predict_with_detectron2(path).scores)
    assert (tmp_path / "classes.txt").read_text().split() == CLASS_NAMES
    assert torch.load(tmp_path / "model.pth")["classes"] == CLASS_NAMES
    with pytest.raises(SetupError, match="exists already"):
        export(model, output=model)


@pytest.mark.parametrize(
    ("name", "format"), [("m.engine", None), ("m.pth", "onnx"), ("m.onnx", "detectron2")]
)
def test_unsupported_file_suffix_is_rejected(model, tmp_path, name, format):
    with pytest.raises(SetupError, match=r"formats are detectron2.*onnx"):
        export(model, output=tmp_path / name, format=format)
    assert not (tmp_path / name).exists()


def test_export_finishes_after_a_full_disk(model, tmp_path, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        assert (output / "model.pth").exists()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    output = tmp_path / "deploy.v2"
    resolved_model = resolve_model(model)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(CfgNode, "dump", raise_disk_full)
        export(model, output=output)
    export(model, output=output)
    names = sorted(path.name for path in output.iterdir())
    assert names == ["classes.txt", "config.yaml", "model.pth"]
    assert resolve_model(output).class_names == resolved_model.class_names


def test_model_that_needs_da_det_is_rejected_by_detectron2(tmp_path):
    assert "build_vgg16_backbone" in describe_da_det_dependency(make_tiny_config("vgg"))
    cfg = make_tiny_config("fpn", "DA.METHODS", ["restyle", "translator"])
    options = write_untrained_model(cfg, tmp_path)
    assert "translator" in export(**options, output=tmp_path / "out")["needs"]
    with pytest.raises(SetupError, match="cannot hold this model's translator"):
        export(**options, output=tmp_path / "model.onnx")
    with pytest.raises(KeyError):
        get_cfg().merge_from_file(str(tmp_path / "out/config.yaml"))
    cfg = get_cfg()
    add_da_config(cfg)
    cfg.merge_from_file(str(tmp_path / "out/config.yaml"))
    cfg.MODEL.WEIGHTS = str(tmp_path / "out/model.pth")
    assert DefaultPredictor(cfg).model.translator is not None


def test_dataset_names_and_class_map_are_exported(model, tmp_path):
    class_map = [["circle", "disc"], ["square", "disc"]]
    (tmp_path / "user.yaml").write_text(
        f"_BASE_: {model}/config.yaml\nDATASETS: {{TEST: [my_val]}}\nDA: {{CLASS_MAP: {class_map}}}"
    )
    export(model, config=tmp_path / "user.yaml", output=tmp_path / "out")
    cfg = resolve_model(tmp_path / "out").config
    assert DefaultPredictor(cfg).metadata.name == "my_val"
    # The second pair would rename one of the model's own classes.
    assert list(cfg.DA.CLASS_MAP) == class_map[:1]


def test_onnx_matches_detectron2_at_another_size_and_stores_thresholds(tmp_path):
    cfg = make_tiny_config("mask", *SHALLOW_BACKBONE)
    options = write_untrained_model(
        cfg, tmp_path, classes=CLASS_NAMES, score_thresholds={"disc": 0.7}
    )
    result = export(**options, output=tmp_path, format="onnx")
    assert result["check"]["agreed"] > 10
    reference_model = build_tiny_model(cfg, stock=True).eval()
    reference_model.load_state_dict(torch.load(options["weights"])["model"])
    pixels = torch.rand(3, 90, 150) * 255
    (expected,) = reference_model.inference([{"image": pixels}], do_postprocess=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    boxes, masks = session.run(["boxes", "masks"], {"image": pixels.numpy()})
    np.testing.assert_allclose(boxes[:3], expected.pred_boxes.tensor[:3].detach(), atol=0.01)
    np.testing.assert_allclose(masks[:3], expected.pred_masks[:3].detach(), atol=1e-3)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["score_thresholds"]) == {"disc": 0.7}


def test_wrong_graph_is_rejected_even_without_detections(tmp_path, monkeypatch):
    original_forward = FastRCNNConvFCHead.forward

    def scale_output_when_tracing(head, features):
        return original_forward(head, features) * (5 if torch.jit.is_tracing() else 1)

    monkeypatch.setattr(FastRCNNConvFCHead, "forward", scale_output_when_tracing)
    cfg = make_tiny_config("fpn", *SHALLOW_BACKBONE, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 1.0)
    with pytest.raises(SetupError, match="agrees with PyTorch on only"):
        export(**write_untrained_model(cfg, tmp_path), output=tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.slow
def test_hugging_face_model_gets_advice_for_its_own_library(tmp_path):
    with pytest.raises(SetupError, match=r"(?i)optimum") as error_info:
        export(write_detr(tmp_path / "detr"), output=tmp_path / "model.onnx")
    assert "Detectron2" not in str(error_info.value)
