import gc
import json
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage
from filelock import FileLock
from helpers import (
    ROOT,
    build_tiny_model,
    make_tiny_config,
    run_python,
    write_cityscapes,
    write_oracle_predictions,
    write_tiny_backbone,
)
from hypothesis import settings

from da_det.config import override_config
from da_det.data.images.synthetic import write_shapes

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
gc.freeze()  # later collections skip the objects that importing PyTorch created


@pytest.fixture(scope="session", autouse=True)
def _disconnect_model_hub(tmp_path_factory):
    """No test downloads a model or finds a downloaded one, in this process or its children."""
    cache_directory = str(tmp_path_factory.mktemp("model_hub"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": cache_directory}.items():
            patch.setenv(name, str(value))
            patch.setattr(f"huggingface_hub.constants.{name}", value)
        yield


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # Results must not depend on the CPU's instruction set, in this process or its children.
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    seed_all_rng(0)


@pytest.fixture
def forked(monkeypatch):
    """Fork processes instead of spawning them, which skips imports and keeps a test's patches."""
    fork_processes = partial(torch.multiprocessing.start_processes, start_method="fork")
    monkeypatch.setattr(torch.multiprocessing, "spawn", fork_processes)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


@pytest.fixture
def storage():
    with EventStorage() as event_storage:
        yield event_storage


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Small labelled datasets, a teacher's predictions, and weights of the tiny FPN detector."""
    root = tmp_path_factory.mktemp("shapes")
    seed_all_rng(0)
    model = build_tiny_model(make_tiny_config("fpn"), stock=True)
    torch.save({"model": model.state_dict()}, root / "start.pth")
    source = write_shapes(root / "clear", 10, hazy=False, seed=0)
    target = write_shapes(root / "hazy", 10, hazy=True, seed=1)
    teacher = write_oracle_predictions([source, target], root / "teacher.json")
    # A teacher is used only for classes of which it detects enough objects in the target.
    content = json.loads(Path(teacher).read_text())
    for image in content["images"][10:]:
        box = {"image_id": image["id"], "category_id": 1, "bbox": [0, 0, 6, 6]}
        content["annotations"].append(box)
    Path(teacher).write_text(json.dumps(content))
    return SimpleNamespace(
        source=str(source),
        target=str(target),
        target_directory=str(root / "hazy"),
        test=str(write_shapes(root / "hazy_test", 3, hazy=True, seed=2)),
        teacher=teacher,
        weights=str(root / "start.pth"),
    )


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """A value for DA.FOUNDATION_TEACHER.BACKBONE that downloads nothing."""
    return write_tiny_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture
def run_config(shapes, tmp_path, request):
    """A function from overrides to the config of a three-step run on `shapes`.

    It supplies the inputs that a method in DA.METHODS needs, so tests can loop over the registry.
    """

    def make_config(*overrides):
        cfg = make_tiny_config(
            "fpn",
            *("DATASETS.TRAIN", [shapes.source], "DATASETS.TARGET", [shapes.target_directory]),
            *("MODEL.WEIGHTS", shapes.weights, "OUTPUT_DIR", str(tmp_path / "run")),
            *overrides,
        )
        if "outside_teacher" in cfg.DA.METHODS and "DA.OUTSIDE_TEACHER.MODEL" not in overrides:
            cfg = override_config(cfg, {"DA.OUTSIDE_TEACHER.MODEL": shapes.teacher})
        if "foundation_teacher" in cfg.DA.METHODS:
            settings = {
                "DA.FOUNDATION_TEACHER.BACKBONE": request.getfixturevalue("tiny_backbone"),
                "DA.FOUNDATION_TEACHER.STEPS": 3,
                "DA.FOUNDATION_TEACHER.MAX_PATCHES": 24,
            }
            cfg = override_config(cfg, {k: v for k, v in settings.items() if k not in overrides})
        return cfg

    return make_config


@pytest.fixture
def cityscapes(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path / "datasets"))
    return write_cityscapes(tmp_path / "datasets")


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A short `da-det demo`, run once for all of pytest's workers."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    directory = base_directory / "demo"
    stdout_path = directory / "printed.txt"
    with FileLock(f"{directory}.lock"):
        if not stdout_path.exists():
            overrides = ["SOLVER.MAX_ITER", 120, "DA.DIVERGENCE.IMAGES", 10, "DA.BFLOAT16", False]
            process = run_python("-m", "da_det", "demo", "--output", directory, *overrides)
            stdout_path.write_text(process.stdout)
    return SimpleNamespace(
        run=directory / "run",
        test=str(directory / "images/hazy_test.json"),
        printed=stdout_path.read_text(),
    )


@pytest.fixture(scope="session")
def trained(demo, tmp_path_factory):
    """The arguments of `adapt` for a detector of clear shapes whose weights have no class names."""
    summary = json.loads((demo.run / "summary.json").read_text())
    source_model = torch.load(demo.run / summary["models"]["before"]["weights"])
    weights_path = tmp_path_factory.mktemp("trained") / "theirs.pth"
    torch.save({"model": source_model["model"]}, weights_path)
    image_directory = demo.run.with_name("images")
    return {
        "config": ROOT / "configs/demo.yaml",
        "weights": weights_path,
        "source": image_directory / "clear.json",
        "target": image_directory / "hazy",
        "overrides": ["DA.SURVEY.IMAGES", 5, "DA.SELECTION.IMAGES", 12, "DA.DIVERGENCE.IMAGES", 2],
    }
