import json
from pathlib import Path

import pytest
import torch
from helpers import (
    read_metrics,
    run_training,
)
from torch.testing import assert_close

from da_det import SetupError
from da_det.data.domain_data import load_domain_data
from da_det.detectors import build_mapper
from da_det.domain_shift.types import Survey
from da_det.engine import run
from da_det.engine.jobs import MethodJobs
from da_det.models.builder import load_detector
from da_det.structures import (
    BoxTable,
)

METHODS = ("DA.METHODS", ["mean_teacher", "outside_teacher"])


def run_job(cfg, get_initial_model=None):
    jobs = MethodJobs(cfg, load_domain_data(cfg), cfg.OUTPUT_DIR)
    (result,) = jobs.run(get_initial_model or (lambda: load_detector(cfg)), Survey)
    return result


def test_unreliable_teacher_changes_no_weight(run_config, shapes, tmp_path):
    content = json.loads(Path(shapes.teacher).read_text()) | {"annotations": []}
    (tmp_path / "empty.json").write_text(json.dumps(content))
    cfg = run_config(*METHODS, "DA.OUTSIDE_TEACHER.MODEL", str(tmp_path / "empty.json"))
    baseline_cfg = run_config("DA.METHODS", ["mean_teacher"], "OUTPUT_DIR", str(tmp_path / "base"))
    assert_close(run_training(cfg)["model"], run_training(baseline_cfg)["model"], atol=0, rtol=0)


def test_reliable_teacher_replaces_mean_teacher_losses(run_config, tmp_path):
    cfg = run_config(*METHODS)
    run.train(cfg, cache_directory=tmp_path / "shared")
    logged = {name for row in read_metrics(cfg) for name in row}
    assert "loss_outside_cls" in logged
    assert "loss_target_cls" not in logged
    assert [path.parent.name for path in tmp_path.glob("*/teacher_boxes.pth")] == ["shared"]


def test_cached_result_needs_no_initial_model_until_input_changes(run_config, shapes, tmp_path):
    teacher_path = tmp_path / "teacher.json"
    teacher_path.write_text(Path(shapes.teacher).read_text())
    overrides = (*METHODS, "DA.OUTSIDE_TEACHER.MODEL", str(teacher_path))
    expected = run_job(run_config(*overrides)).summary
    assert ": used for disc" in expected["Teacher"]

    def fail_to_load():
        raise FileNotFoundError("the initial model")

    later_stage = run_config(*overrides, "DA.SELECTION.HOLD_OUT", 0.3, "DA.SELECTION.IMAGES", 2)
    assert run_job(later_stage, fail_to_load).summary == expected
    teacher_path.write_text(teacher_path.read_text() + " ")
    with pytest.raises(FileNotFoundError):
        run_job(later_stage, fail_to_load)


def test_teacher_model_labels_target_without_source(run_config, shapes, tmp_path):
    overrides = ["DA.CLASSES", ["disc", "square", "triangle"], "DATASETS.TRAIN", []]
    teacher_cfg = run_config(*overrides)
    (tmp_path / "teacher.yaml").write_text(teacher_cfg.dump())
    cfg = run_config(*METHODS, *overrides, "DA.OUTSIDE_TEACHER.MODEL", f"{tmp_path}/teacher.yaml")
    assert run_job(cfg).summary["Teacher"].startswith(f"{tmp_path}/teacher.yaml")
    cached = BoxTable(**torch.load(Path(cfg.OUTPUT_DIR, "teacher_boxes.pth"))["targets"][0])
    record = {"file_name": str(min(Path(shapes.target_directory).iterdir())), "domain": 1}
    (expected,) = load_detector(teacher_cfg).predict([build_mapper(teacher_cfg)(record)])
    assert cached.score[0] == pytest.approx(expected.scores[0].item(), abs=1e-3)


def test_predictions_without_a_target_image_raise(run_config, shapes):
    with pytest.raises(SetupError, match=r"does not list .*treated as negatives"):
        run_job(run_config(*METHODS, "DA.OUTSIDE_TEACHER.MODEL", shapes.test))


@pytest.mark.parametrize(
    ("methods", "teacher", "message"),
    [
        (["outside_teacher"], "", r"OUTSIDE_TEACHER.MODEL \(--teacher\) is empty"),
        (["mean_teacher"], "teacher.json", "Add outside_teacher to DA.METHODS"),
    ],
)
def test_method_and_model_key_require_each_other(methods, teacher, message, run_config):
    with pytest.raises(SetupError, match=message):
        run.train(run_config("DA.METHODS", methods, "DA.OUTSIDE_TEACHER.MODEL", teacher))
