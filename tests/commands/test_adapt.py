import shlex
import shutil
from pathlib import Path

import pytest
from command_helpers import (
    assert_same_weights,
    call_before_each_step,
    fix_timings,
    get_adapted_path,
    read_json,
    read_weights,
    write_subset,
)
from detectron2.config import get_cfg
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.utils.events import EventWriter, get_event_storage
from helpers import write_edited_copy
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import da_det
from da_det import SetupError, TrainingDivergedError
from da_det.cli import main
from da_det.data import datasets
from da_det.models.model_spec import resolve_model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fix_timings(monkeypatch):
    fix_timings(monkeypatch)


def add_overrides(arguments, *overrides):
    return arguments | {"overrides": [*arguments["overrides"], *overrides]}


def compute_detectron2_ap50(run_directory, labels):
    """By Detectron2's own config and predictor, and pycocotools."""
    cfg = get_cfg()
    cfg.merge_from_file(str(run_directory / "config.yaml"))
    cfg.MODEL.WEIGHTS = str(run_directory / "model.pth")
    predictor = DefaultPredictor(cfg)
    ground_truth = COCO(labels)
    detections = []
    for image_id, image in ground_truth.imgs.items():
        pixels = read_image(f"{labels.removesuffix('.json')}/{image['file_name']}", "BGR")
        for box in instances_to_coco_json(predictor(pixels)["instances"].to("cpu"), image_id):
            detections.append(box | {"category_id": box["category_id"] + 1})
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[1]


def test_the_demo_delivers_a_better_detector_and_adopts_it(demo):
    summary = read_json(demo.run / "summary.json")
    before, after = (sum(x.values()) / 3 for x in summary["ap50"][demo.test].values())
    assert summary["verdict"] == "adopt" and after > before + 5
    assert summary["evidence"]["basis"] == "label_free"
    assert compute_detectron2_ap50(demo.run, demo.test) == pytest.approx(after, abs=0.1)
    assert (demo.run / "classes.txt").read_text().split() == ["disc", "square", "triangle"]
    assert {Path(name).stem for name in summary["ap50"]} == {"clear_test", "hazy_test"}
    assert [(x["name"], x["model"]) for x in summary["targets"]] == [("hazy", summary["model"])]
    assert summary["next_step"]["command"] in demo.printed
    report = (demo.run / "report.html").read_text()
    assert "with seed 0" in report and demo.test in report


def test_a_finished_run_keeps_only_its_two_models(demo):
    assert sorted(path.name for path in demo.run.rglob("*.pth")) == ["model.pth", "original.pth"]
    assert (demo.run / "adaptation/metrics.json").exists()


def test_without_a_budget_the_plan_follows_the_data_and_is_shown_first(
    trained, tmp_path, monkeypatch, capsys
):
    call_before_each_step(monkeypatch, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        da_det.adapt(**trained, output=tmp_path)
    assert "400 steps of 4 images at AdamW rate 0.00015" in capsys.readouterr().err


def test_a_diverged_run_delivers_the_initial_model_and_raises_each_time(trained, tmp_path):
    arguments = add_overrides(
        trained, "SOLVER.BASE_LR", 1e30, "SOLVER.CLIP_GRADIENTS.ENABLED", False
    )
    for _ in range(2):
        with pytest.raises(TrainingDivergedError, match=r"SOLVER.BASE_LR.*need another --output"):
            da_det.adapt(**arguments, output=tmp_path, steps=9)
    assert_same_weights(tmp_path / "model.pth", trained["weights"])
    assert "Training diverged" in (tmp_path / "report.html").read_text()


def test_a_harmful_run_delivers_the_initial_model(trained, tmp_path):
    no_pseudo_labels = ["DA.MEAN_TEACHER.THRESHOLDS", (1.0, 1.0)]
    fast_drift = ["DA.MEAN_TEACHER.SOURCE_FREE_MEMORY", 0.01, "SOLVER.BASE_LR", 0.05]
    arguments = trained | {"source": (), "overrides": [*no_pseudo_labels, *fast_drift]}
    summary = da_det.adapt(**arguments, output=tmp_path, steps=20)
    assert (summary["verdict"], summary["model_step"]) == ("keep_original", 0)
    assert_same_weights(tmp_path / "model.pth", trained["weights"])


def test_an_inconclusive_run_delivers_the_initial_model_and_offers_the_other(trained, tmp_path):
    arguments = add_overrides(trained, "DA.SELECTION.IMAGES", 5)  # too few for another verdict
    summary = da_det.adapt(**arguments, output=tmp_path, steps=3)
    assert (summary["verdict"], summary["model_step"]) == ("inconclusive", 0)
    assert_same_weights(tmp_path / "model.pth", trained["weights"])
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / summary["candidate"], trained["weights"])
    assert summary["suggest"].startswith(f"da-det suggest --model {tmp_path} --count 20")


def test_a_wrong_class_order_is_an_error_that_gives_the_right_one(trained, tmp_path):
    def rotate_class_ids(content):
        for category in content["categories"]:
            category["id"] = category["id"] % 3 + 1
        for box in content["annotations"]:
            box["category_id"] = box["category_id"] % 3 + 1

    source = write_edited_copy(trained["source"], tmp_path / "rotated.json", rotate_class_ids)
    arguments = trained | {"source": source, "output": tmp_path / "run", "steps": 1}
    expected_advice = r"--classes disc,square,triangle$"
    with pytest.raises(SetupError, match=expected_advice):
        da_det.adapt(**arguments)
    with pytest.raises(SetupError, match=expected_advice):
        da_det.adapt(**arguments | {"source": (), "labelled": source})
    with pytest.raises(SetupError, match=expected_advice):
        da_det.evaluate(config=trained["config"], weights=trained["weights"], dataset=source)
    assert da_det.adapt(**arguments, classes=["disc", "square", "triangle"])["classes"][0] == "disc"


def test_minutes_become_steps_once_and_a_resumed_run_equals_its_repeat(
    trained, tmp_path, monkeypatch
):
    failing_steps = [3]
    call_before_each_step(monkeypatch, lambda trainer: trainer.iter in failing_steps and 1 / 0)
    arguments = trained | {"output": tmp_path / "run", "minutes": 6}
    fix_timings(monkeypatch, step=60.0, image=0.0001)
    with pytest.raises(ZeroDivisionError):
        da_det.adapt(**arguments)
    failing_steps.clear()
    fix_timings(monkeypatch, step=1.0, image=0.0001)
    summary = da_det.adapt(**arguments)
    assert summary["steps"] == 5  # 88% of six minutes

    main([*shlex.split(summary["command"])[1:], "--output", str(tmp_path / "repeat")])
    repeat = read_json(tmp_path / "repeat/summary.json")
    assert_same_weights(get_adapted_path(summary), get_adapted_path(repeat))

    failing_steps.append(0)  # a finished run trains no more, and no other takes its directory
    assert da_det.adapt(**arguments) == summary
    assert da_det.adapt(**add_overrides(arguments, "DA.ACCUMULATE", 2)) == summary
    with pytest.raises(SetupError, match="holds another run: the budget differs"):
        da_det.adapt(**arguments | {"minutes": 7})
    with pytest.raises(SetupError, match="another run: SEED was 0 and is 1"):
        da_det.adapt(**add_overrides(arguments, "SEED", 1))


def test_a_copied_run_names_its_own_model_and_a_changed_target_is_named(trained, shapes, tmp_path):
    target = shutil.copytree(trained["target"], tmp_path / "site")
    arguments = trained | {"target": target, "steps": 1}
    da_det.adapt(**arguments, output=tmp_path / "run")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert da_det.adapt(**arguments, output=copy)["model"] == str(copy / "model.pth")
    assert resolve_model(config=copy / "config.yaml").weights == str(copy / "model.pth")

    with pytest.raises(SetupError, match=r"--labelled was not given and is .*hazy_test\.json"):
        da_det.adapt(**arguments, output=copy, labelled=shapes.test)
    shutil.copy(target / "00001.png", target / "00002.png")
    with pytest.raises(SetupError, match="site has other images"):
        da_det.adapt(**arguments, output=copy)
    shutil.copy(target / "00001.png", target / "new.png")
    with pytest.raises(SetupError, match="site had 300 images and has 301"):
        da_det.adapt(**arguments, output=copy)


def test_without_a_model_one_is_trained_and_each_target_gets_a_verdict(shapes, tmp_path):
    overrides = ["MODEL.WEIGHTS", "", "DA.SELECTION.IMAGES", 2, "DA.DIVERGENCE.IMAGES", 2]
    overrides += ["MODEL.RESNETS.NORM", "GN", "MODEL.ROI_BOX_HEAD.FC_DIM", 16]
    targets = [shapes.target_directory, f"second={shapes.test}"]
    summary = da_det.adapt(
        source=shapes.source, target=targets, output=tmp_path, steps=1, overrides=overrides
    )
    assert summary["classes"] == ["disc", "square", "triangle"] and "Train" in summary["plan"]
    assert read_weights(summary["model"])["roi_heads.box_predictor.cls_score.bias"].shape == (4,)
    assert [target["name"] for target in summary["targets"]] == ["hazy", "second"]


def test_each_dataset_is_read_once_and_writers_get_the_metrics(
    trained, shapes, tmp_path, monkeypatch
):
    class RecordingWriter(EventWriter):
        def write(self):
            logged_names.update(get_event_storage().latest())

    logged_names = set()
    read_paths = []
    read_path = datasets.read_path
    monkeypatch.setattr(datasets, "read_path", lambda *x: read_paths.append(x[0]) or read_path(*x))
    arguments = add_overrides(trained, "DATASETS.TEST", [shapes.test])
    da_det.adapt(**arguments, output=tmp_path, steps=1, writers=[RecordingWriter()])
    assert sorted(read_paths) == sorted(
        map(str, [trained["source"], trained["target"], shapes.test])
    )
    assert {"total_loss", "selection_score"} <= logged_names


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": None, "minutes": 0.01}, "No step fits"),
        ({"target": "nowhere"}, "nowhere"),
        ({"weights": "gone.pth"}, "gone.pth"),
        ({"weights": None, "source": ()}, "not a complete trained detector"),
        ({"overrides": ["MODEL.ROI_HEADS.NUM_CLASSES", 5]}, "by --classes"),
    ],
)
def test_a_bad_request_is_an_error_and_leaves_no_plan(trained, tmp_path, change, message):
    with pytest.raises(SetupError, match=message):
        da_det.adapt(**trained | {"output": tmp_path, "steps": 1} | change)
    assert not (tmp_path / "plan.json").exists()


def test_the_output_cannot_be_inside_an_input(trained):
    with pytest.raises(SetupError, match="is inside"):
        da_det.adapt(**trained, output=trained["target"] / "run")


@pytest.mark.parametrize(
    ("command", "name"),
    [("adapt", "model.pth"), ("sweep", "trials.csv"), ("sweep", "trials.png")],
)
def test_a_file_of_the_user_is_not_replaced(trained, tmp_path, command, name):
    (tmp_path / name).write_text("the user's")
    with pytest.raises(SetupError, match=f"{name} exists already"):
        getattr(da_det, command)(**trained, output=tmp_path, steps=1)
    assert (tmp_path / name).read_text() == "the user's"


def test_the_default_teacher_is_planned_and_repeated_unless_it_was_declined(
    trained, tiny_backbone, tmp_path
):
    teacher_options = {"BACKBONE": tiny_backbone, "STEPS": 2, "MAX_PATCHES": 9, "TARGET_IMAGES": 12}
    overrides = []
    for key, value in teacher_options.items():
        overrides += [f"DA.FOUNDATION_TEACHER.{key}", value]
    arguments = add_overrides(trained, *overrides)
    summary = da_det.adapt(**arguments, output=tmp_path / "default", steps=1)
    assert "--teacher foundation" in summary["command"]
    assert list(tmp_path.glob("default/foundation_teacher/*.pth"))

    write_subset(trained["target"].with_name("hazy_test.json"), tmp_path / "labels.json", 0, 3)
    options = {"labelled": tmp_path / "labels.json", "overrides": arguments["overrides"]}
    summary = da_det.adapt(
        tmp_path / "default", output=tmp_path / "labels_only", steps=3, **options
    )
    assert list(tmp_path.glob("labels_only/folds/[0-9]"))
    assert not (tmp_path / "labels_only/foundation_teacher").exists()

    def add_target(run_name, target_name, output_name):
        da_det.adapt(
            tmp_path / run_name,
            target=trained["target"].with_name(target_name),
            output=tmp_path / output_name,
            steps=1,
            overrides=arguments["overrides"],
        )

    # A model that has trained on labels gets one teacher for a new target, which has those labels.
    get_adapted_path(summary).replace(tmp_path / "labels_only/model.pth")
    add_target("labels_only", "clear_test", "new_site")
    assert len(list(tmp_path.glob("new_site/foundation_teacher/*.pth"))) == 1

    da_det.adapt(**arguments, teacher="none", output=tmp_path / "declined", steps=1)
    add_target("declined", "hazy_test", "continued")
    assert not (tmp_path / "continued/foundation_teacher").exists()
