import csv
from statistics import mean, stdev

import pytest
from command_helpers import (
    assert_same_weights,
    call_before_each_step,
    fix_timings,
    get_adapted_path,
    read_json,
)

import da_det
from da_det.commands.pipeline.trials import get_pruning_reason
from da_det.errors import OutOfMemoryError


def read_trial_rows(directory):
    return list(csv.DictReader((directory / "trials.csv").read_text().splitlines()))


@pytest.mark.slow
def test_a_sweep_survives_failed_trials_resumes_and_delivers_the_best_step(
    trained, tmp_path, monkeypatch
):
    steps = []  # the learning rate and the iteration of each step

    def score_by_script(outputs):
        """Highest for the middle learning rate, halfway through."""
        learning_rate, iteration = steps[-1]
        return 1.0 + (3 - abs(iteration - 1) if learning_rate == 0.002 else 0)

    def fail_at_some_steps(trainer):
        steps.append((trainer.cfg.SOLVER.BASE_LR, trainer.iter))
        if steps[-1] == (0.002, 3) and steps.count(steps[-1]) == 1:
            raise KeyboardInterrupt
        if steps[-1] == (0.004, 0):
            raise OutOfMemoryError("Out of memory.")

    fix_timings(monkeypatch)
    call_before_each_step(monkeypatch, fail_at_some_steps)
    monkeypatch.setitem(da_det.VALIDATORS, "scripted", score_by_script)
    overrides = [*trained["overrides"], "DA.SELECTION.VALIDATOR", "scripted"]
    arguments = trained | {"output": tmp_path / "run", "steps": 4, "overrides": overrides}
    arguments["search"] = {"SOLVER.BASE_LR": [1e30, 0.001, 0.002, 0.003, 0.004]}
    with pytest.raises(KeyboardInterrupt):
        da_det.sweep(**arguments)
    best_checkpoint = (tmp_path / "run/trials/3/model_adapted.pth").read_bytes()
    summary = da_det.sweep(**arguments)

    assert steps.count((0.001, 0)) == steps.count((0.002, 2)) == 1
    assert (0.003, 2) not in steps
    rows = read_trial_rows(tmp_path / "run")
    assert (rows[0]["SOLVER.BASE_LR"], rows[0]["step"]) == ("0.002", "2")
    assert {row["trial"]: row["status"] for row in rows} == {
        "1": "diverged",
        "2": "finished",
        "3": "finished",
        "4": "stopped early",
        "5": "ran out of memory",
    }
    (tmp_path / "best.pth").write_bytes(best_checkpoint)
    assert_same_weights(get_adapted_path(summary), tmp_path / "best.pth")
    assert not list(tmp_path.glob("run/trials/*/*.pth"))
    assert (tmp_path / "run/trials.png").read_bytes().startswith(b"\x89PNG")
    assert read_json(tmp_path / "run/summary.json") == summary


@pytest.mark.slow
def test_seeds_repeat_each_setting_and_the_table_has_their_mean_and_spread(
    trained, shapes, tmp_path, monkeypatch
):
    fix_timings(monkeypatch)
    overrides = [*trained["overrides"], "DATASETS.TEST", [shapes.test], "DA.SELECTION.PERIOD", 3]
    summary = da_det.sweep(
        **trained | {"overrides": overrides},
        search={"DA.METHODS": [[], ["restyle"]]},
        seeds=[4, 5],
        steps=3,
        output=tmp_path,
    )
    rows = read_trial_rows(tmp_path)
    assert [(row["seed"], row["status"]) for row in rows] == 2 * [
        ("4", "finished"),
        ("5", "finished"),
    ]
    assert summary["seed"] == 4
    scores = [float(row[f"AP {shapes.test}"]) for row in rows[:2]]
    expected = {"mean": mean(scores), "std": stdev(scores)}
    assert summary["study"][0]["test"][shapes.test]["AP"] == pytest.approx(expected)
    assert float(rows[0][f"AP mean {shapes.test}"]) == pytest.approx(expected["mean"])
    delivered = da_det.evaluate(get_adapted_path(summary), dataset=shapes.test)
    assert delivered["bbox"]["AP"] == pytest.approx(scores[0], abs=0.01)


def make_history(*scores):
    return [{"step": 10 * index, "selection_score": score} for index, score in enumerate(scores)]


@pytest.mark.parametrize(
    ("scores", "num_earlier", "is_pruned"),
    [
        ((5, 0), 0, True),  # collapsed
        ((0, 0), 0, False),  # as it began
        ((5, 4), 1, False),  # one earlier trial makes no median
        ((5, 4), 2, True),
        ((5, 6), 2, False),  # slow, but rising
        ((5, 6, 6), 2, True),
        ((5, 9, 4), 2, False),  # its best score counts
    ],
)
def test_the_median_rule_prunes_poor_trials(scores, num_earlier, is_pruned):
    earlier_histories = [make_history(5, 7, 8, 8, 8)] * num_earlier + [make_history(5)]
    assert (
        bool(get_pruning_reason(make_history(*scores), earlier_histories, max_steps=40))
        == is_pruned
    )
