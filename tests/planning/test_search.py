import pytest
from helpers import make_tiny_config

from da_det import SetupError
from da_det.planning.search import list_trials, resolve_trial_settings


@pytest.fixture
def cfg():
    methods = ["restyle", "mean_teacher", "maf"]
    datasets = ["DATASETS.TRAIN", ["source"], "DATASETS.TARGET", ["target"]]
    solver = ["SOLVER.BASE_LR", 0.01, "SOLVER.IMS_PER_BATCH", 4]
    return make_tiny_config("fpn", "DA.METHODS", methods, *datasets, *solver)


def test_lambda_stands_for_the_loss_weight_of_each_method(cfg):
    trials = list_trials(cfg, {"lambda": [2], "DA.METHODS": [["maf"], ["mean_teacher"]]}, 9)
    assert [resolve_trial_settings(cfg, trial) for trial in trials] == [
        {"DA.METHODS": ["maf"], "DA.MAF.LAMBDA": 2.0},
        {"DA.METHODS": ["mean_teacher"], "DA.MEAN_TEACHER.WEIGHT": 2.0},
    ]


def test_the_default_search_varies_lambda_and_the_learning_rate(cfg):
    trials = list_trials(cfg, None, 9)
    assert trials[0] == {
        "DA.MEAN_TEACHER.WEIGHT": 0.5,
        "DA.MAF.LAMBDA": 0.1,
        "SOLVER.BASE_LR": 0.01,
    }
    assert len(set(map(str, trials))) == 9
    assert all(trial in trials for trial in list_trials(cfg, None, 2))


def test_seeds_do_not_count_against_the_number_of_combinations(cfg):
    trials = list_trials(cfg, {"SOLVER.BASE_LR": [0.1, 0.2]}, 2, seeds=[0, 7])
    assert [tuple(trial.values()) for trial in trials] == [(0.1, 0), (0.1, 7), (0.2, 0), (0.2, 7)]


def test_every_searched_list_of_methods_gets_the_teacher(cfg):
    settings = resolve_trial_settings(cfg, {"DA.METHODS": ["restyle"]}, teacher="boxes.json")
    assert settings["DA.METHODS"] == ["restyle", "outside_teacher"]


@pytest.mark.parametrize(
    "search",
    [
        {"DA.NOTHING": [1]},
        {"SOLVER.MAX_ITER": [5]},
        {"DA.METHODS": [["magic"]]},
        {"SEED": []},
        {"SOLVER.IMS_PER_BATCH": [4, 3]},
        {"DA.ACCUMULATE": [3]},
        {"DA.METHODS": [["restyle"]], "lambda": [1]},
    ],
)
def test_a_bad_search_fails_before_any_trial(cfg, search):
    with pytest.raises(SetupError, match=r"Cannot (try|search)"):
        list_trials(cfg, search, 12)


@pytest.mark.parametrize(("seeds", "search"), [([1, 1], None), ([-1], None), ([0], {"SEED": [1]})])
def test_bad_seeds_are_an_error(cfg, seeds, search):
    with pytest.raises(SetupError, match="--seeds"):
        list_trials(cfg, search, 12, seeds)
