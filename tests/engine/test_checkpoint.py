import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from helpers import build_tiny_model, make_tiny_config
from torch.testing import assert_close

from da_det import SetupError
from da_det.engine.run import load_config
from da_det.models.checkpoint import Checkpointer
from da_det.utils.unpickle import read_weights_file


@pytest.fixture
def model():
    return build_tiny_model(make_tiny_config("fpn"))


def test_failed_save_keeps_previous_checkpoint(model, tmp_path):
    checkpointer = Checkpointer(model, str(tmp_path))
    checkpointer.save("model", iteration=1)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        checkpointer.save("model", iteration=lambda: 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["last_checkpoint", "model.pth"]
    assert torch.load(tmp_path / "model.pth", weights_only=True)["iteration"] == 1


def test_model_zoo_imagenet_weights_load_by_suffix(model, tmp_path):
    expected = build_tiny_model(make_tiny_config("fpn")).backbone.bottom_up.state_dict()
    arrays = {key: value.numpy() for key, value in expected.items()}
    content = {"model": arrays, "__author__": "test", "matching_heuristics": True}
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps(content))
    Checkpointer(model).load(str(tmp_path / "zoo.pkl"))
    assert_close(model.backbone.bottom_up.state_dict(), expected)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_arrays_load_from_every_pickle_protocol(tmp_path, protocol):
    arrays = OrderedDict(weight=np.arange(6, dtype=np.float32), empty=np.zeros(0), step=np.int64(3))
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps({"model": arrays}, protocol))
    np.testing.assert_equal(read_weights_file(str(tmp_path / "zoo.pkl")), {"model": arrays})


def test_python_2_caffe2_blobs_load(tmp_path):
    (tmp_path / "c2.pkl").write_bytes(
        b"\x80\x02}U\x05blobs}U\x07conv1_wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        b"K\x00\x85U\x01b\x87R(K\x01K\x02\x85cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNN"
        b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x08\x00\x00\x80?\x00\x00\x00\xc0tbss."
    )
    assert read_weights_file(str(tmp_path / "c2.pkl"))["blobs"]["conv1_w"].tolist() == [1, -2]


@pytest.mark.parametrize("name", ["code.pth", "code.pyth", "code.pkl"])
def test_weights_file_executes_no_code(model, tmp_path, monkeypatch, capsys, name):
    class PrintOnLoad:
        def __reduce__(self):
            return print, ("the code ran",)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # commonly set for old scripts
    dump = pickle.dump if name.endswith("pkl") else torch.save
    with (tmp_path / name).open("wb") as file:
        dump({"model": {}, "extra": PrintOnLoad()}, file)
    with pytest.raises(SetupError, match="objects other than tensors"):
        Checkpointer(model).load(str(tmp_path / name))
    assert "the code ran" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("SEED: !!python/object/apply:eval ['len([1])']", "Python code"),
        ("_BASE_: top.yaml", "_BASE_"),
        ("", "Cannot use the config"),
    ],
)
def test_invalid_base_config_raises(tmp_path, content, message):
    (tmp_path / "top.yaml").write_text("_BASE_: middle.yaml")
    (tmp_path / "middle.yaml").write_text("_BASE_: base.yaml")
    (tmp_path / "base.yaml").write_text(content)
    with pytest.raises(SetupError, match=message):
        load_config(tmp_path / "top.yaml")


def test_numpy_scalars_are_stored_as_python_numbers(model, tmp_path):
    Checkpointer(model, str(tmp_path)).save("model", hook={"scores": [np.float64(2)]})
    assert torch.load(tmp_path / "model.pth", weights_only=True)["hook"] == {"scores": [2]}


def test_newer_format_version_raises(model, tmp_path):
    torch.save({"format_version": 2}, tmp_path / "new.pth")
    with pytest.raises(SetupError, match=r"format version 2.*Upgrade"):
        Checkpointer(model).load(str(tmp_path / "new.pth"))


@pytest.mark.parametrize("library", ["aldi", "adaptive_teacher"])
def test_teacher_is_loaded_from_other_libraries(library, tmp_path):
    cfg = make_tiny_config("fpn")
    teacher, student, stock_model = (build_tiny_model(cfg, stock=True) for _ in range(3))
    content = {"model": student.state_dict(), "ema": teacher.state_dict(prefix="model.")}
    if library == "adaptive_teacher":
        ensemble = torch.nn.ModuleDict({"modelTeacher": teacher, "modelStudent": student})
        content = {"model": ensemble.state_dict()}
    torch.save(content, tmp_path / "ensemble.pth")
    Checkpointer(stock_model).load(str(tmp_path / "ensemble.pth"))
    assert_close(stock_model.state_dict(), teacher.state_dict(), atol=0, rtol=0)
