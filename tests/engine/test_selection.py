"""Model selection during training."""

import json
import math
from itertools import islice
from pathlib import Path

import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.engine import SimpleTrainer, hooks
from detectron2.modeling import GeneralizedRCNN
from helpers import build_tiny_model, make_mapped_record, read_metrics, run_training

from da_det import (
    VALIDATORS,
    DomainAdaptiveTrainer,
    SNDHook,
    build_domain_train_loader,
    soft_neighborhood_density,
)
from da_det.engine.candidates import read_candidates
from da_det.models.model_spec import ModelSpec
from da_det.selection.validators import TargetOutputs

FROZEN_TRAINING = ["DA.METHODS", ["maf"], "DA.SELECTION.PERIOD", 1, "SOLVER.BASE_LR", 0.0]
NO_BASELINE = ["DA.NEW_CLASS_LAYERS", True]
BACKGROUND_BIASES = [0.0, 0, 0, 99]
ONE_CLASS_BIASES = [99.0, 0, 0, 0]
HEALTHY_BIASES = [0.0, 0, 0, 0]


def load_best_checkpoint(cfg):
    return torch.load(Path(cfg.OUTPUT_DIR, "model_best.pth"), weights_only=True)


def read_summary(cfg):
    return json.loads(Path(cfg.OUTPUT_DIR, "summary.json").read_text())


def train_with_biases(cfg, biases):
    """End step i with a random classifier whose mean logits are biases[i]. Return each SND."""
    trainer = DomainAdaptiveTrainer(cfg)
    layer = trainer.model.roi_heads.box_predictor.cls_score
    features = []
    layer.register_forward_hook(lambda _, inputs, __: features.append(inputs[0].detach()))

    def replace_classifier(trainer):
        rows = torch.cat(features)
        layer.weight.data.normal_()
        layer.weight.data *= 3 / (rows @ layer.weight.T).std(0)[:, None].detach()
        layer.bias.data = torch.tensor(biases[trainer.iter]) - layer.weight.data @ rows.mean(0)

    trainer.register_hooks([hooks.CallbackHook(after_step=replace_classifier)])
    trainer._hooks.insert(0, trainer._hooks.pop())
    trainer.resume_or_load()
    trainer.train()
    return [line["snd"] for line in read_metrics(cfg) if "snd" in line]


def test_logged_snd_equals_the_formula_on_foreground_rois(run_config, shapes):
    cfg = run_config("DA.SELECTION.IMAGES", 10, "DA.SELECTION.ROIS", 50, "SOLVER.BASE_LR", 0.05)
    model = GeneralizedRCNN(cfg).eval()
    model.load_state_dict(run_training(cfg)["model"])
    logits = []
    model.roi_heads.box_predictor.register_forward_hook(lambda _, __, out: logits.append(out[0]))
    with torch.no_grad():
        for path in Path(shapes.target_directory).iterdir():
            model([DatasetMapper(cfg, False)({"file_name": str(path)})])
    probabilities = torch.cat(logits).softmax(1)
    foreground = probabilities[probabilities[:, -1].argsort()[:50]]
    (actual,) = [line["snd"] for line in read_metrics(cfg) if "snd" in line]
    assert actual == pytest.approx(soft_neighborhood_density(foreground), abs=1e-4)


def test_best_model_survives_a_resume(run_config, monkeypatch):
    scores = iter([0.5, 1.0, 3.0, float("nan"), 2.0, 2.5])
    monkeypatch.setitem(VALIDATORS, "scripted", lambda outputs: next(scores))
    options = ("DA.SELECTION.VALIDATOR", "scripted", "DA.SELECTION.PERIOD", 1)
    cfg = run_config(*options, "SOLVER.CHECKPOINT_PERIOD", 1)
    run_training(cfg)
    run_training(run_config(*options, "SOLVER.MAX_ITER", 5), resume=True)
    best = load_best_checkpoint(cfg)
    expected = torch.load(Path(cfg.OUTPUT_DIR, "model_0000001.pth"))
    assert (best["iteration"], best["selection_score"]) == (1, 3.0)
    assert best["classes"] == ["disc", "square", "triangle"]
    torch.testing.assert_close(best["model"], expected["model"], atol=0, rtol=0)
    assert Path(cfg.OUTPUT_DIR, "last_checkpoint").read_text() == "model_final.pth"
    logged = {line["iteration"]: line.get("selection_score") for line in read_metrics(cfg)}
    assert [logged[step] for step in (0, 1, 3, 4)] == [1.0, 3.0, 2.0, 2.5]


def test_each_target_has_a_verdict_and_pooled_scores_are_recomputed_on_resume(run_config, shapes):
    targets = [shapes.target_directory, shapes.test]
    options = (
        "DATASETS.TARGET",
        targets,
        "DA.SELECTION.IMAGES",
        4,
        "DA.SELECTION.VALIDATOR",
        "snd",
    )
    cfg = run_config(*options, "SOLVER.MAX_ITER", 1)
    run_training(cfg)
    for name in ("model_start.pth", "model_adapted.pth"):
        checkpoint = torch.load(Path(cfg.OUTPUT_DIR, name))
        checkpoint["targets"] = checkpoint["targets"][:1]
        torch.save(checkpoint, Path(cfg.OUTPUT_DIR, name))
    run_training(run_config(*options, "SOLVER.MAX_ITER", 2), resume=True)
    baseline, adapted = read_candidates(cfg.OUTPUT_DIR, ModelSpec(cfg))
    assert baseline.scores.is_comparable(adapted.scores)
    assert [target.num_images for target in adapted.scores.targets] == [4, 3]
    assert [target["name"] for target in read_summary(cfg)["targets"]] == ["hazy", "hazy_test"]


@pytest.mark.parametrize("write_verdict", [True, False])
def test_hook_works_with_an_unmodified_model_and_trainer(run_config, write_verdict):
    cfg = run_config("DA.SELECTION.VALIDATOR", "snd")
    model = build_tiny_model(cfg, stock=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    trainer = SimpleTrainer(model, [[make_mapped_record()]], optimizer)
    trainer.register_hooks([SNDHook(cfg, write_verdict=write_verdict)])
    trainer.train(0, 1)
    adapted = torch.load(Path(cfg.OUTPUT_DIR, "model_adapted.pth"))
    torch.testing.assert_close(adapted["model"], model.state_dict())
    assert model.training
    assert ("verdict" in read_summary(cfg)) == write_verdict
    if write_verdict:
        scores = [trainer.storage.latest()[name][0] for name in ("start/snd", "snd")]
        assert load_best_checkpoint(cfg)["selection_score"] == max(scores)
    else:
        assert not Path(cfg.OUTPUT_DIR, "model_best.pth").exists()


def test_collapsed_models_have_the_highest_snd_and_are_not_selected(run_config):
    cfg = run_config(*FROZEN_TRAINING, *NO_BASELINE)
    snd = train_with_biases(cfg, [BACKGROUND_BIASES, HEALTHY_BIASES, ONE_CLASS_BIASES])
    assert snd[1] < min(snd[0], snd[2])
    assert load_best_checkpoint(cfg)["iteration"] == 1


def test_nothing_is_selected_if_every_model_has_collapsed(run_config):
    cfg = run_config(*FROZEN_TRAINING, *NO_BASELINE)
    Path(cfg.OUTPUT_DIR).mkdir()
    Path(cfg.OUTPUT_DIR, "model_best.pth").write_text("from an interrupted run")
    train_with_biases(cfg, [BACKGROUND_BIASES, ONE_CLASS_BIASES, BACKGROUND_BIASES])
    assert not Path(cfg.OUTPUT_DIR, "model_best.pth").exists()


def test_baseline_is_selected_if_every_adapted_model_has_collapsed(run_config, shapes):
    cfg = run_config(*FROZEN_TRAINING)
    train_with_biases(cfg, [BACKGROUND_BIASES, ONE_CLASS_BIASES, BACKGROUND_BIASES])
    summary = read_summary(cfg)
    assert (summary["verdict"], summary["model_step"]) == ("keep_original", 0)
    assert [entry["step"] for entry in summary["history"]] == [0, 1, 2, 3]
    expected = torch.load(shapes.weights)["model"]
    torch.testing.assert_close(load_best_checkpoint(cfg)["model"], expected, atol=0, rtol=0)


def test_explicit_source_holdout_replaces_the_training_sample(run_config, shapes):
    for holdout, directory_name in (("", "clear"), (shapes.test, "hazy_test")):
        records = SNDHook(run_config("DA.SELECTION.SOURCE", holdout)).validation_set.source
        assert {Path(record["file_name"]).parent.name for record in records} == {directory_name}


def test_source_holdout_is_excluded_from_training(run_config):
    cfg = run_config("DA.SELECTION.HOLD_OUT", 0.4)
    scored = {record["file_name"] for record in SNDHook(cfg).validation_set.source}
    batches = islice(build_domain_train_loader(cfg), 40)
    trained = {image["file_name"] for batch in batches for image in batch if "instances" in image}
    assert scored
    assert not scored & trained
    assert len(scored | trained) == 10


def test_keypoint_model_adapts_without_a_source(run_config, tmp_path):
    options = ["MODEL.KEYPOINT_ON", True, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS", [8]]
    weights = tmp_path / "keypoints.pth"
    torch.save({"model": build_tiny_model(run_config(*options), stock=True).state_dict()}, weights)
    cfg = run_config(*options, "DATASETS.TRAIN", [], "MODEL.WEIGHTS", str(weights))
    assert run_training(cfg)["iteration"] == 2


def test_every_validator_scores_a_one_class_detector(run_config):
    class_map = [["square", "disc"], ["triangle", "disc"]]
    cfg = run_config("MODEL.ROI_HEADS.NUM_CLASSES", 1, "DA.CLASS_MAP", class_map)
    outputs = TargetOutputs(build_tiny_model(cfg).eval().detector, SNDHook(cfg).validation_set)
    assert all(math.isfinite(validator(outputs)) for validator in VALIDATORS.values())
    assert VALIDATORS["agreement"](outputs) > 0
