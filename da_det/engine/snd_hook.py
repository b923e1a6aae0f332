"""The training hook of model selection."""

import logging
from dataclasses import replace
from statistics import fmean
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.utils import comm

from da_det.data.batches.mapper import Mapper
from da_det.data.domain_data import DomainData, load_domain_data
from da_det.detectors import Detector, get_detector
from da_det.domain_shift.types import Survey
from da_det.engine.candidates import ADAPTED_NAME, BASELINE_NAME, CandidateStore
from da_det.engine.hooks import PeriodicMeasurementHook
from da_det.errors import SetupError
from da_det.migrations import SUMMARY_VERSION
from da_det.models.adaptive_model import unwrap_model, use_evaluation_weights
from da_det.models.checkpoint import read_checkpoint
from da_det.selection.label_checks import check_labels_edited, exclude_training_images
from da_det.selection.scores import collect_scores, compute_target_outputs, get_selection_score
from da_det.selection.validation_set import ValidationSet
from da_det.selection.validators import VALIDATORS
from da_det.selection.validators.registry import check_validator, list_usable_validators
from da_det.selection.verdict import compute_verdict
from da_det.selection.verdict_text import summarize_verdict
from da_det.utils.files import write_json

logger = logging.getLogger(f"detectron2.{__name__}")


class SNDHook(PeriodicMeasurementHook):
    """Logs `snd` and `selection_score`, keeps the best model, and writes summary.json.

    `DomainAdaptiveTrainer` has one already. It also works in any other trainer of an unmodified
    Detectron2 model: register it before the checkpointer and the writers, which read its results.
    `SNDHook(cfg)` takes every argument from the config. With several targets, a score is the mean
    over the targets.

    Attributes:
        history: the "step" and the scores of each scored model.
        store: the baseline and the best adapted model.
    """

    @configurable
    def __init__(
        self,
        *,
        validation_set: ValidationSet,
        output_dir: str,
        period: int = 500,
        validator: str = "agreement",
        write_verdict: bool = True,
    ) -> None:
        """
        Args:
            validation_set: the images on which models are scored.
            output_dir: the directory of the checkpoints and summary.json.
            period, validator: `DA.SELECTION.PERIOD` and `DA.SELECTION.VALIDATOR`.
            write_verdict: whether to compute the verdict and write model_best.pth. A command that
                trains in stages does that itself.
        """
        super().__init__(period)
        if not validation_set.records or validation_set.num_rois < 2:
            raise SetupError(
                "Model selection has nothing to score. Set DATASETS.TARGET, DA.SELECTION.IMAGES "
                ">= 1 and DA.SELECTION.ROIS >= 2, or disable it by DA.SELECTION.PERIOD 0."
            )
        self.validation_set = validation_set
        self.validator_name = validator
        self.validator = VALIDATORS[validator]
        self.write_verdict = write_verdict
        self.store = CandidateStore(output_dir)
        self.history: list[dict[str, float]] = []
        self._unscored_baseline: Detector | None = None

    @classmethod
    def from_config(
        cls, cfg: CfgNode, data: DomainData | None = None, mapper: Mapper | None = None
    ) -> dict[str, Any]:
        """Return the constructor's arguments. `data` and `mapper` default to those of `cfg`."""
        data = data or load_domain_data(cfg)
        if cfg.DA.SELECTION.LABELLED:
            check_labels_edited(data.labelled, data.class_names, [cfg.DA.SELECTION.LABELLED])
        return {
            "validation_set": ValidationSet.from_domain_data(cfg, data, mapper=mapper),
            "output_dir": cfg.OUTPUT_DIR,
            "period": cfg.DA.SELECTION.PERIOD,
            "validator": cfg.DA.SELECTION.VALIDATOR,
        }

    def before_train(self) -> None:
        # Only da_det's checkpointer knows whether the initial weights were a complete detector.
        loaded_detector = getattr(getattr(self.trainer, "checkpointer", None), "detector", None)
        self.detector = loaded_detector or get_detector(unwrap_model(self.trainer.model))
        if self.period > 0:
            check_validator(self.validator_name, self.detector.layout)
        labelled = exclude_training_images(
            self.validation_set.labelled, self.detector.training_fingerprints
        )
        self.validation_set = replace(self.validation_set, labelled=labelled)
        for result in getattr(getattr(self.trainer, "data_loader", None), "job_results", ()):
            self.validation_set = self.validation_set.add_teacher_detections(result)
        if self.trainer.iter > 0:
            self.store.load()
            self._rescore_outdated_models()
            return
        self.store.clear()  # the files of a run that stopped before its first checkpoint
        if self.period > 0 and (loaded_detector is None or loaded_detector.is_trained):
            with use_evaluation_weights(self.trainer.model):
                self._unscored_baseline = self.detector.make_frozen_copy()

    def after_step(self) -> None:
        # The baseline is scored after the first step, so that a run that cannot train fails early.
        if self._unscored_baseline is not None:
            values = self._score_detector(self._unscored_baseline, BASELINE_NAME, iteration=-1)
            self._unscored_baseline = None
            self.report({f"start/{key}": value for key, value in values.items()})
            self.history.append({"step": 0, **values})
        super().after_step()

    def measure(self) -> None:
        with use_evaluation_weights(self.trainer.model):
            values = self._score_detector(self.detector, ADAPTED_NAME, self.trainer.iter)
        self.report(values)
        self.history.append({"step": self.trainer.iter + 1, **values})

    def after_train(self) -> None:
        """Write summary.json, also after a divergence or a signal."""
        if not (self.history or self.store.scores) or not comm.is_main_process():
            return
        summary = self._apply_verdict() if self.write_verdict else {}
        summary |= {
            "format_version": SUMMARY_VERSION,
            "finished": self.trainer.iter >= self.trainer.max_iter,
            "validator": self.validator_name,
            "history": self.history,
        }
        write_json(self.store.directory / "summary.json", summary)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict.get("history", [])

    def _score_detector(self, detector: Detector, name: str, iteration: int) -> dict[str, float]:
        """Return the values to log, and save the model as `name` if it is the best of that name."""
        survey = getattr(unwrap_model(self.trainer.model), "survey", Survey())
        validation_set = replace(self.validation_set, survey=survey)
        outputs = compute_target_outputs(
            detector, validation_set, self.store.scores.get(BASELINE_NAME)
        )
        score = fmean(float(self.validator(target)) for target in outputs)
        is_baseline = name == BASELINE_NAME
        if is_baseline or get_selection_score(score) > self.store.get_selection_score(name):
            scores = replace(collect_scores(outputs, is_baseline), selection_score=score)
            self.store.save(name, detector, iteration, scores)
            if self.write_verdict:
                self.store.copy_best()
        if "snd" not in list_usable_validators(detector.layout):
            return {"selection_score": score}
        return {"snd": fmean(map(VALIDATORS["snd"], outputs)), "selection_score": score}

    def _rescore_outdated_models(self) -> None:
        """Score the stored models again if an earlier release sampled other images for them."""
        if all(scores.matches_sample(self.validation_set) for scores in self.store.scores.values()):
            return
        names = list(self.store.scores)
        self.store.scores.clear()
        with use_evaluation_weights(self.trainer.model):
            detector = self.detector.make_frozen_copy()
        for name in names:
            checkpoint = comm.all_gather(read_checkpoint(str(self.store.get_path(name))))[0]
            detector.model.load_state_dict(checkpoint["model"])
            self._score_detector(detector, name, self.store.iterations[name])

    def _apply_verdict(self) -> dict[str, Any]:
        """Write model_best.pth by the verdict, and return the verdict's keys of summary.json."""
        verdict = compute_verdict(
            self.store.scores.get(BASELINE_NAME),
            self.store.scores.get(ADAPTED_NAME),
            was_scored=any(entry["step"] for entry in self.history),
        )
        summary = summarize_verdict(verdict, self.detector.classes)
        logger.info("Verdict: %s. %s", summary["verdict"], summary["reason"])
        best_name = self.store.copy_best(verdict)
        if best_name is None:
            logger.warning("This run wrote no model_best.pth: every model it scored had collapsed.")
            return summary | {"model_step": None}
        num_steps = self.store.iterations[best_name] + 1
        logger.info("model_best.pth is the model after %d steps", num_steps)
        return summary | {"model_step": num_steps}
