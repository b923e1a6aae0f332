"""How long a run will take, and how many steps fit into a time limit."""

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass

from detectron2.config import CfgNode

from da_det.engine.step_timing import Timings
from da_det.models.model_spec import Settings
from da_det.planning.hyperparameters import NUM_FOLDS, choose_fold_steps
from da_det.selection.verdict import MIN_VERDICT_IMAGES

_PLANNED_FRACTION = 0.88  # of a time limit, since the speed of a machine drifts
_SCORING_FRACTION = 0.08  # of the training time, that scoring may add
_SAMPLE_FRACTION = 0.25  # of a time limit, that the survey and the scoring may take
_MAX_SCORINGS = 10
_MIN_SWEEP_SCORINGS = 4  # so that poor trials can be pruned
# The cost of one sample image, in forward passes at the test size. Scoring runs on the target
# image, an enlarged copy that counts double, and a source image. The zooms of the survey usually
# add up to 4 times the area of a source image, and to 8 times that of a shifted target image.
_PASSES_PER_SCORED_IMAGE = 4
_PASSES_PER_SURVEYED_IMAGE = 12
_PASSES_PER_DIVERGENCE_IMAGE = 4


@dataclass(frozen=True)
class CostModel:
    """Estimates the duration of a run from measured `timings`."""

    timings: Timings
    devices_per_step: int = 1
    num_trials: int = 1
    """How many adaptations run: 0 if only folds train, and more than 1 in a sweep."""
    num_rounds: int = 1
    """How many of those run one after another."""
    has_source_stage: bool = False
    num_labelled: int = 0
    """The labelled target images that are split into folds."""
    estimate_teacher_seconds: Callable[[int], float] = lambda steps: 0.0
    """The time to train a teacher for an adaptation of so many steps. All trials share one."""

    def count_scorings(self, cfg: CfgNode, steps: int) -> int:
        """Return how often to score the model in an adaptation of `steps` with `cfg`."""
        training_seconds = steps * self.timings.step * self.devices_per_step
        affordable = int(_SCORING_FRACTION * training_seconds / self._get_scoring_seconds(cfg))
        minimum = _MIN_SWEEP_SCORINGS if self.num_trials > 1 else 1
        return min(max(affordable - 1, minimum), _MAX_SCORINGS)  # the initial model takes one

    def estimate_seconds(self, cfg: CfgNode, steps: int) -> float:
        """Return the duration of the whole run, if each adaptation takes `steps` with `cfg`."""
        fold_steps = choose_fold_steps(self.num_labelled, steps, self.devices_per_step)
        num_folds = NUM_FOLDS if fold_steps else 0
        num_long_stages = self.num_rounds + self.has_source_stage
        total_steps = num_long_stages * steps + num_folds * fold_steps
        # Each stage builds a trainer, and the results load both models.
        num_builds = num_long_stages + num_folds + 2
        return (
            total_steps * self.timings.step
            + num_builds * self.timings.startup
            + self.estimate_sample_seconds(cfg, steps)
            + self.estimate_teacher_seconds(steps)
        )

    def estimate_sample_seconds(self, cfg: CfgNode, steps: int) -> float:
        """Return the time of the survey, the scorings and the H-divergence."""
        scorings_per_round = (1 + self.count_scorings(cfg, steps)) / self.devices_per_step
        # The result of a sweep or of the folds is scored again, beside the initial model.
        final_scorings = 2 if self.num_trials > 1 or self.num_labelled else 0
        num_scorings = self.num_rounds * scorings_per_round + final_scorings
        num_passes = _PASSES_PER_SURVEYED_IMAGE * cfg.DA.SURVEY.IMAGES
        num_passes += self.num_rounds * _PASSES_PER_DIVERGENCE_IMAGE * cfg.DA.DIVERGENCE.IMAGES
        return num_scorings * self._get_scoring_seconds(cfg) + num_passes * self.timings.image

    def fit_steps(self, cfg: CfgNode, seconds: float) -> int:
        """Return the most steps with which a run of `cfg` ends within `seconds`."""
        return bisect(
            range(1, 10**7),
            _PLANNED_FRACTION * seconds,
            key=lambda steps: self.estimate_seconds(cfg, steps),
        )

    def fit_sample_sizes(self, cfg: CfgNode, seconds: float) -> Settings:
        """Return the sample sizes of `cfg`, reduced to take a small part of `seconds`."""
        factor = min(_SAMPLE_FRACTION * seconds / self.estimate_sample_seconds(cfg, 0), 1)
        settings = {}
        for node in ("SURVEY", "SELECTION", "DIVERGENCE"):
            num_images = cfg.DA[node].IMAGES
            minimum = min(num_images, MIN_VERDICT_IMAGES)
            settings[f"DA.{node}.IMAGES"] = max(math.floor(factor * num_images), minimum)
        return settings

    def _get_scoring_seconds(self, cfg: CfgNode) -> float:
        # Each further target adds half a sample, so that it can have a verdict of its own.
        num_images = cfg.DA.SELECTION.IMAGES * max(len(cfg.DATASETS.TARGET) / 2, 1)
        return _PASSES_PER_SCORED_IMAGE * max(num_images, 1) * self.timings.image
