import numpy as np
import pytest

from da_det.evaluation.matching import Matches
from da_det.evaluation.score_thresholds import choose_score_thresholds


def simulate_matches(seed, num_images, true_scores, false_scores):
    """Each image has one object, one true and one false detection, with beta-distributed scores."""
    generator = np.random.default_rng(seed)
    scores = np.append(
        generator.beta(*true_scores, num_images), generator.beta(*false_scores, num_images)
    )
    order = np.argsort(-scores)
    images = np.arange(num_images)
    return Matches(
        image_index=order % num_images,
        class_id=0 * order,
        score=scores[order],
        is_true_positive=order < num_images,
        gt_image_index=images,
        gt_class_id=0 * images,
    )


def choose_operating_point(matches):
    return choose_score_thresholds(matches, len(matches.gt_class_id), ["cell"])["cell"]


def test_threshold_stays_at_the_default_if_few_labels_cannot_tell():
    samples = [simulate_matches(seed, 20, (6, 2), (2, 6)) for seed in range(40)]
    thresholds = [choose_operating_point(matches)["threshold"] for matches in samples]
    assert thresholds.count(0.5) >= 36


def test_few_labels_move_the_threshold_of_a_clearly_underconfident_model():
    for seed in range(10):
        point = choose_operating_point(simulate_matches(seed, 20, (12, 28), (2, 30)))
        assert 0.1 < point["threshold"] < 0.35


def test_many_labels_give_nearly_the_best_f1_and_exact_statistics():
    matches = simulate_matches(0, 5000, (8, 2), (5, 4))
    point = choose_operating_point(matches)
    true_positives = matches.is_true_positive.cumsum()
    f1 = 2 * true_positives / (np.arange(1, 10_001) + 5000)
    num_kept = (matches.score >= point["threshold"]).sum()
    assert f1[num_kept - 1] > f1.max() - 0.005 > f1[(matches.score >= 0.5).sum() - 1]
    num_true = true_positives[num_kept - 1]
    assert point["precision"] == pytest.approx(num_true / num_kept)
    assert point["recall"] == pytest.approx(num_true / 5000)
    assert point["false_alarms_per_image"] == pytest.approx((num_kept - num_true) / 5000)
