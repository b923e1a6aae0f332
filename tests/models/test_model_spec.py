import sys

import pytest
import torch
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from helpers import ROOT, build_tiny_model, make_tiny_config

from da_det import SetupError, export
from da_det.models.config_loading import get_packaged_config
from da_det.models.model_spec import resolve_model

PLUGIN_SOURCE = """
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead

@ROI_BOX_HEAD_REGISTRY.register()
class CustomHead(FastRCNNConvFCHead):
    pass

def add_custom_config(cfg):
    cfg.MODEL.WIDTH, cfg.MODEL.UNSET = 1, "default"
"""


def resolve_config(model=None, **options):
    return resolve_model(model, **options).config


@pytest.fixture(autouse=True)
def _isolate(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


def test_a_run_gives_its_weights_and_classes_on_this_machine(tmp_path):
    torch.save({"classes": ["disc", "square", "triangle"]}, tmp_path / "model_final.pth")
    (tmp_path / "config.yaml").write_text(make_tiny_config("fpn", "MODEL.DEVICE", "cuda").dump())
    cfg = resolve_config(tmp_path, overrides=["SEED", "7"])
    assert (cfg.MODEL.DEVICE, cfg.SEED) == ("cpu", 7)
    assert list(cfg.DA.CLASSES) == ["disc", "square", "triangle"]
    for name in ("model.pth", "model_final.pth", "model_best.pth"):
        (tmp_path / name).touch()
    (tmp_path / "config.yaml").write_text("SEED: 1")
    assert resolve_config(tmp_path).MODEL.WEIGHTS.endswith("model.pth")
    assert resolve_config(tmp_path / "model_best.pth").MODEL.WEIGHTS.endswith("model_best.pth")


def test_detectron2_weights_get_the_names_of_their_training_set(shapes):
    def get_class_names(train, count):
        overrides = ["DATASETS.TRAIN", [train], "MODEL.ROI_HEADS.NUM_CLASSES", count]
        return resolve_config(config="demo.yaml", overrides=overrides).DA.CLASSES

    assert get_class_names(shapes.source, 3) == ("disc", "square", "triangle")
    assert get_class_names("coco_2017_train", 80)[:2] == ("person", "bicycle")
    assert get_class_names("coco_2017_train", 3) == get_class_names("elsewhere.json", 3) == ()


def test_an_import_registers_components_and_keys_and_export_names_it(tmp_path):
    (tmp_path / "custom_heads.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "custom.yaml").write_text(
        f"_BASE_: {ROOT}/configs/demo.yaml\nMINE: {{A: '(1, 2)'}}\n"
        "MODEL: {WIDTH: 3, ROI_BOX_HEAD: {NAME: CustomHead}}"
    )
    with pytest.raises(SetupError, match=r"MODEL\.WIDTH.*--import"):
        resolve_config(config="custom.yaml")
    try:
        for name in ("custom_heads.py", "custom_heads"):
            cfg = resolve_config(
                config="custom.yaml", imports=[name], overrides=["MODEL.WIDTH", "4"]
            )
            assert (cfg.MODEL.WIDTH, cfg.MODEL.UNSET, cfg.MINE.A) == (4, "default", (1, 2))
        torch.save({"model": build_tiny_model(cfg, stock=True).state_dict()}, "custom.pth")
        result = export(config="custom.yaml", weights="custom.pth", imports=name, output="out")
        assert "custom_heads" in result["needs"] and "da_det" not in result["needs"]
    finally:
        del ROI_BOX_HEAD_REGISTRY._obj_map["CustomHead"], sys.modules["custom_heads"]


def test_a_dump_from_another_version_of_detectron2_loads(tmp_path):
    (tmp_path / "dump.yaml").write_text(make_tiny_config("fpn").dump() + "NEWER_KEY: 1\n")
    assert resolve_config(config="dump.yaml").NEWER_KEY == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": None}, "Name a model"),
        ({"model": "nowhere"}, "nowhere is not the directory"),
        ({"config": "gone.yaml"}, "no config gone.yaml"),
        ({"config": "code.yaml"}, "code.yaml"),
        ({"config": "missing.py"}, "missing.py"),
        ({"classes": ["a"]}, "NUM_CLASSES is 3"),
        ({"imports": ["gone"]}, "Cannot import gone"),
        ({"imports": ["json.py"]}, "another module is called json"),
        ({"overrides": ["MODEL.WEIGHT", "x"]}, "MODEL.WEIGHT"),
        ({"overrides": ["MODEL.ROI_HEADS.NAME", "Custom"]}, "Custom.*--import"),
    ],
)
def test_a_bad_model_is_named(options, message, tmp_path):
    (tmp_path / "code.yaml").write_text("SEED: !!python/object/apply:os.mkdir [ran]")
    (tmp_path / "json.py").touch()
    with pytest.raises(SetupError, match=message):
        resolve_config(**{"config": get_packaged_config("demo.yaml")} | options)
    assert not (tmp_path / "ran").exists()


def test_a_config_keeps_the_weights_that_it_names(tmp_path):
    for directory in ("trained", "configs"):
        (tmp_path / directory).mkdir()
        torch.save({}, tmp_path / directory / "model.pth")
    named_weights = str(tmp_path / "trained/model.pth")
    (tmp_path / "configs/mine.yaml").write_text(f"MODEL: {{WEIGHTS: {named_weights}}}")
    assert resolve_model(config="configs/mine.yaml").weights == named_weights


def test_settings_never_replace_the_overrides_of_the_user():
    model = resolve_model(config="demo.yaml", overrides=["SEED", "7"])
    cfg = model.apply_settings({"SEED": 1, "SOLVER.MAX_ITER": 9}).config
    assert (cfg.SEED, cfg.SOLVER.MAX_ITER) == (7, 9)
