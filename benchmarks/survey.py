#!/usr/bin/env python
"""Compare the order and the recommendations of `da-det survey` with the true loss of AP50.

Each source model is surveyed on its real targets, on graded corruptions of its source test set,
and on unshifted subsets of that set. The reference is a sample of its training set, as it is for
most users. Detections are cached, so a change of the ranking needs no model.
"""

import argparse
import json
from collections import Counter
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr
from tabulate import tabulate
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

from da_det.data.batches.scale_jitter import resize_image
from da_det.data.datasets import read_labelled_dataset
from da_det.detectors import Detector, build_mapper
from da_det.domain_shift.assessment import choose_reference_target, rank_targets
from da_det.domain_shift.degradation import DegradationModel, estimate_degradation
from da_det.domain_shift.domain_outputs import DomainOutputs, compute_domain_outputs
from da_det.evaluation.inference import build_ground_truth_table, iter_rank_inputs, sample_records
from da_det.evaluation.matching import Matches
from da_det.models.builder import load_detector
from da_det.models.model_spec import resolve_model
from da_det.structures import BoxTable


@dataclass(frozen=True)
class Source:
    """A source model's config and datasets, relative to the data directory."""

    config: str
    num_classes: int
    training_set: str
    test_set: str
    targets: tuple[str, ...]


SOURCES = {
    "street": Source(
        "yardstick.yaml",
        3,
        "street/day_train",
        "street/day_test",
        ("street/fog_test", "street/night_test"),
    ),
    "blood": Source(
        "yardstick_blood.yaml", 2, "blood/pbc_train", "blood/pbc_test", ("blood/raabin_test",)
    ),
    "farm": Source(
        "yardstick_256.yaml",
        1,
        "farm/ground_train",
        "farm/ground_test",
        ("farm/drone_test", "unripe/green_test", "distractor/orchard_test"),
    ),
    "altitude": Source(
        "yardstick_256.yaml", 3, "altitude/low_train", "altitude/low_test", ("altitude/high_test",)
    ),
    # Tomato has no source test set, so two disjoint samples of its training set serve.
    "tomato": Source(
        "yardstick_256.yaml",
        1,
        "tomato/source_train",
        "tomato/source_train",
        ("tomato/target_test",),
    ),
}
GRADES = {
    "fog": (0.35, 0.7),
    "darkness": (0.5, 0.85),
    "blur": (0.8, 2.0),
    "noise": (12.0, 30.0),
    "scale": (0.75, 0.5),
    "colour": (0.3, 0.8),
}
NUM_IMAGES = 100
NUM_GRADED_IMAGES = 64
CANDIDATE_MODELS = [
    DegradationModel(*values) for values in product((0.25, 0.35, 0.45), (0.55, 0.8), (0, 0.1, 0.2))
]


@dataclass(frozen=True)
class Sample:
    """A model's outputs for labelled images."""

    outputs: DomainOutputs
    ground_truth: BoxTable

    def compute_ap50(self) -> float:
        return Matches.from_tables(self.outputs.detections, self.ground_truth).compute_mean_ap50()

    def select_images(self, indices: Tensor) -> "Sample":
        outputs = self.outputs
        selected = DomainOutputs(
            outputs.detections.select_images(indices),
            outputs.second_view_detections.select_images(indices),
            outputs.early_features[indices],
            outputs.deep_features[indices],
        )
        return Sample(selected, self.ground_truth.select_images(indices))


@dataclass(frozen=True)
class Study:
    """One source model's reference, and its targets with their true losses of AP50."""

    name: str
    reference: Sample
    targets: dict[str, Sample]
    losses: dict[str, float]

    @cached_property
    def reference_ap50(self) -> float:
        return self.reference.compute_ap50()

    @property
    def num_classes(self) -> int:
        return SOURCES[self.name].num_classes

    def compute_degradations(
        self, model: DegradationModel | None = None, reference: DomainOutputs | None = None
    ) -> np.ndarray:
        reference = reference or self.reference.outputs
        return np.array(
            [
                estimate_degradation(x.outputs, reference, self.num_classes, model).total.value
                for x in self.targets.values()
            ]
        )


def corrupt_image(image: Tensor, kind: str, level: float, seed: int) -> Tensor:
    """Return the (3, H, W) `image` with the corruption `kind` of `GRADES` at `level`."""
    pixels = image.float()
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(seed))
    match kind:
        case "scale":
            return resize_image(image, level)
        case "fog":
            pixels = pixels * (1 - level) + 210 * level
        case "darkness":
            pixels = pixels * (1 - level) + 2 * noise
        case "blur":
            pixels = gaussian_blur(pixels, 2 * round(3 * level) + 1, level)
        case "noise":
            pixels = pixels + level * noise
        case "colour":
            pixels = pixels * (1 - level) + pixels.roll(1, 0) * level
    return pixels.round().clamp(0, 255).byte()


def build_study(name: str, arguments: argparse.Namespace) -> Study:
    """Measure the source model `name` on all of its targets, or read the cached outputs."""
    source = SOURCES[name]

    @cache
    def get_detector() -> Detector:
        weights = arguments.data / name / "source.pth"
        if not weights.exists():
            weights = arguments.models / name / "source.pth"
        overrides = ["MODEL.ROI_HEADS.NUM_CLASSES", source.num_classes]
        spec = resolve_model(
            config=arguments.data / source.config, weights=weights, overrides=overrides
        )
        return load_detector(spec.config)

    def measure_sample(key: str, dataset: str, count: int, grade: Any = None) -> Sample:
        path = arguments.cache / f"{name}__{key}.pt"
        if not path.exists():
            labelled = read_labelled_dataset(str(arguments.data / f"{dataset}.json"), True)
            records = sample_records([labelled.records], count)
            images = list(iter_rank_inputs(records, build_mapper(get_detector().cfg)))
            if grade:
                kind, level = grade
                for image in images:
                    seed = image["image_index"]
                    image["image"] = corrupt_image(image["image"], kind, level, seed)
            outputs = compute_domain_outputs(get_detector(), images)
            torch.save((outputs, build_ground_truth_table(records)), path)
        with torch.serialization.safe_globals([DomainOutputs, BoxTable]):
            return Sample(*torch.load(path))

    test = measure_sample("clean", source.test_set, 2 * NUM_IMAGES)
    if source.test_set == source.training_set:
        reference = test.select_images(torch.arange(NUM_IMAGES, 2 * NUM_IMAGES))
        test = test.select_images(torch.arange(NUM_IMAGES))
    else:
        reference = measure_sample("source", source.training_set, NUM_IMAGES)
    num_images = test.outputs.num_images
    first_half, second_half = torch.arange(num_images).chunk(2)
    by_object_count = test.ground_truth.image.bincount(minlength=num_images).argsort(stable=True)
    targets = {
        "unshifted_a": test.select_images(first_half),
        "unshifted_b": test.select_images(second_half),
        "unshifted_sparse": test.select_images(by_object_count[: num_images // 3]),
    }
    losses = dict.fromkeys(targets, 0.0)
    for dataset in source.targets:
        key = dataset.replace("/", "-")
        targets[key] = measure_sample(key, dataset, NUM_IMAGES)
        losses[key] = test.compute_ap50() - targets[key].compute_ap50()
    uncorrupted_ap50 = test.select_images(torch.arange(NUM_GRADED_IMAGES)).compute_ap50()
    for kind, levels in GRADES.items():
        for level in levels:
            key = f"{kind}_{level}"
            targets[key] = measure_sample(key, source.test_set, NUM_GRADED_IMAGES, (kind, level))
            losses[key] = uncorrupted_ap50 - targets[key].compute_ap50()
    return Study(name, reference, targets, losses)


def compute_correlations(studies: list[Study], scores: list[np.ndarray]) -> dict[str, float]:
    """Return Spearman's correlation of `scores` with the losses, per study and over all studies.

    A degradation is relative, so "pooled" multiplies it by the AP50 of its reference.
    """
    losses = [list(study.losses.values()) for study in studies]
    pairs = {x.name: pair for x, *pair in zip(studies, scores, losses, strict=True)}
    scaled = [x.reference_ap50 * values for x, values in zip(studies, scores, strict=True)]
    pairs["pooled"] = [np.concatenate(scaled), np.concatenate(losses)]
    pairs["pooled_unscaled"] = [np.concatenate(scores), np.concatenate(losses)]
    return {name: round(float(spearmanr(*pair).statistic), 3) for name, pair in pairs.items()}


def cross_validate(studies: list[Study]) -> dict[str, Any]:
    """Score each study with constants that are chosen on the other studies alone."""
    table = [[study.compute_degradations(model) for study in studies] for model in CANDIDATE_MODELS]
    scores = []
    chosen = {}
    ap50_errors = []
    for index, study in enumerate(studies):
        others = studies[:index] + studies[index + 1 :]
        other_scores = [row[:index] + row[index + 1 :] for row in table]
        best = int(np.argmax([compute_correlations(others, x)["pooled"] for x in other_scores]))
        scores.append(table[best][index])
        chosen[study.name] = asdict(CANDIDATE_MODELS[best])

        # An estimate of AP50: the reference's, times 1 - slope * degradation.
        predictors = np.concatenate(
            [x.reference_ap50 * y for x, y in zip(others, other_scores[best], strict=True)]
        )
        losses = np.concatenate([list(x.losses.values()) for x in others])
        slope = predictors @ losses / (predictors @ predictors)
        estimates = study.reference_ap50 * (1 - slope * scores[-1])
        ap50_errors += list(abs(estimates - [x.compute_ap50() for x in study.targets.values()]))
    return {
        "correlation": compute_correlations(studies, scores),
        "constants": chosen,
        "ap50_estimate_error": {
            "mean": round(float(np.mean(ap50_errors)), 1),
            "max": round(float(np.max(ap50_errors)), 1),
        },
    }


def list_targets(study: Study) -> list[dict[str, Any]]:
    """Return a row for each target of `study`, in the order of the survey."""
    outputs = {name: sample.outputs for name, sample in study.targets.items()}
    return [
        {
            "source": study.name,
            "target": x.name,
            "ap50_loss": round(study.losses[x.name], 1),
            "degradation": round(x.degradation.total.value, 3),
            "recommendation": x.recommendation.value,
        }
        for x in rank_targets(outputs, study.reference.outputs, study.num_classes)
    ]


def compute_source_free_degradations(study: Study) -> np.ndarray:
    outputs = {name: sample.outputs for name, sample in study.targets.items()}
    reference_name = choose_reference_target(outputs, study.num_classes)
    return study.compute_degradations(reference=outputs[reference_name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the benchmark data")
    parser.add_argument("--models", type=Path, required=True, help="has SOURCE/source.pth")
    parser.add_argument("--cache", type=Path, required=True, help="receives the detections")
    parser.add_argument("--output", type=Path, required=True, help="a JSON file")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)

    studies = [build_study(name, arguments) for name in SOURCES]
    rows = [row for study in studies for row in list_targets(study)]
    source_free = [compute_source_free_degradations(study) for study in studies]
    results = {
        "correlation": compute_correlations(studies, [x.compute_degradations() for x in studies]),
        "correlation_without_source": compute_correlations(studies, source_free),
        "leave_one_source_out": cross_validate(studies),
        "unshifted": Counter(x["recommendation"] for x in rows if "unshifted" in x["target"]),
        "loss_under_3": Counter(x["recommendation"] for x in rows if x["ap50_loss"] < 3),
        "loss_over_10": Counter(x["recommendation"] for x in rows if x["ap50_loss"] > 10),
    }
    print(tabulate(rows, "keys"))
    print(json.dumps(results))
    arguments.output.write_text(json.dumps(results | {"targets": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
