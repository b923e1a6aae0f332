import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils.events import EventWriter, get_event_storage
from helpers import (
    ALL_METHODS,
    build_tiny_model,
    make_tiny_config,
    read_metrics,
    run_training,
    write_edited_copy,
)
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from da_det import METHODS, DomainAdaptiveTrainer, Method, SetupError, build_domain_train_loader
from da_det.data.domain_data import load_domain_data
from da_det.engine import run

EXACT = {"atol": 0, "rtol": 0}
NO_MEASUREMENTS = ("DA.SELECTION.PERIOD", 0, "DA.DIVERGENCE.PERIOD", 0)
BIAS_KEY = "roi_heads.box_predictor.cls_score.bias"


@pytest.mark.slow
def test_target_labels_do_not_affect_weights(run_config, shapes, tmp_path):
    def scramble_labels(content):
        random.shuffle(content["images"])
        for box in content["annotations"]:
            box.update(bbox=[random.uniform(0, 30)] * 4, image_id=1, category_id=2)

    def train_on(target, name):
        overrides = ("DATASETS.TARGET", [target], "OUTPUT_DIR", str(tmp_path / name))
        return run_training(run_config("DA.METHODS", ALL_METHODS, *overrides))

    # The copy has the directory name under which the teacher lists its images.
    scrambled = write_edited_copy(shapes.target, tmp_path / "hazy.json", scramble_labels)
    expected = train_on(shapes.target, "correct")
    for actual in (train_on(scrambled, "scrambled"), train_on(shapes.target_directory, "absent")):
        assert_close(actual["model"], expected["model"], **EXACT)
        assert_close(actual["training"], expected["training"], **EXACT)
    other_images = train_on(str(Path(shapes.source).with_suffix("")), "other")
    assert not torch.equal(other_images["model"][BIAS_KEY], expected["model"][BIAS_KEY])


def test_measurements_do_not_affect_weights(run_config, shapes, tmp_path):
    every_step = ("DA.SELECTION.PERIOD", 1, "DA.DIVERGENCE.PERIOD", 1, "TEST.EVAL_PERIOD", 1)
    actual = run_training(run_config(*every_step, "DATASETS.TEST", [shapes.test]))
    expected = run_training(run_config(*NO_MEASUREMENTS, "OUTPUT_DIR", str(tmp_path / "quiet")))
    assert_close(actual["model"], expected["model"], **EXACT)


class RecordingWriter(EventWriter):
    def __init__(self):
        self.names = set()
        self.is_closed = False

    def write(self):
        self.names |= get_event_storage().latest().keys()

    def close(self):
        self.is_closed = True


def test_diagnostics_reach_metrics_file_tensorboard_and_custom_writer(run_config, shapes):
    cfg = run_config("DA.METHODS", ALL_METHODS, "DATASETS.TEST", [shapes.test])
    writer = RecordingWriter()
    run.train(cfg, writers=[writer])
    discriminators = [f"da_image_p{level}" for level in range(2, 7)]
    discriminators += ["da_instance", "maf_instance", "maf_res3", "maf_res4", "maf_res5"]
    expected = {"snd", "selection_score", "loss_cls", "loss_da_consistency", "bbox/AP50"}
    expected |= {"h_divergence/image", "h_divergence/instance", "loss_outside_cls"}
    expected |= {f"{prefix}{name}" for name in discriminators for prefix in ("loss_", "accuracy/")}
    metrics = read_metrics(cfg)
    assert expected <= {name for row in metrics for name in row}
    assert expected <= set(EventAccumulator(cfg.OUTPUT_DIR).Reload().Tags()["scalars"])
    assert expected <= writer.names
    assert writer.is_closed
    assert [row["iteration"] for row in metrics if "h_divergence/image" in row] == [0, 2]


def test_trainer_uses_given_data_without_reading_datasets(run_config, shapes):
    data = load_domain_data(run_config("DATASETS.TEST", [shapes.test]))
    data = replace(data, test_sets={"missing_test": data.test_sets[shapes.test]})
    cfg = run_config(
        *("DATASETS.TRAIN", ["missing_source"], "DATASETS.TARGET", ["missing_target"]),
        *("DATASETS.TEST", ["missing_test"], "SOLVER.MAX_ITER", 1),
    )
    assert "AP50" in run.train(cfg, data=data).test["bbox"]

    class CustomLoaderTrainer(DomainAdaptiveTrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return build_domain_train_loader(cfg)

    with pytest.raises(SetupError, match="would ignore `data`"):
        CustomLoaderTrainer(cfg, data=data)


def test_nearly_black_images_train(run_config, shapes, tmp_path):
    """After resizing, their values are fractions from 0 to 1, like those of a normalised image."""
    shutil.copy(shapes.source, tmp_path / "night.json")
    (tmp_path / "night").mkdir()
    for path in Path(shapes.source).with_suffix("").iterdir():
        pixels = np.random.randint(2, size=(64, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / "night" / path.name)
    cfg = run_config("DATASETS.TRAIN", [str(tmp_path / "night.json")], *NO_MEASUREMENTS)
    assert run_training(cfg)["iteration"] == 2


class CountingMethod(Method):
    """A user's method that overrides every hook of a step."""

    def __init__(self, cfg, layout):
        super().__init__()
        self.register_buffer("call_counts", torch.zeros(2))

    def prepare(self, model):
        self.call_counts[0] += 1

    def change_batch(self, batch):
        return batch[1:]

    def losses(self, forward):
        return {"loss_images": torch.tensor(float(len(forward.batch)))}

    def after_step(self, model):
        self.call_counts[1] += 1

    def evaluation_weights(self):
        return {BIAS_KEY: torch.tensor([0.0, 50.0, 0.0, 0.0])}


class ClassCollector(DatasetEvaluator):
    def reset(self):
        self.class_ids = set()

    def process(self, inputs, outputs):
        self.class_ids |= set(outputs[0]["instances"].pred_classes.tolist())


def test_custom_method_hooks_are_called(run_config, shapes, monkeypatch):
    monkeypatch.setitem(METHODS, "counting", CountingMethod)
    overrides = ("DA.METHODS", ["counting"], "DATASETS.TEST", [shapes.test])
    checkpoint = run_training(run_config(*overrides))
    assert any(row.get("loss_images") == 3 for row in read_metrics(run_config()))
    assert checkpoint["model"][BIAS_KEY][1] == 50
    assert checkpoint["training"][BIAS_KEY][1] < 1

    trainer = DomainAdaptiveTrainer(run_config(*overrides, "SOLVER.MAX_ITER", 5))
    trainer.resume_or_load()
    trainer.train()
    assert trainer.model.methods["CountingMethod"].call_counts.tolist() == [1, 5]
    evaluator = ClassCollector()
    trainer.test(trainer.cfg, trainer.model, evaluator)
    assert evaluator.class_ids == {1}
    assert trainer.model.state_dict()[BIAS_KEY][1] < 1
    assert trainer.model.training


def test_masks_train_and_are_evaluated(run_config, shapes):
    cfg = run_config("MODEL.MASK_ON", True, "DATASETS.TEST", [shapes.test])
    assert set(run.train(cfg).test) == {"bbox", "segm"}
    assert any("loss_mask" in row for row in read_metrics(cfg))


def test_evaluation_takes_class_order_from_checkpoint(run_config, shapes):
    test_set = ("DATASETS.TEST", [shapes.source])
    cfg = run_config("DA.CLASSES", ["triangle", "disc", "square"], *test_set)
    expected = run.train(cfg).test
    assert expected["bbox"]["AP50"] > 0
    weights = str(Path(cfg.OUTPUT_DIR, "model_final.pth"))
    overrides = ("DATASETS.TRAIN", ["missing"], "DATASETS.TARGET", [], "MODEL.WEIGHTS", weights)
    assert run.test(run_config(*overrides, *test_set)) == expected


@pytest.mark.parametrize("override", [("MODEL.WEIGHTS", ""), ("MODEL.ROI_BOX_HEAD.NUM_FC", 3)])
def test_evaluating_untrained_layers_raises(run_config, shapes, override):
    with pytest.raises(SetupError, match="which has nothing for"):
        run.test(run_config(*override, "DATASETS.TEST", [shapes.test]))


def test_used_output_directory_accepts_only_resume_of_same_run(run_config, shapes):
    cfg = run_config("DA.METHODS", ["maf"])
    final_path = Path(cfg.OUTPUT_DIR, "model_final.pth")
    run_training(cfg)
    expected = final_path.read_bytes()
    with pytest.raises(SetupError, match=r"earlier run. Pass --resume"):
        run_training(cfg)
    with pytest.raises(SetupError, match=r"Cannot resume.*differ in methods"):
        run_training(run_config("DA.METHODS", ["da_faster"]), resume=True)
    assert final_path.read_bytes() == expected
    final_path.write_bytes(Path(shapes.weights).read_bytes())
    with pytest.raises(SetupError, match="another trainer wrote"):
        run_training(cfg, resume=True)


def test_overrides_with_default_trainer_signatures_are_used(run_config, shapes):
    directories = set()
    evaluator = ClassCollector()

    class CustomTrainer(DomainAdaptiveTrainer):
        @classmethod
        def build_test_mapper(cls, cfg):
            mapper = super().build_test_mapper(cfg)

            def record_directory(record):
                directories.add(Path(record["file_name"]).parent.name)
                return mapper(record)

            return record_directory

        @classmethod
        def build_test_loader(cls, cfg, dataset_name):
            return super().build_test_loader(cfg, dataset_name)

        @classmethod
        def build_evaluator(cls, cfg, dataset_name, output_folder=None):
            return evaluator

        @classmethod
        def test(cls, cfg, model, evaluators=None):
            return super().test(cfg, model, evaluators)

    CustomTrainer(run_config("DATASETS.TEST", [shapes.test], "SOLVER.MAX_ITER", 1)).train()
    assert directories == {"clear", "hazy", "hazy_test"}
    assert evaluator.class_ids


@pytest.fixture(scope="module")
def invalid_inputs(tmp_path_factory, shapes):
    def build_weights(*overrides):
        return build_tiny_model(make_tiny_config("fpn", *overrides), stock=True).state_dict()

    def rename_class(content):
        content["categories"][0]["name"] = "Disc"

    def remove_mask(content):
        del content["annotations"][0]["segmentation"]

    directory = tmp_path_factory.mktemp("invalid")
    torch.save({"model": {"encoder.weight": torch.zeros(3)}}, directory / "other.pth")
    torch.save({"model": build_weights("MODEL.ROI_HEADS.NUM_CLASSES", 80)}, directory / "coco.pth")
    torch.save(torch.load(shapes.weights) | {"classes": ["a", "b", "c"]}, directory / "abc.pth")
    (directory / "truncated.pth").write_bytes(Path(shapes.weights).read_bytes()[:5000])
    deeper = build_weights("MODEL.RESNETS.DEPTH", 101)
    deeper = {key: value for key, value in deeper.items() if "res4.22" not in key}
    torch.save(deeper, directory / "deeper.pth")
    write_edited_copy(shapes.test, directory / "renamed.json", rename_class)
    write_edited_copy(shapes.test, directory / "boxes.json", remove_mask)
    (directory / "empty").mkdir()
    return directory


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("DATASETS.TRAIN", "['{}/missing.json']"), "missing.json' is neither.*Correct the path"),
        (("DATASETS.TRAIN", "['{}/renamed']"), "No labels can be read.*an annotation file"),
        (("DATASETS.TRAIN", "[]", "DA.METHODS", "['maf']"), "DATASETS.TRAIN is empty"),
        (("DATASETS.TRAIN", "['coco_2017_train']"), "instances_train2017.*DETECTRON2_DATASETS"),
        (("DATASETS.TARGET", "['foggy_cityscape_train']"), "Did you mean foggy_cityscapes_train"),
        (("DATASETS.TARGET", "['{}/empty']"), "holds no images"),
        (("DATASETS.TARGET", "[]"), r"DATASETS.TARGET is empty.*DA.METHODS \[\]"),
        (("DATASETS.TEST", "['{}/missing.json']"), "missing.json' is neither"),
        (
            ("DATASETS.TEST", "['{}/renamed.json']"),
            "boxes of 'Disc', which the model lacks.*Rename",
        ),
        (("DATASETS.TRAIN", "['{}/boxes.json']", "MODEL.MASK_ON", "True"), "has no mask"),
        (("MODEL.ROI_HEADS.NUM_CLASSES", "4"), "is 4, but .*clear.json has 3.*Set it to 3"),
        (("MODEL.WEIGHTS", "{}/missing.pth"), "missing.pth do not exist"),
        (("MODEL.WEIGHTS", "{}/truncated.pth"), "Cannot read .*truncated.pth"),
        (("MODEL.WEIGHTS", "{}/other.pth"), "other.pth has no weights for most of the backbone"),
        (("MODEL.WEIGHTS", "{}/coco.pth"), "another number of classes.*NEW_CLASS_LAYERS"),
        (("MODEL.WEIGHTS", "{}/abc.pth"), r"detects \['a', 'b', 'c'\]"),
        (("MODEL.FPN.OUT_CHANNELS", "8"), "fpn_lateral2.weight has shape.*Use the config"),
        (("MODEL.RESNETS.DEPTH", "101", "MODEL.WEIGHTS", "{}/deeper.pth"), "another depth"),
        (("MODEL.WEIGHTS", "{}/deeper.pth"), r"res4.\d+.conv1.weight is only in the file"),
        (("DA.BATCH_RATIO", "(0.5, 0.5)"), "two positive integers"),
        (("DA.BFLOAT16", "false"), "True, False or None"),
        (("DA.MEAN_TEACHER.DISTORT_SOURCE", "false"), "True, False or None"),
        (("DA.ROIS_PER_IMAGE", "0"), "at least 1"),
        (("DA.BFLOAT16", "True", "DA.SPEEDUPS", "False"), "BFLOAT16 needs DA.SPEEDUPS"),
        (
            ("DA.METHODS", "['dafaster']"),
            "Unknown method 'dafaster'. .*copy_paste, da_faster",
        ),
        (("DA.METHODS", "['maf', 'maf']"), "twice"),
        (("DA.SELECTION.VALIDATOR", "best"), "Unknown validator 'best'"),
        (("MODEL.META_ARCHITECTURE", "RetinaNet"), "MODEL.RETINANET.NUM_CLASSES is 80"),
        (("MODEL.PROPOSAL_GENERATOR.NAME", "PrecomputedProposals"), "no RPN"),
        (("DA.METHODS", "['maf']", "DA.MAF.BLOCKS", "['res2']"), "res2 is frozen"),
        (("DA.LAMBDA", "1"), "DA.LAMBDA"),
    ],
)
def test_invalid_setup_raises_before_first_step(run_config, invalid_inputs, overrides, message):
    with pytest.raises(SetupError, match=message):
        cfg = run_config(*(token.format(invalid_inputs) for token in overrides))
        DomainAdaptiveTrainer(cfg).resume_or_load(resume=False)


@pytest.mark.parametrize("name", ["coco.pth", "abc.pth"])
def test_new_class_layers_are_not_loaded(run_config, invalid_inputs, name):
    cfg = run_config("MODEL.WEIGHTS", str(invalid_inputs / name), "DA.NEW_CLASS_LAYERS", True)
    trainer = DomainAdaptiveTrainer(cfg)
    heads = trainer.model.roi_heads
    initial_weight = heads.box_predictor.cls_score.weight.clone()
    trainer.resume_or_load()
    stored = torch.load(invalid_inputs / name)["model"]
    assert torch.equal(heads.box_predictor.cls_score.weight, initial_weight)
    assert torch.equal(heads.box_head.fc1.weight, stored["roi_heads.box_head.fc1.weight"])
