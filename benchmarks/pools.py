#!/usr/bin/env python
"""Score checkpoints of one shift, and store their detections for selection.py and labels.py.

A pool is a directory with one file per model. Each has the model's scores as a checkpoint stores
them, with the test set as the labelled images, and the value of each validator.
"""

import argparse
import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from da_det import VALIDATORS, build_domain_train_loader
from da_det.data.domain_data import load_domain_data
from da_det.domain_shift.estimation import estimate_domain_shift
from da_det.models.builder import load_detector
from da_det.models.model_spec import ModelSpec, resolve_model
from da_det.selection.score_storage import decode_scores, encode_scores
from da_det.selection.scores import (
    LabelledScores,
    ModelScores,
    collect_scores,
    compute_target_outputs,
)
from da_det.selection.validation_set import ValidationSet
from da_det.selection.validators.registry import list_usable_validators

BASELINE_NAME = "initial"


@dataclass(frozen=True)
class Pool:
    """The models of one shift. The baseline is first in each list."""

    name: str
    model_names: list[str]
    scores: list[ModelScores]  # without labels
    test_scores: list[LabelledScores]
    validator_scores: list[dict[str, float]]
    ap50: np.ndarray  # on the test set


def load_pools(directory: Path) -> list[Pool]:
    """Load each subdirectory of `directory`."""
    return [_load_pool(path) for path in sorted(directory.iterdir()) if path.is_dir()]


def store_pool(baseline: ModelSpec, checkpoints: list[Path], output_directory: Path) -> None:
    """Score `baseline` and `checkpoints` on the first target and test set of its config."""
    cfg = baseline.config
    data = load_domain_data(cfg)
    loader = build_domain_train_loader(cfg, data=data)
    survey = estimate_domain_shift(load_detector(cfg), loader, cfg.DA.SURVEY.IMAGES)
    validation_set = replace(
        ValidationSet.from_domain_data(cfg, data, survey),
        labelled=data.test_sets[cfg.DATASETS.TEST[0]].records,
    )
    models = {BASELINE_NAME: baseline}
    for path in checkpoints:
        models[f"{path.parent.name}_{path.stem}"] = baseline.replace_weights(path)
    output_directory.mkdir(parents=True, exist_ok=True)
    baseline_scores = None
    for name, model in models.items():
        detector = load_detector(model.config)
        outputs = compute_target_outputs(detector, validation_set, baseline_scores)
        scores = collect_scores(outputs, is_baseline=name == BASELINE_NAME)
        baseline_scores = baseline_scores or scores
        validator_scores = {
            validator: VALIDATORS[validator](outputs[0])
            for validator in list_usable_validators(detector.layout)
        }
        entry = encode_scores(scores) | {"validators": validator_scores}
        torch.save(entry, output_directory / f"{name}.pt")


def _load_pool(directory: Path) -> Pool:
    paths = sorted(directory.glob("*.pt"), key=lambda path: (path.stem != BASELINE_NAME, path.stem))
    entries = [torch.load(path, weights_only=True) for path in paths]
    scores = []
    test_scores = []
    for path, entry in zip(paths, entries, strict=True):
        model_scores = decode_scores(entry)
        if model_scores is None or model_scores.labelled is None:
            raise SystemExit(f"{path} has no detections in a test set. Write it with pools.py.")
        scores.append(replace(model_scores, labelled=None))
        test_scores.append(model_scores.labelled)
    return Pool(
        name=directory.name,
        model_names=[path.stem for path in paths],
        scores=scores,
        test_scores=test_scores,
        validator_scores=[entry.get("validators", {}) for entry in entries],
        ap50=np.array([labelled.match().compute_mean_ap50() for labelled in test_scores]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", required=True, help="with a source, a target and a test set")
    parser.add_argument("--baseline", required=True, help="the initial weights")
    parser.add_argument("--checkpoints", nargs="+", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="such as output/pools/fog")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE", help="overrides")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    baseline = resolve_model(config=args.config, weights=args.baseline, overrides=args.set)
    store_pool(baseline, args.checkpoints, args.output)


if __name__ == "__main__":
    main()
