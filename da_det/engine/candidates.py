"""The checkpoints of a stage's baseline and best adapted model, with their scores."""

import math
import shutil
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from da_det.detectors import Detector
from da_det.migrations import SUMMARY_VERSION
from da_det.models.checkpoint import read_checkpoint, save_weights
from da_det.models.model_spec import ModelSpec
from da_det.selection.candidate import Candidate
from da_det.selection.score_storage import decode_scores, encode_scores
from da_det.selection.scores import ModelScores, get_selection_score
from da_det.selection.verdict_types import Basis, Decision, Verdict
from da_det.utils.files import atomic_write, read_versioned_json
from da_det.utils.paths import PathLike

BASELINE_NAME = "model_start"
ADAPTED_NAME = "model_adapted"
BEST_NAME = "model_best"


class CandidateStore:
    """The scored checkpoints in a stage's directory.

    A model's scores are saved in its checkpoint, so that a killed process cannot leave the two
    inconsistent.

    Attributes:
        scores, iterations: by `BASELINE_NAME` and `ADAPTED_NAME`, for the models that exist.
    """

    def __init__(self, directory: PathLike) -> None:
        self.directory = Path(directory)
        self.scores: dict[str, ModelScores] = {}
        self.iterations: dict[str, int] = {}

    def get_path(self, name: str) -> Path:
        """Return the path of the checkpoint called `name`."""
        return self.directory / f"{name}.pth"

    def get_selection_score(self, name: str) -> float:
        """Return the sort key of the model called `name`, or -inf if it does not exist."""
        scores = self.scores.get(name)
        return get_selection_score(scores.selection_score if scores else None)

    def load(self) -> None:
        """Read the scores from the checkpoints. Every process gets those of the first."""
        scores = {}
        iterations = {}
        for name in (BASELINE_NAME, ADAPTED_NAME):
            checkpoint = read_checkpoint(str(self.get_path(name)))
            model_scores = decode_scores(checkpoint)
            if model_scores:
                scores[name] = model_scores
                iterations[name] = checkpoint["iteration"]
        self.scores, self.iterations = comm.all_gather((scores, iterations))[0]

    def clear(self) -> None:
        """Delete the checkpoints."""
        for name in (BASELINE_NAME, ADAPTED_NAME, BEST_NAME):
            self.get_path(name).unlink(missing_ok=True)

    def save(self, name: str, detector: Detector, iteration: int, scores: ModelScores) -> None:
        """Save `detector` as the checkpoint `name`, with its `iteration` and `scores`."""
        self.scores[name] = scores
        self.iterations[name] = iteration
        if comm.is_main_process():
            entries = encode_scores(scores)
            save_weights(detector, self.get_path(name), iteration=iteration, **entries)

    def copy_best(self, verdict: Verdict | None = None) -> str | None:
        """Copy the better model to `BEST_NAME`, and return its name, or None if neither is usable.

        If there is no `verdict`, or it is inconclusive, the model with the higher score is better.
        """
        name = self._choose_best(verdict)
        if name and comm.is_main_process() and self.get_path(name).exists():
            best_path = self.get_path(BEST_NAME)
            with self.get_path(name).open("rb") as original, atomic_write(best_path) as copy:
                shutil.copyfileobj(original, copy)
        return name

    def _choose_best(self, verdict: Verdict | None) -> str | None:
        if verdict and verdict.decision is not Decision.INCONCLUSIVE:
            return ADAPTED_NAME if verdict.is_adopted else BASELINE_NAME
        if verdict and verdict.change and verdict.basis is Basis.LABELLED:
            return ADAPTED_NAME if verdict.change.difference > 0 else BASELINE_NAME
        name = max((BASELINE_NAME, ADAPTED_NAME), key=self.get_selection_score)
        return name if self.get_selection_score(name) > -math.inf else None


def read_candidates(
    stage_directory: PathLike, model: ModelSpec
) -> tuple[Candidate | None, Candidate | None]:
    """Return the baseline and the best adapted model of a stage, each None if it has none.

    Args:
        stage_directory: the `OUTPUT_DIR` of the stage.
        model: the stage's model, whose weights are replaced by those of each checkpoint.
    """
    store = CandidateStore(stage_directory)
    store.load()
    candidates = {
        name: Candidate(model.replace_weights(store.get_path(name)), store.iterations[name], scores)
        for name, scores in store.scores.items()
    }
    return candidates.get(BASELINE_NAME), candidates.get(ADAPTED_NAME)


def read_history(stage_directory: PathLike) -> list[dict[str, Any]]:
    """Return the "step", "selection_score" and "snd" of each model scored in `stage_directory`."""
    summary = read_versioned_json(Path(stage_directory, "summary.json"), SUMMARY_VERSION)
    return summary.get("history", [])
