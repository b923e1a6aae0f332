"""Scores stored in checkpoints."""

from dataclasses import asdict

import torch
from helpers import build_tiny_model

from da_det.engine.candidates import BASELINE_NAME, CandidateStore, read_candidates
from da_det.models.model_spec import ModelSpec
from da_det.selection.score_storage import decode_scores
from da_det.selection.scores import LabelledScores, ModelScores, TargetScores
from da_det.structures import BoxTable

BOX = [0.0, 0.25, 0.5, 1.0]


def test_scores_survive_a_round_trip_through_a_checkpoint(run_config, tmp_path):
    detections = BoxTable.from_rows([[3, 1, 0.5, *BOX], [4, 0, 0.0, *BOX]])
    ground_truth = BoxTable.from_rows([[3, 1, 1, *BOX], [4, 2, 1, *BOX]], crowd=[False, True])
    groups = torch.arange(5)
    counts = torch.tensor([1, 2, 3])
    target = TargetScores("fog", 5, detections, detections[:0], counts, detections[:1], True)
    labelled = LabelledScores(detections, ground_truth, torch.ones(5).long(), groups, True)
    scores = ModelScores((target,), ground_truth, groups, labelled, None, 7.5)
    cfg = run_config()
    CandidateStore(tmp_path).save(BASELINE_NAME, build_tiny_model(cfg).detector, -1, scores)

    stored = torch.load(tmp_path / "model_start.pth", weights_only=True)
    assert stored["source_truth"].tolist() == [[3, 1, 1, *BOX], [4, 2, 0, *BOX]]
    baseline, adapted = read_candidates(tmp_path, ModelSpec(cfg))
    assert adapted is None
    assert (baseline.num_steps, baseline.model.weights) == (0, str(tmp_path / "model_start.pth"))
    assert repr(asdict(baseline.scores)) == repr(asdict(scores))


def test_scores_of_release_0_3_0_are_read_as_one_target():
    rows = torch.tensor([[0, 1, 0.5, *BOX]])
    labels = torch.tensor([[0, 1, 1, *BOX], [1, 1, 0, *BOX]])
    checkpoint = {
        "evidence": {"found": rows, "enlarged": rows[:0], "counts": torch.tensor([0, 1])},
        "images": 4,
        "labelled": (rows, labels),
        "labelled_images": 2,
        "selection_score": 3.0,
    }
    scores = decode_scores(checkpoint)
    (target,) = scores.targets
    assert (target.num_images, len(target.detections), len(target.reference_detections)) == (
        4,
        1,
        0,
    )
    assert scores.labelled.ground_truth.crowd.tolist() == [False, True]
    assert scores.labelled.match().compute_ap50() == {1: 100}
    assert decode_scores({"model": {}}) is None
