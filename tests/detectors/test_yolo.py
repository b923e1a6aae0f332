"""Ultralytics models, checked against that library's own predictor, loss and loader."""

import copy
import os
import shutil
import socket
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from families import CLASSES, build_yolo, predict_with_ultralytics
from helpers import make_mapped_record, run_python
from PIL import Image
from torchvision.ops import box_convert

import da_det
from da_det import SetupError
from da_det.detectors.yolo import import_ultralytics
from da_det.models.builder import load_detector
from da_det.models.model_spec import resolve_model

pytestmark = pytest.mark.skipif(not find_spec("ultralytics"), reason="an optional dependency")

TRAINING_ARGUMENTS = {"imgsz": 96, "box": 5.0, "cls": 0.7, "dfl": 1.2, "data": "/private"}


@pytest.fixture(autouse=True)
def _forbid_network(monkeypatch):
    """Fail each test that opens a connection, even if the library catches the error."""
    calls = []
    connect = socket.socket.connect

    def reject_call(*arguments, **_):
        calls.append(arguments)
        raise OSError("The network is mocked.")

    def connect_locally(connection, address):
        """Data loader workers communicate through Unix sockets."""
        is_local = connection.family == socket.AF_UNIX
        return connect(connection, address) if is_local else reject_call(address)

    monkeypatch.setattr(socket.socket, "connect", connect_locally)
    monkeypatch.setattr(socket, "getaddrinfo", reject_call)
    yield
    assert calls == []


def write_checkpoint(model, path, key="model"):
    """Write `model` in half precision. The trainer uses "ema", and "model" once it has finished."""
    content = {"model": None, key: copy.deepcopy(model).half(), "train_args": TRAINING_ARGUMENTS}
    torch.save(content, path)
    return path


def write_image(path, height=150, width=250):
    Image.fromarray(np.random.randint(0, 256, (height, width, 3), dtype=np.uint8)).save(path)
    return path


def predict_with_da_det(model_path, image_path):
    instances = da_det.Predictor(model_path)(image_path)
    columns = [instances.pred_boxes.tensor, instances.scores, instances.pred_classes]
    return torch.column_stack(columns)


def drop_empty_boxes(rows):
    """Ultralytics keeps boxes that lie in the padding, with no area. da_det drops them."""
    return rows[(rows[:, 2:4] > rows[:, :2]).all(1)]


def assert_same_detections(actual, expected):
    actual = drop_empty_boxes(actual)
    expected = drop_empty_boxes(expected)
    assert len(actual) == len(expected) > 0
    weights = torch.tensor([1, 1, 1, 1, 100, 1])
    distances = torch.cdist(actual * weights, expected * weights, p=torch.inf)
    assert distances.min(0).values.max() < 0.05


def build_fused_yolo(name, is_nms_free=False):
    model = build_yolo(name)
    model.end2end = is_nms_free
    return model.fuse(verbose=False)


def build_fine_tuned_yolo():
    """Loading weights for 80 classes gives a head wider class branches than its YAML file has."""
    model = build_yolo()
    model.load(build_yolo(class_names=[f"class {index}" for index in range(80)]), verbose=False)
    for branch in model.model[-1].cv3:
        branch[-1].bias.data.fill_(-2.0)
    assert model.model[-1].cv3[0][-1].in_channels == 80
    return model.eval()


MODEL_BUILDERS = {
    "v8": build_yolo,
    "v10": lambda: build_yolo("yolov10n.yaml"),
    "11": lambda: build_yolo("yolo11n.yaml"),
    "26": lambda: build_yolo("yolo26n.yaml"),
    "v8_fused": lambda: build_fused_yolo("yolov8n.yaml"),
    "26_fused": lambda: build_fused_yolo("yolo26n.yaml"),
    "26_fused_nms_free": lambda: build_fused_yolo("yolo26n.yaml", is_nms_free=True),
    "v8_fine_tuned": build_fine_tuned_yolo,
    "v8_grayscale": lambda: build_yolo(channels=1),
}


@pytest.mark.parametrize("variant", MODEL_BUILDERS)
def test_predictions_equal_those_of_ultralytics_before_and_after_export(variant, tmp_path):
    path = write_checkpoint(MODEL_BUILDERS[variant](), tmp_path / "best.pt", key="ema")
    image_path = write_image(tmp_path / "image.png")
    if "grayscale" in variant:
        Image.open(image_path).convert("L").save(image_path)
    expected = predict_with_ultralytics(path, image_path)
    assert_same_detections(predict_with_da_det(path, image_path), expected)

    da_det.export(weights=path, output=tmp_path / "export")
    exported_path = tmp_path / "export/model.pt"
    assert_same_detections(predict_with_ultralytics(exported_path, image_path), expected)
    assert b"/private" not in exported_path.read_bytes()


@pytest.mark.parametrize("variant", ["v8", "26"])
def test_losses_equal_those_of_ultralytics_with_running_statistics(variant, tmp_path):
    path = write_checkpoint(MODEL_BUILDERS[variant](), tmp_path / "best.pt")
    detector = load_detector(resolve_model(path).config)
    records = [make_mapped_record(height=58, width=96), make_mapped_record(height=58, width=96)]
    state_before = copy.deepcopy(detector.model.state_dict())
    detector.model.train()
    losses = detector.losses(records)
    torch.testing.assert_close(detector.model.state_dict(), state_before)

    reference = import_ultralytics().YOLO(str(path)).model
    reference.args = SimpleNamespace(**TRAINING_ARGUMENTS)
    images = torch.full((2, 3, 64, 96), 114.0)
    images[:, :, 3:61] = torch.stack([record["image"] for record in records])
    boxes = torch.cat([record["instances"].gt_boxes.tensor for record in records])
    boxes = (boxes + torch.tensor([0, 3, 0, 3])) / torch.tensor([96, 64, 96, 64])
    batch = {
        "img": images / 255,
        "bboxes": box_convert(boxes, "xyxy", "cxcywh"),
        "cls": torch.cat([record["instances"].gt_classes for record in records]),
        "batch_idx": torch.tensor([0, 0, 1, 1]),
    }
    expected = reference.loss(batch)[0] / 2
    assert expected.min() > 0
    actual = torch.stack([losses["loss_box"], losses["loss_cls"], losses["loss_dfl"]])
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("variant", ["26", "v8_fused", "26_fused_nms_free"])
def test_joint_losses_equal_separate_losses_and_reach_the_first_layer(variant, tmp_path):
    path = write_checkpoint(MODEL_BUILDERS[variant](), tmp_path / "best.pt")
    detector = load_detector(resolve_model(path).config)
    detector.model.train()
    source = make_mapped_record()
    target = make_mapped_record(boxes=[(10, 10, 70, 50), (2, 2, 30, 30)])
    forward_pass = detector.run([source, {"image": target["image"], "domain": 1}])
    assert detector.can_compute_joint_losses(forward_pass)
    actual = detector.compute_joint_losses(forward_pass, [target["instances"]], [])
    expected = (detector.losses([source]), detector.losses([target]))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    sum(actual[1].values()).backward()
    assert next(detector.model.parameters()).grad.abs().sum() > 0


def test_new_class_layers_keep_all_other_weights(tmp_path):
    path = write_checkpoint(build_yolo(), tmp_path / "best.pt")
    original = load_detector(resolve_model(path).config).model.state_dict()
    spec = resolve_model(path, classes=["a", "b"], overrides=["DA.NEW_CLASS_LAYERS", True])
    state = load_detector(spec.config, strict=False).model.state_dict()
    changed_keys = [key for key in state if not torch.equal(state[key], original[key])]
    assert [len(state[key]) for key in changed_keys] == [2] * 6


@pytest.mark.parametrize(
    ("name", "model_class", "message"),
    [
        ("yolov8n-seg.yaml", "SegmentationModel", "segmentation"),
        ("yolov8n-pose.yaml", "PoseModel", "pose"),
        ("yolov8n-obb.yaml", "OBBModel", "rotated"),
        ("yolov8n-cls.yaml", "ClassificationModel", "classification"),
        ("yolov8n-rtdetr.yaml", "RTDETRDetectionModel", "RTDETRDecoder"),
    ],
)
def test_unsupported_models_raise_an_error_that_names_the_task(
    name, model_class, message, tmp_path
):
    model = getattr(import_ultralytics().nn.tasks, model_class)(name, verbose=False)
    with pytest.raises(SetupError, match=message):
        resolve_model(write_checkpoint(model, tmp_path / "best.pt"))


def test_layers_that_differ_from_the_definition_raise_an_error(tmp_path):
    model = build_yolo()
    model.model[0].act = torch.nn.ReLU()
    with pytest.raises(SetupError, match="differ from those that its YAML definition builds"):
        resolve_model(write_checkpoint(model, tmp_path / "best.pt"))


def test_a_truncated_checkpoint_raises_an_error(tmp_path):
    path = write_checkpoint(build_yolo(), tmp_path / "best.pt")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(SetupError, match=r"Cannot read .*best\.pt"):
        resolve_model(path)


def test_a_file_named_as_a_published_model_is_not_replaced_by_a_download(tmp_path):
    path = write_checkpoint(build_yolo(), tmp_path / "yolov5n.pt")
    assert resolve_model(path).class_names == CLASSES


def test_a_missing_library_raises_an_error_that_names_the_package(tmp_path, monkeypatch):
    path = write_checkpoint(build_yolo(), tmp_path / "best.pt")
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    with pytest.raises(SetupError, match="pip install ultralytics"):
        resolve_model(path)


class DirectoryCreator:
    """Creates a directory when it is unpickled without restrictions."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_named_checkpoint_cannot_call_other_functions(tmp_path):
    path = tmp_path / "best.pt"
    torch.save({"model": build_yolo(), "extra": DirectoryCreator(tmp_path / "marker")}, path)
    with pytest.raises(SetupError, match="objects other than"):
        resolve_model(path)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("key", ["DA.DEFINITION", "MODEL.WEIGHTS", "DA.OUTSIDE_TEACHER.MODEL"])
def test_a_checkpoint_that_only_a_config_names_is_not_opened(key, tmp_path):
    path = write_checkpoint(build_yolo(), tmp_path / "best.pt")
    directory = tmp_path / "export"
    da_det.export(path, output=directory)
    other_path = shutil.copy(path, tmp_path / "other.pt")
    content = yaml.safe_load((directory / "config.yaml").read_text())
    *parents, name = key.split(".")
    node = content
    for parent in parents:
        node = node[parent]
    node[name] = str(other_path)
    (directory / "config.yaml").write_text(yaml.safe_dump(content))

    with pytest.raises(SetupError, match=r"other\.pt.* can execute code"):
        da_det.Predictor(config=directory / "config.yaml")
    resolve_model(other_path)
    assert da_det.Predictor(config=directory / "config.yaml").classes == CLASSES


def test_a_moved_export_opens_without_any_checkpoint_of_ultralytics(tmp_path):
    path = write_checkpoint(build_yolo(), tmp_path / "best.pt")
    image_path = write_image(tmp_path / "image.png", height=70, width=33)
    expected = predict_with_ultralytics(path, image_path)
    da_det.export(path, output=tmp_path / "export")
    directory = (tmp_path / "export").rename(tmp_path / "moved")
    path.unlink()
    (directory / "model.pt").unlink()
    assert_same_detections(predict_with_da_det(directory, image_path), expected)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["v8", "26_fused_nms_free"])
def test_onnx_export_agrees_with_pytorch(variant, tmp_path):
    pytest.importorskip("onnxruntime")
    path = write_checkpoint(MODEL_BUILDERS[variant](), tmp_path / "best.pt")
    image_path = write_image(tmp_path / "image.png")
    check = da_det.export(path, output=tmp_path / "model.onnx", image=image_path)["check"]
    assert check["agreed"] >= 0.95 * check["detections"] > 0


@pytest.mark.slow
def test_every_command_accepts_a_checkpoint_or_its_run(shapes, tmp_path):
    model = build_yolo(class_bias=-0.3)  # some scores exceed 0.5
    path = write_checkpoint(model, tmp_path / "best.pt")
    teacher_path = write_checkpoint(build_yolo(), tmp_path / "teacher.pt")
    data = {"source": shapes.source, "target": shapes.target_directory}
    run = tmp_path / "run"
    overrides = ["SOLVER.BASE_LR", 1e-6]  # at the default, a random model soon detects nothing
    summary = da_det.adapt(
        weights=path, teacher=teacher_path, output=run, steps=2, overrides=overrides, **data
    )
    assert summary["model"] == str(run / "model.pt")

    other_path = run / (summary["candidate"] or "original.pt")
    assert other_path.is_file(), summary["reason"]
    models = [import_ultralytics().YOLO(str(file)) for file in (run / "model.pt", other_path)]
    assert all(list(model.names.values()) == CLASSES for model in models)
    assert not torch.equal(*(next(model.model.parameters()) for model in models))
    adapted_path = run / (summary["candidate"] or "model.pt")
    assert resolve_model(adapted_path).read_training_fingerprints()

    comparison = da_det.compare(path, adapted_path, output=tmp_path / "comparison", **data)
    assert Path(comparison["model"]) in (path, adapted_path)
    overrides = ["DA.SURVEY.IMAGES", 2, "DA.SELECTION.IMAGES", 4]
    ranking = da_det.survey(path, output=tmp_path / "survey", overrides=overrides, **data)
    assert list(ranking["targets"][0]["findings"]) == CLASSES
    assert "AP50" in da_det.evaluate(path, dataset=shapes.test)["bbox"]
    da_det.predict(
        path, images=shapes.target_directory, output=tmp_path / "predictions", draw=False
    )
    assert (tmp_path / "predictions/predictions.json").exists()
    da_det.suggest(run, output=tmp_path / "suggestions", count=2)
    assert len(list((tmp_path / "suggestions").rglob("*.png"))) >= 2

    path.unlink()
    summary = da_det.adapt(
        run, labelled=shapes.test, teacher="none", output=tmp_path / "continued", steps=3
    )
    assert summary["model"] == str(tmp_path / "continued/model.pt")
    search = {"SOLVER.BASE_LR": [1e-4, 2e-4]}
    summary = da_det.sweep(
        teacher_path, search=search, teacher="none", output=tmp_path / "sweep", steps=2, **data
    )
    assert summary["model"] == str(tmp_path / "sweep/model.pt")


_OFFLINE_SCRIPT = """
import os, socket, sys
calls = []
def reject_call(*arguments, **_):
    calls.append(arguments)
    raise OSError("The network is mocked.")
connect = socket.socket.connect
socket.socket.connect = lambda connection, address: (
    connect(connection, address) if connection.family == socket.AF_UNIX else reject_call(address)
)
socket.getaddrinfo = reject_call
"""


@pytest.mark.slow
def test_a_new_process_makes_no_network_call_and_its_result_needs_no_da_det(
    shapes, tmp_path, monkeypatch
):
    pytest.importorskip("onnx")
    path = write_checkpoint(build_yolo(), tmp_path / "best.pt")
    adapt_script = """
for name in [name for name in os.environ if name.startswith("YOLO_")]:
    del os.environ[name]
import da_det
assert "ultralytics" not in sys.modules
model, source, target, output = sys.argv[1:]
da_det.adapt(model, source=source, target=target, output=output, steps=2, teacher="none")
assert not sys.modules["ultralytics"].utils.is_online()
assert calls == [], calls
"""
    arguments = (path, shapes.source, shapes.target_directory, tmp_path / "run")
    run_python("-c", _OFFLINE_SCRIPT + adapt_script, *arguments, fresh=True)

    export_script = """
sys.modules["da_det"] = sys.modules["detectron2"] = None
from ultralytics import YOLO
YOLO(sys.argv[1]).export(format="onnx", simplify=False)
"""
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path / "settings"))
    run_python("-c", _OFFLINE_SCRIPT + export_script, tmp_path / "run/model.pt", fresh=True)
    assert (tmp_path / "run/model.onnx").stat().st_size > 0
