"""Deep Embedded Validation."""

import numpy as np

from da_det.evaluation.matching import CONFIDENT_SCORE_THRESHOLD, Matches
from da_det.layers.probe import fit_probe
from da_det.selection.outputs import TargetOutputs
from da_det.selection.validators.registry import VALIDATORS, requires_outputs


@VALIDATORS.register("dev")
@requires_outputs("features")
def score_embedded_validation(outputs: TargetOutputs) -> float:
    """Return the negated importance-weighted source risk of `outputs`.

    You et al. 2019, "Towards Accurate Model Selection in Deep Unsupervised Domain Adaptation":

        risk = mean(w e) + k (mean(w) - 1),   k = -Cov(w e, w) / Var(w)

    w is a source image's odds of being from the target, by a linear probe on its mean features.
    Its error e is 1 - F1 of its confident detections.
    """
    source_features = outputs.source.features
    probe = fit_probe(source_features, outputs.features)
    odds = probe(source_features).double().exp().numpy()
    confident = outputs.source.detections.filter_by_score(CONFIDENT_SCORE_THRESHOLD)
    matches = Matches.from_tables(confident, outputs.source_truth)
    true_positives = np.bincount(matches.image_index, matches.is_true_positive, len(odds))
    totals = np.bincount(np.append(matches.image_index, matches.gt_image_index), None, len(odds))
    weighted_errors = odds * (totals - 2 * true_positives) / totals.clip(1)
    (_, covariance), (_, variance) = np.cov(weighted_errors, odds)
    return -float(weighted_errors.mean() - covariance / (variance + 1e-30) * (odds.mean() - 1))
