"""The survey and the default methods, with a detector that has learned its source."""

import json

import pytest
from PIL import Image

import da_det
from da_det.commands.pipeline.shift_estimation import survey_targets
from da_det.data.domain_data import load_domain_data
from da_det.data.images.synthetic import write_shapes
from da_det.engine import run
from da_det.models.builder import load_detector

pytestmark = pytest.mark.slow

CLASS_NAMES = ["disc", "square", "triangle"]


def make_config(model, targets, *overrides):
    datasets = [
        "DATASETS.TRAIN",
        [str(model["source"])],
        "DATASETS.TARGET",
        list(map(str, targets)),
    ]
    no_scoring = ["DA.SELECTION.PERIOD", 0, "DA.DIVERGENCE.PERIOD", 0, "DA.SURVEY.IMAGES", 24]
    weights = ["MODEL.WEIGHTS", str(model["weights"]), "DA.CLASSES", CLASS_NAMES]
    return run.load_config(model["config"], [*datasets, *no_scoring, *weights, *overrides])


def write_small_shapes(directory, num_images, seed, scale=0.6):
    """Clear shapes, shrunk into a corner of a dark image of the usual size."""
    labels = write_shapes(directory, num_images, hazy=False, seed=seed)
    side = round(64 * scale)
    for path in directory.iterdir():
        canvas = Image.new("RGB", (64, 64), (20, 20, 20))
        canvas.paste(Image.open(path).resize((side, side)))
        canvas.save(path)
    content = json.loads(labels.read_text())
    for box in content["annotations"]:
        box["bbox"] = [value * side / 64 for value in box["bbox"]]
    labels.write_text(json.dumps(content))
    return labels


def train_model(model, targets, directory, steps, *overrides):
    schedule = ["SOLVER.MAX_ITER", steps, "SOLVER.STEPS", [], "SOLVER.BASE_LR", 0.002]
    run.train(make_config(model, targets, *schedule, "OUTPUT_DIR", str(directory), *overrides))
    return model | {"weights": directory / "model_final.pth"}


def evaluate_model(model, labels):
    files = {"config": model["config"], "weights": model["weights"]}
    return da_det.evaluate(**files, classes=CLASS_NAMES, dataset=labels)["bbox"]


@pytest.fixture(scope="module")
def converged(trained, tmp_path_factory):
    """`trained`, with a detector that has learned the source fully and so can be a teacher."""
    source_only = ["DA.METHODS", [], "SOLVER.BASE_LR", 0.01, "SOLVER.STEPS", [200]]
    directory = tmp_path_factory.mktemp("converged")
    return train_model(trained, [], directory, 250, *source_only, "DA.BFLOAT16", False)


@pytest.mark.parametrize("has_source", [True, False])
def test_the_survey_finds_smaller_objects_and_no_shift_where_there_is_none(
    trained, tmp_path, has_source
):
    targets = [
        write_small_shapes(tmp_path / "small", 24, seed=5),
        write_shapes(tmp_path / "same", 24, hazy=False, seed=5),
    ]
    source = [] if has_source else ["DATASETS.TRAIN", []]
    cfg = make_config(trained, targets, *source, "DA.SURVEY.IMAGES", 48)
    small, same = survey_targets(load_detector(cfg), cfg, load_domain_data(cfg)).shifts
    assert 0.45 < small.scale < 0.8 and 0.87 < same.scale < 1.15
    if has_source:
        assert small.appearance_z_scores["brightness"] < -1 and same.appearance_shift < 0.5


@pytest.mark.parametrize("overrides", [[], ["DATASETS.TRAIN", []]], ids=["source", "source_free"])
def test_smaller_objects_are_detected_better(converged, tmp_path, overrides):
    target = write_small_shapes(tmp_path / "small", 100, seed=5)
    test_set = write_small_shapes(tmp_path / "test", 40, seed=6)
    adapted = train_model(converged, [target], tmp_path / "run", 80, *overrides)
    assert (
        evaluate_model(adapted, test_set)["AP50"] > evaluate_model(converged, test_set)["AP50"] + 8
    )


def test_a_class_that_the_source_lacks_keeps_its_accuracy(converged, demo, tmp_path):
    test_set = demo.test.replace("hazy_test", "clear_test")
    drop_triangles = ["DA.CLASS_MAP", [["triangle", ""]]]
    adapted = train_model(converged, [converged["target"]], tmp_path, 80, *drop_triangles)
    before, after = (evaluate_model(x, test_set)["AP50-triangle"] for x in (converged, adapted))
    assert after > before - 3 > 80


def test_the_survey_claims_nothing_that_it_cannot_measure(trained):
    cfg = make_config(trained, [trained["target"]], "DA.CLASS_MAP", [["triangle", ""]])
    default_mapper = da_det.DomainMapper(cfg)

    def map_to_unit_range(record):
        mapped = default_mapper(record)
        return mapped | {"image": mapped["image"] / 255}

    loader = da_det.build_domain_train_loader(cfg, map_to_unit_range)
    survey = da_det.take_survey(da_det.DomainAdaptiveRCNN(cfg), loader, 8)  # with random weights
    assert survey.appearance_shift == 1
    assert not survey.missing_classes and not survey.shifts[0].detections_per_image
