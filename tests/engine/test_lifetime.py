"""Reference counting frees a model, and only training changes process-wide settings."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from detectron2.engine import DefaultTrainer
from detectron2.modeling import GeneralizedRCNN
from helpers import ALL_METHODS, SELF_CONTAINED, build_tiny_model, make_batch, make_tiny_config

from da_det import DomainAdaptiveRCNN, DomainAdaptiveTrainer, Predictor
from da_det.models import builder


@pytest.fixture
def disabled_gc():
    # The first optimiser imports torch._dynamo, whose import leaves its callers' frames in a cycle.
    torch.optim.SGD([torch.zeros(1)])
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "overrides",
    [
        ("DA.METHODS", ALL_METHODS),
        ("MODEL.META_ARCHITECTURE", "RetinaNet", "MODEL.RETINANET.NUM_CLASSES", 3),
    ],
    ids=["rcnn", "retinanet"],
)
def test_trained_model_is_freed_without_gc(overrides, run_config, shapes, disabled_gc):
    if "RetinaNet" in overrides:
        overrides += ("MODEL.RETINANET.IN_FEATURES", ["p2", "p3", "p4", "p5", "p6"])
    cfg = run_config(*overrides, "SOLVER.MAX_ITER", 1, "DATASETS.TEST", [shapes.test])
    trainer = DomainAdaptiveTrainer(cfg)
    trainer.resume_or_load()
    trainer.train()
    references = [weakref.ref(module) for module in trainer.model.modules()]
    references += [weakref.ref(parameter) for parameter in trainer.model.parameters()]
    del trainer
    assert [reference() for reference in references if reference() is not None] == []


def test_detector_keeps_its_model_alive_until_deleted(run_config, disabled_gc):
    detector = builder.load_detector(run_config())
    reference = weakref.ref(detector.model)
    assert len(detector.predict(make_batch())) == 2
    del detector
    assert reference() is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copied_model_is_independent_of_original(clone, storage):
    model = clone(build_tiny_model(make_tiny_config("fpn", "DA.METHODS", SELF_CONTAINED)))
    assert all(method.detector.model is model for method in model.methods.values())
    assert "loss_target_cls" in model(make_batch())


def test_trainer_and_model_have_one_base_class():
    assert DomainAdaptiveTrainer.__bases__ == (DefaultTrainer,)
    assert DomainAdaptiveRCNN.__bases__ == (GeneralizedRCNN,)


def test_only_trainer_configures_allocator(run_config, monkeypatch):
    calls = []
    monkeypatch.setattr(builder, "configure_allocator", lambda: calls.append(True))
    cfg = run_config()
    builder.load_detector(cfg)
    Predictor(cfg)
    assert not calls
    DomainAdaptiveTrainer(cfg)
    assert calls
