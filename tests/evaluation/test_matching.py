"""Box matching against pycocotools and against dense IoU matrices."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import LargestTensorMode
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from da_det.evaluation.disagreement import compute_image_disagreement, find_best_matches
from da_det.evaluation.matching import Matches
from da_det.evaluation.protocols import compute_coco_ap
from da_det.selection.active_learning import build_prelabels
from da_det.structures import BoxTable


def make_tables(seed, num_images=4, num_objects=20, size=0.3):
    """Return detections and ground truth, with crowds, duplicates and misclassifications."""
    torch.manual_seed(seed)
    corners = 0.6 * torch.rand(num_objects, 2)
    ground_truth = BoxTable(
        image=torch.randint(num_images, (num_objects,)),
        label=torch.randint(3, (num_objects,)),
        score=torch.ones(num_objects),
        boxes=torch.cat([corners, corners + size * (1 / 3 + torch.rand(num_objects, 2))], 1),
        crowd=torch.rand(num_objects) <= 0.2,
    )
    detections = ground_truth[torch.randint(num_objects, (2 * num_objects,))]
    detections.score[:] = torch.randperm(len(detections)) / len(detections)
    detections.crowd[:] = False
    detections.boxes.add_(0.3 * size * (torch.rand(len(detections), 4) - 0.5))
    detections.label[::5] = 0
    return detections, ground_truth


def convert_to_annotations(table):
    rows = zip(*(column.tolist() for column in vars(table).values()), strict=True)
    return [
        {
            "image_id": image_index,
            "category_id": class_id,
            "bbox": [left, top, right - left, bottom - top],
            "score": score,
            "iscrowd": int(is_crowd),
        }
        for image_index, class_id, score, (left, top, right, bottom), is_crowd in rows
    ]


def compute_pycocotools_ap50(detections, ground_truth):
    dataset = {
        "images": [{"id": index} for index in range(40)],
        "categories": [{"id": class_id} for class_id in range(3)],
        "annotations": convert_to_annotations(ground_truth),
    }
    ap50 = compute_coco_ap(dataset, convert_to_annotations(detections), "bbox")[0]
    return {class_id: value for class_id, value in enumerate(ap50) if not np.isnan(value)}


@given(st.integers(0, 10_000))
def test_ap50_equals_pycocotools(seed):
    tables = make_tables(seed)
    expected = compute_pycocotools_ap50(*tables)
    assert Matches.from_tables(*tables).compute_ap50() == pytest.approx(expected)


@given(st.integers(0, 10_000), st.lists(st.integers(0, 3), min_size=4, max_size=4))
def test_image_weight_equals_that_many_copies(seed, weights):
    def repeat_images(table):
        images = table.split_by_image(4)
        copies = [images[index] for index in np.repeat(range(4), weights)]
        return BoxTable.cat(replace(x, image=x.image * 0 + i) for i, x in enumerate(copies))

    tables = make_tables(seed)
    expected = compute_pycocotools_ap50(*map(repeat_images, tables))
    assert Matches.from_tables(*tables).compute_ap50(np.array(weights)) == pytest.approx(expected)


def test_ap50_is_zero_without_detections_and_undefined_without_objects():
    detections, ground_truth = make_tables(0)
    assert set(Matches.from_tables(detections[:0], ground_truth).compute_ap50().values()) == {0}
    assert Matches.from_tables(detections, ground_truth[:0]).compute_ap50() == {}


@pytest.mark.parametrize("by", ["iou", "score"])
def test_best_matches_equal_those_of_the_dense_matrix(by):
    second, first = make_tables(0, num_images=1, num_objects=700, size=0.05)
    ious = box_iou(first.boxes, second.boxes) * (first.label[:, None] == second.label)
    priorities = torch.where(ious >= 0.5, ious if by == "iou" else second.score, -1)
    expected = torch.where(priorities.amax(1) >= 0, priorities.argmax(1), -1)
    assert find_best_matches(first, second, 0.5, by).tolist() == expected.tolist()


def test_memory_is_far_below_the_square_of_5000_boxes():
    detections, ground_truth = make_tables(0, num_images=1, num_objects=5000, size=0.01)
    detections.label[:] = ground_truth.label[:] = 0
    with LargestTensorMode() as mode:
        assert compute_image_disagreement(detections, ground_truth, 1) > 0
        assert len(build_prelabels(detections, ground_truth)) > 2500
    assert 0 < mode.max_elements < 5000**2 / 20
    tracemalloc.start()
    matches = Matches.from_tables(detections, ground_truth)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 40e6
    assert matches.compute_mean_ap50() > 50
