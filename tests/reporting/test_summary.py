import itertools
import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from da_det.planning.finished_run import read_finished_run
from da_det.reporting.summary import choose_thresholds, keep_target_models, locate_results
from da_det.selection.scores import LabelledScores
from da_det.structures import BoxTable


def make_summary(verdict, basis, target_verdicts):
    names = ("original.pth", "model.pth") if verdict == "adopt" else ("model.pth", "candidate.pth")
    return {
        "verdict": verdict,
        "evidence": {"basis": basis},
        "models": {
            side: {"config": "config.yaml", "weights": name}
            for side, name in zip(("before", "after"), names, strict=True)
        },
        "targets": [
            {"name": f"site{index}", "verdict": decision}
            for index, decision in enumerate(target_verdicts)
        ],
    }


@pytest.mark.parametrize(
    ("verdict", "target_verdicts", "expected"),
    [
        ("adopt", ["adopt", "inconclusive"], ["model.pth", "model.pth"]),
        ("inconclusive", ["adopt", "keep_original"], ["candidate.pth", "model.pth"]),
    ],
)
def test_each_target_names_the_model_to_deploy_there(verdict, target_verdicts, expected):
    summary = make_summary(verdict, "label_free", target_verdicts)
    located = locate_results(summary, Path("/runs/new"), "model.pth")
    assert located["model"] == "/runs/new/model.pth"
    assert [x["model"] for x in located["targets"]] == [f"/runs/new/{name}" for name in expected]


@pytest.mark.parametrize(
    ("verdict", "basis", "expected"),
    [
        ("adopt", "label_free", "suggest"),
        ("inconclusive", "labelled", "suggest"),
        ("adopt", "labelled", "export"),
        ("keep_original", "labelled", "suggest"),
    ],
)
def test_every_run_has_a_next_step(verdict, basis, expected):
    summary = locate_results(make_summary(verdict, basis, []), Path("/my run"), "model.pth")
    assert shlex.split(summary["next_step"]["command"])[1:4] == [expected, "--model", "/my run"]


def test_the_next_step_names_the_targets_on_which_a_rejected_model_is_adopted():
    summary = make_summary("keep_original", "labelled", ["adopt", "keep_original"])
    next_step = locate_results(summary, Path("/run"), "model.pth")["next_step"]
    assert next_step["text"].startswith("Keep the initial model, except on site0.")


def test_a_target_keeps_the_candidate_of_an_earlier_run_through_later_runs(tmp_path):
    summary = make_summary("inconclusive", "label_free", ["adopt", "keep_original"])
    summary["candidate"] = "candidate.pth"
    directories = [tmp_path / name for name in ("first", "second", "third")]
    for directory, next_directory in itertools.pairwise(directories):
        directory.mkdir()
        for target in summary["targets"]:
            target["evidence"] = {}
        (directory / "summary.json").write_text(json.dumps(summary | {"format_version": 1}))
        summary = make_summary("adopt", "labelled", ["adopt", "adopt"]) | {"reason": ""}
        summary = keep_target_models(summary, read_finished_run(directory).target_models)
        summary = locate_results(summary, next_directory, "model.pth")
    expected = [str(tmp_path / "first/candidate.pth"), str(tmp_path / "third/model.pth")]
    assert [target["model"] for target in summary["targets"]] == expected
    assert f"On site0, keep {expected[0]}" in summary["reason"]


@pytest.mark.parametrize(
    ("stored", "expected"), [({}, ["common", "rare"]), ({"common": 0.8, "rare": 0.8}, ["common"])]
)
def test_a_few_objects_do_not_replace_a_stored_threshold(stored, expected):
    boxes = BoxTable.from_rows([[index, index // 5, 0.9, 0, 0, 0.5, 0.5] for index in range(6)])
    labelled = LabelledScores(boxes, boxes, torch.ones(6), torch.arange(6))
    candidate = SimpleNamespace(
        scores=SimpleNamespace(labelled=labelled), model=SimpleNamespace(score_thresholds=stored)
    )
    assert list(choose_thresholds(candidate, ["common", "rare"])) == expected
