import csv

import pytest

from da_det.reporting.study import Trial, rank_trials, summarise_study, write_trial_files


def make_trial(number, method, seed, score, ap50):
    settings = {"DA.METHODS": method, "SEED": seed}
    trial = Trial(number=number, settings=settings, seed=seed, test={"fog": {"AP50": ap50}})
    return trial.add_history(
        [{"step": 0, "selection_score": 1}, {"step": 9, "selection_score": score}]
    )


TRIALS = [
    make_trial(1, "=noisy", seed=0, score=2, ap50=90),
    make_trial(2, "=noisy", seed=1, score=9, ap50=94),
    make_trial(3, "stable", seed=0, score=6, ap50=50),
    make_trial(4, "stable", seed=1, score=7, ap50=50),
]


def test_neither_the_best_seed_nor_the_test_score_selects():
    assert [trial.number for trial in rank_trials(TRIALS, has_seeds=True)] == [3, 4, 1, 2]
    assert [trial.number for trial in rank_trials(TRIALS, has_seeds=False)] == [2, 4, 3, 1]


def test_a_study_has_the_mean_and_the_sample_deviation_of_each_setting():
    noisy, stable = summarise_study(TRIALS, has_seeds=True)
    assert (noisy["settings"], noisy["seeds"]) == ({"DA.METHODS": "=noisy"}, [0, 1])
    assert noisy["test"]["fog"]["AP50"] == pytest.approx({"mean": 92, "std": 8**0.5})
    assert stable["selection_score"] == 6.5


def test_the_table_has_a_row_for_each_trial_and_no_formula(tmp_path):
    write_trial_files(tmp_path, TRIALS, has_seeds=True)
    rows = list(csv.DictReader((tmp_path / "trials.csv").read_text().splitlines()))
    assert [row["AP50 mean fog"] for row in rows] == ["92.0", "92.0", "50.0", "50.0"]
    assert rows[0]["DA.METHODS"] == "'=noisy"
