"""What must hold for every family in `da_det.DETECTORS`."""

import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import families
import pytest
import torch
from detectron2.engine import hooks
from helpers import read_metrics, run_training
from torch.testing import assert_close

import da_det
from da_det.config import get_head_key, override_config
from da_det.engine import run
from da_det.engine.launch import spawn_process_group
from da_det.models.builder import load_detector
from da_det.models.model_spec import resolve_model

FAMILIES = [name for name in da_det.DETECTORS if name != "ultralytics" or find_spec(name)]


def build_run_config(model, shapes, output_directory, *overrides):
    """Return the config of a run without model selection, for a result of `write_model`."""
    options = ["DATASETS.TRAIN", [shapes.source], "DATASETS.TARGET", [shapes.target_directory]]
    options += ["OUTPUT_DIR", str(output_directory), "SOLVER.IMS_PER_BATCH", 2]
    options += ["DA.SELECTION.PERIOD", 0, "DA.DIVERGENCE.PERIOD", 0]
    options += ["DA.MEAN_TEACHER.WEIGHT_BY_SURVEY", False]
    return run.load_config(model.config, [*model.overrides, *options, *overrides])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_methods_train_and_resume_bit_identically(family, shapes, tmp_path):
    def fail_at_third_step(trainer):
        if trainer.iter == 2:
            raise MemoryError

    model = families.write_model(family, tmp_path / "model")
    cfg = build_run_config(model, shapes, tmp_path / "run", "SOLVER.CHECKPOINT_PERIOD", 2)
    expected = run_training(cfg)
    interrupted_cfg = override_config(cfg, {"OUTPUT_DIR": str(tmp_path / "interrupted")})
    with pytest.raises(MemoryError):
        run.train(interrupted_cfg, hooks=[hooks.CallbackHook(before_step=fail_at_third_step)])
    actual = run_training(interrupted_cfg, resume=True)
    for part in ("model", "training"):
        assert_close(actual[part], expected[part], atol=0, rtol=0)
    initial_weights = load_detector(cfg).model.state_dict()
    assert initial_weights.keys() == actual["model"].keys()
    assert any(not value.equal(initial_weights[key]) for key, value in actual["model"].items())
    metrics = {key: value for row in read_metrics(cfg) for key, value in row.items()}
    assert sum(value for key, value in metrics.items() if key.startswith("loss_target_")) > 0


@pytest.mark.slow
def test_two_processes_end_with_the_same_weights(shapes, tmp_path):
    overrides = ["SOLVER.IMS_PER_BATCH", 4, "SOLVER.MAX_ITER", 2, "DA.SELECTION.PERIOD", 2]
    configs = []
    for family in FAMILIES:
        model = families.write_model(family, tmp_path / family)
        configs.append(build_run_config(model, shapes, tmp_path / family / "run", *overrides))
    results = spawn_process_group(partial(families.train_and_gather_weights, configs), 2, "cpu")
    for family, (first_weights, second_weights) in zip(FAMILIES, results, strict=True):
        assert_close(first_weights, second_weights, atol=0, rtol=0, msg=family)
        assert json.loads((tmp_path / family / "run/summary.json").read_text())["finished"]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_adapt_keeps_an_unimproved_model_and_its_own_library_loads_it(family, shapes, tmp_path):
    model = families.write_model(family, tmp_path / "model")
    run_directory = tmp_path / "run"
    summary = da_det.adapt(
        config=model.config,
        overrides=[*model.overrides, "SOLVER.MAX_ITER", 1],
        source=shapes.source,
        target=shapes.target_directory,
        output=run_directory,
    )
    # One step cannot make a detector of random weights, so the result is the initial model.
    assert summary["verdict"] in ("keep_original", "inconclusive")
    assert_close(
        load_detector(resolve_model(run_directory).config).model.state_dict(),
        load_detector(run.load_config(model.config, model.overrides)).model.state_dict(),
        atol=0,
        rtol=0,
    )
    assert summary["history"][-1]["step"] == 1
    assert summary["classes"] == families.CLASSES
    assert Path(summary["report"]).exists()

    da_det.export(run_directory, output=tmp_path / "export")
    assert str(tmp_path) not in (tmp_path / "export/config.yaml").read_text()
    image_path = str(min(Path(shapes.target_directory).iterdir()))
    da_det.predict(run_directory, images=image_path, output=tmp_path / "predictions", draw=False)
    predictions = json.loads((tmp_path / "predictions/predictions.json").read_text())
    best = predictions["annotations"][0]
    boxes, scores = families.run_native_inference(
        family, model.config, tmp_path / "export", image_path
    )
    assert best["score"] == pytest.approx(scores.max().item(), abs=2e-3)
    corner_errors = (boxes[:, :2].clamp(min=0) - torch.tensor(best["bbox"][:2])).abs()
    assert corner_errors.amax(1).min() < 0.5
    assert "AP50" in da_det.evaluate(run_directory, dataset=shapes.test)["bbox"]


@pytest.mark.parametrize(
    ("family", "overrides", "suggestion"),
    [
        ("dense", ["DA.METHODS", ["da_faster"]], "DA.DA_FASTER.INSTANCE False"),
        ("dense", ["DA.METHODS", ["translator"]], "maf.*mean_teacher"),
        ("dense", ["DA.MEAN_TEACHER.SOFT", True, "DA.MEAN_TEACHER.ZOOM", 1.0], "SOFT.*False"),
        ("dense", ["DA.SELECTION.PERIOD", 1, "DA.SELECTION.VALIDATOR", "snd"], "agreement"),
        ("detectron2", ["DA.METHODS", ["maf"]], "copy_paste.*keep_classes.*mean_teacher"),
    ],
)
def test_an_unsupported_method_raises_an_error_with_an_alternative(
    family, overrides, suggestion, shapes, tmp_path
):
    model = families.write_model(family, tmp_path / "model")
    cfg = build_run_config(model, shapes, tmp_path / "run", *overrides)
    with pytest.raises(da_det.SetupError, match=suggestion):
        run.train(cfg)
    assert not list((tmp_path / "run").glob("*.pth"))


def test_image_level_alignment_trains_a_one_stage_backbone(shapes, tmp_path, storage):
    overrides = ["DA.METHODS", ["da_faster", "maf"]]
    overrides += ["DA.DA_FASTER.INSTANCE", False, "DA.MAF.INSTANCE", False]
    model = families.write_model("dense", tmp_path / "model")
    trainer = da_det.DomainAdaptiveTrainer(build_run_config(model, shapes, tmp_path, *overrides))
    losses = trainer.model(next(iter(trainer.data_loader)))
    weight = trainer.detector.model.backbone.bottom_up.res3[0].conv1.weight
    for name in ("loss_da_image_p3", "loss_maf_res4"):
        assert torch.autograd.grad(losses[name], weight, retain_graph=True)[0].any()


@pytest.mark.parametrize("family", ["rcnn", "dense", "lazy_config"])
def test_weights_for_another_number_of_classes_raise_an_error(family, tmp_path):
    model = families.write_model(family, tmp_path / "model")
    cfg = run.load_config(model.config, model.overrides)
    with pytest.raises(da_det.SetupError, match="another number of classes"):
        load_detector(override_config(cfg, {get_head_key(cfg, "NUM_CLASSES"): 5}))
