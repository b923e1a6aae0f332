"""The documented training loop without a trainer."""

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.env import seed_all_rng
from torch.testing import assert_close

import da_det

pytestmark = pytest.mark.usefixtures("storage")
METHODS = ("DA.METHODS", ["mean_teacher", "outside_teacher"], "DA.MEAN_TEACHER.MEMORY", 1.0)


def build_loop(cfg):
    model = build_model(cfg)
    return model, da_det.build_domain_train_loader(cfg), da_det.Checkpointer(model, cfg.OUTPUT_DIR)


def run_steps(model, loader, steps):
    """Return the losses of the last of `steps`. The optimiser has no state to restore."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in zip(steps, loader, strict=False):
        seed_all_rng(step)
        losses = model(batch)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        model.after_step()
    return losses


@pytest.fixture
def interrupted_run(run_config):
    """The config, the model and the loader of a run that has saved after two steps."""
    cfg = run_config(*METHODS)
    model, loader, checkpointer = build_loop(cfg)
    checkpointer.load(cfg.MODEL.WEIGHTS)
    model.prepare(da_det.take_survey(model, loader, images=2))
    assert "loss_outside_cls" in run_steps(model, loader, range(2))
    checkpointer.save("model_0000001")
    return cfg, model, loader


@pytest.mark.parametrize("uses_resume_flag", [True, False])
def test_resume_without_prepare_is_bit_identical(uses_resume_flag, interrupted_run):
    cfg, expected_model, expected_loader = interrupted_run
    expected_loader.start_step = 2
    run_steps(expected_model, expected_loader, [2])

    model, loader, checkpointer = build_loop(cfg)
    if uses_resume_flag:
        checkpointer.resume_or_load(cfg.MODEL.WEIGHTS, resume=True)
    else:
        checkpointer.load(f"{cfg.OUTPUT_DIR}/model_0000001.pth")
    loader.start_step = 2
    assert "loss_outside_cls" in run_steps(model, loader, [2])
    assert_close(model.state_dict(), expected_model.state_dict(), atol=0, rtol=0)
    assert model.survey == expected_model.survey
    assert len(model.detector.training_fingerprints) == 10


def test_load_gives_teacher_weights_and_prepare_starts_new_run(interrupted_run):
    cfg, _, _ = interrupted_run
    path = f"{cfg.OUTPUT_DIR}/model_0000001.pth"
    model, loader, checkpointer = build_loop(cfg)
    checkpointer.load(path)
    expected = torch.load(path)["model"]
    assert_close({key: model.state_dict()[key] for key in expected}, expected, atol=0, rtol=0)
    model.prepare()
    run_steps(model, loader, [0])
    assert model.methods["MeanTeacher"].steps == 1


@pytest.mark.parametrize("takes_survey", [True, False])
def test_missing_teacher_file_raises(takes_survey, run_config, tmp_path):
    cfg = run_config(*METHODS, "DA.OUTSIDE_TEACHER.MODEL", str(tmp_path / "missing.json"))
    model, loader, _ = build_loop(cfg)
    with pytest.raises(da_det.SetupError, match=r"missing\.json"):
        model.prepare(da_det.take_survey(model, loader, images=0) if takes_survey else None)
        run_steps(model, loader, [0])
