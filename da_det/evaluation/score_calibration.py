"""Fitting a detector's score calibration on labelled images."""

import logging
from collections.abc import Sequence

import torch

from da_det.data.batches.mapper import Mapper
from da_det.detectors import Detector, build_mapper
from da_det.detectors.interface import MIN_SCORE_THRESHOLD
from da_det.evaluation.inference import (
    build_ground_truth_table,
    iter_rank_inputs,
    run_inference,
    sample_records,
)
from da_det.evaluation.matching import Matches
from da_det.structures import Record

_MAX_IMAGES = 100  # enough for two coefficients

_logger = logging.getLogger(f"detectron2.{__name__}")


def fit_score_calibration(
    detector: Detector, records: Sequence[Record], mapper: Mapper | None = None
) -> None:
    """Fit `detector.calibration`, so that scores mean the same for every detector family.

    A calibrated score is the probability that a detection matches a ground-truth box of its class
    at IoU 0.5. Nothing changes if the family needs no calibration, the detector is untrained, or
    the detections do not determine the coefficients. Every process of a run must call this.

    Args:
        detector: with its weights loaded, in either mode.
        records: labelled source images that are held out of training.
        mapper: an inference mapper. By default, that of `detector.cfg`.
    """
    if not (detector.needs_calibration and detector.is_trained and records):
        return
    records = sample_records([records], _MAX_IMAGES)
    images = iter_rank_inputs(records, mapper or build_mapper(detector.cfg))
    modes = {module: module.training for module in detector.model.modules()}
    detector.model.eval()
    try:
        with detector.override_test_limits(MIN_SCORE_THRESHOLD, capped=True):
            detections = run_inference(detector, images, low_confidence=False)
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    ground_truth = build_ground_truth_table(records)
    # The source may not annotate every class of the model, whose detections are then not errors.
    detections = detections[torch.isin(detections.label, ground_truth.label)]
    matches = Matches.from_tables(detections, ground_truth)
    scores = torch.tensor(matches.score)
    if detector.calibration.fit(scores, torch.tensor(matches.is_true_positive)):
        _logger.info(
            f"Calibrated the scores on {len(scores)} detections in {len(records)} source "
            f"images: {detector.calibration.state_dict()}"
        )
