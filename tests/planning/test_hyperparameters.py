import pytest
from helpers import make_tiny_config

from da_det.config import override_config
from da_det.engine.step_timing import Timings
from da_det.planning import hyperparameters
from da_det.planning.budget import CostModel


def test_more_devices_see_the_target_as_often_in_fewer_steps():
    cfg = make_tiny_config("fpn", "SOLVER.IMS_PER_BATCH", 4)
    four_devices = override_config(cfg, hyperparameters.list_batch_options(cfg, (), 4)[0])
    for num_images, expected in ((100, 400), (8000, 10_000), (10**6, 20_000)):
        assert hyperparameters.choose_default_steps(cfg, num_images) == expected
        assert hyperparameters.choose_default_steps(four_devices, num_images, 4) == expected // 4


@pytest.mark.parametrize("fixed_keys", [(), ["DA.ACCUMULATE"]])
def test_each_batch_option_needs_less_memory_than_the_last(fixed_keys):
    cfg = make_tiny_config("fpn", "SOLVER.IMS_PER_BATCH", 8)
    options = hyperparameters.list_batch_options(cfg, fixed_keys, 1)
    configs = [override_config(cfg, option) for option in options]
    assert [x.SOLVER.IMS_PER_BATCH // x.DA.ACCUMULATE for x in configs] == [8, 4, 2]


@pytest.mark.parametrize(
    ("overrides", "searched_keys", "expected"),
    [
        ({}, [], True),
        ({"DA.METHODS": ["mean_teacher", "foundation_teacher"]}, ["SEED"], True),
        ({"SOLVER.BASE_LR": 0.01}, [], False),
        ({}, ["SOLVER.BASE_LR"], False),
        ({"SOLVER.BASE_LR": 1e-4, "DA.OPTIMIZER": "adamw"}, [], True),
        ({"DA.OPTIMIZER": ""}, [], False),
        ({"DA.METHODS": ["da_faster"]}, [], False),
        ({}, ["DA.METHODS"], False),
        ({"DATASETS.TRAIN": [], "DATASETS.TARGET": ["target"]}, [], False),
    ],
)
def test_adamw_never_gets_a_setting_that_is_meant_for_sgd(overrides, searched_keys, expected):
    cfg = make_tiny_config("fpn", "DA.METHODS", ["rescale", "mean_teacher"])
    cfg = override_config(cfg, overrides)
    assert hyperparameters.should_use_adamw(cfg, overrides, searched_keys) is expected


def test_fine_tuning_keeps_no_value_of_another_optimiser():
    adamw = make_tiny_config("fpn", "SOLVER.WEIGHT_DECAY", 0.05, "SOLVER.MOMENTUM", 0.0)
    solvers = [
        override_config(cfg, hyperparameters.get_fine_tuning_settings(cfg)).SOLVER
        for cfg in (adamw, make_tiny_config("fpn"))
    ]
    assert solvers[0] == solvers[1]


@pytest.mark.parametrize(
    ("box_side", "input_size", "anchor_size"), [(15, 512, 16), (7, 512, 8), (90, 480, 32)]
)
def test_a_new_detector_fits_the_boxes_of_the_source(box_side, input_size, anchor_size):
    box = {"bbox": [0, 0, box_side, box_side], "bbox_mode": 1, "category_id": 0}
    source = [{"height": 512, "width": 640, "annotations": [box]}]
    settings = hyperparameters.get_new_detector_settings("cpu", source)
    assert settings["INPUT.MIN_SIZE_TEST"] == input_size
    assert settings["MODEL.ANCHOR_GENERATOR.SIZES"][0] == [anchor_size]


@pytest.mark.parametrize(
    "options",
    [{}, {"has_source_stage": True}, {"num_labelled": 20}, {"num_trials": 3, "num_rounds": 3}],
)
def test_the_fitted_steps_fill_the_time_limit_without_exceeding_it(options):
    cfg = make_tiny_config("fpn", "DA.SELECTION.IMAGES", 100, "DATASETS.TARGET", ["target"])
    costs = CostModel(Timings(step=0.5, image=0.05, startup=1.0), **options)
    steps = costs.fit_steps(cfg, 1200)
    assert 0.85 * 1200 < costs.estimate_seconds(cfg, steps) <= 1200
    num_long_stages = costs.num_rounds + costs.has_source_stage
    assert 0.5 * 1200 < num_long_stages * steps * 0.5 < 1200


def test_a_short_time_limit_reduces_the_samples_but_still_allows_a_verdict():
    sample_sizes = ["DA.SELECTION.IMAGES", 100, "DA.SURVEY.IMAGES", 48]
    cfg = make_tiny_config("fpn", *sample_sizes, "DATASETS.TARGET", ["target"])
    costs = CostModel(Timings(step=0.5, image=0.05, startup=1.0))
    assert costs.fit_sample_sizes(cfg, 3600)["DA.SELECTION.IMAGES"] == 100
    assert 10 < costs.fit_sample_sizes(cfg, 120)["DA.SELECTION.IMAGES"] < 50
    assert costs.fit_sample_sizes(cfg, 1)["DA.SELECTION.IMAGES"] == 10
