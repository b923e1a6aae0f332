import numpy as np
import pytest
import torch

from da_det.selection.active_learning import build_prelabels, choose_images
from da_det.structures import BoxTable


def build_table(*rows):
    """Each row is an image index, a class id, a score and a left edge."""
    return BoxTable.from_rows([[*row, 0.1, row[3] + 0.1, 0.2] for row in rows])


def make_random_table(seed, num_images):
    generator = np.random.default_rng(seed)
    rows = [
        (generator.integers(num_images), generator.integers(2), *generator.random(2))
        for _ in range(30)
    ]
    return build_table(*rows)


def test_choice_prefers_disagreement_covers_each_class_and_skips_near_duplicates():
    shared = [(0, 0, 0.9, 0.2 * column) for column in range(4)]
    added = [(4, 1, 0.6, 0)]
    for image_index, num_boxes in {1: 4, 2: 4, 3: 3}.items():
        added += [(image_index, 0, 0.9, 0.2 * column) for column in range(num_boxes)]
    groups = torch.tensor([0, 1, 1, 3, 4])
    chosen = choose_images(build_table(*shared), build_table(*shared, *added), groups, 9)
    assert chosen == [1, 4, 3, 0]


@pytest.mark.parametrize("seed", range(10))
def test_choice_and_prelabels_are_symmetric_in_the_models(seed):
    first = make_random_table(seed, 9)
    second = make_random_table(seed + 1, 9)
    groups = torch.arange(9)
    assert choose_images(first, second, groups, 4) == choose_images(second, first, groups, 4)
    first = make_random_table(seed, 1)
    second = make_random_table(seed + 1, 1)
    expected = vars(build_prelabels(first, second))
    torch.testing.assert_close(vars(build_prelabels(second, first)), expected)


def test_prelabels_average_shared_boxes_and_take_equally_many_exclusive_ones():
    first = build_table((0, 0, 0.9, 0.0), (0, 0, 0.9, 0.3), (0, 0, 0.8, 0.5))
    second = build_table((0, 0, 0.2, 0.02), (0, 0, 0.6, 0.8))
    left_edges = build_prelabels(first, second).boxes[:, 0]
    assert sorted(left_edges.tolist()) == pytest.approx([0.01, 0.3, 0.8])
    assert len(build_prelabels(first, first[:0])) == 0
