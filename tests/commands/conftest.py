import pytest
import torch
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from helpers import make_tiny_config


@pytest.fixture(scope="session")
def model(shapes, tmp_path_factory):
    """A run directory from a machine that had a GPU and other datasets."""
    directory = tmp_path_factory.mktemp("run")
    cfg = make_tiny_config("fpn", "MODEL.DEVICE", "cuda", "DATASETS.TRAIN", ["elsewhere.json"])
    (directory / "config.yaml").write_text(cfg.dump())
    checkpoint = torch.load(shapes.weights) | {"classes": ["disc", "square", "triangle"]}
    torch.save(checkpoint, directory / "model_final.pth")
    return directory


@pytest.fixture
def copy_model(model, tmp_path):
    """Returns a copy of `model` whose checkpoint has the given extra entries."""

    def copy_with_entries(**entries):
        directory = tmp_path / "copied_run"
        directory.mkdir()
        (directory / "config.yaml").write_text((model / "config.yaml").read_text())
        torch.save(torch.load(model / "model_final.pth") | entries, directory / "model_final.pth")
        return directory

    return copy_with_entries


@pytest.fixture(scope="session")
def predict_with_detectron2(shapes):
    """Returns the detections of unmodified Detectron2 in a file, with the weights of `model`."""
    overrides = "MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "MODEL.WEIGHTS", shapes.weights
    predictor = DefaultPredictor(make_tiny_config("fpn", *overrides))
    return lambda path: predictor(read_image(str(path), "BGR"))["instances"].to("cpu")
