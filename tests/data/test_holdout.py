from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from da_det.data.holdout import split_holdout


def make_records(class_ids_by_image):
    return [
        {"width": 1, "image_id": index, "annotations": [{"category_id": k} for k in class_ids]}
        for index, class_ids in enumerate(class_ids_by_image)
    ]


def count_boxes(records):
    return Counter(box["category_id"] for record in records for box in record["annotations"])


def test_a_class_in_one_image_of_a_hundred_is_on_both_sides():
    source = make_records([[0, 1] if index % 100 == 7 else [0] for index in range(1000)])
    training, holdout = split_holdout(source, 100, 0.2)
    assert (len(training), len(holdout)) == (900, 100)
    assert (count_boxes(training)[1], count_boxes(holdout)[1]) == (8, 2)
    training, sample = split_holdout(source, 100, 0)
    assert training == source and count_boxes(sample)[1] >= 5


@given(st.lists(st.sets(st.integers(0, 4)), min_size=1, max_size=60), st.integers(1, 30))
def test_training_keeps_most_images_of_every_class(class_ids_by_image, sample_size):
    source = make_records(class_ids_by_image)
    training, holdout = split_holdout(source, sample_size, 0.2)
    assert all(2 * count_boxes(training)[k] >= total for k, total in count_boxes(source).items())
    if training != source:
        assert sorted(training + holdout, key=lambda record: record["image_id"]) == source


@pytest.mark.parametrize(
    "describe_member",
    [
        lambda group, index: {"file_name": f"{group}.tif", "crop": (index, 0, index + 1, 1)},
        lambda group, index: {"file_name": f"{group}-{index}.png", "video": group},
        lambda group, index: {"file_name": f"{group}/frame_{index:06d}.PNG"},
        lambda group, index: {"file_name": f"clip{group}_mp4-{index}_jpg.rf.{index}a.jpg"},
    ],
    ids=["tiles", "video_key", "cvat_frames", "roboflow_frames"],
)
def test_no_image_or_video_is_on_both_sides(describe_member):
    source = [
        record | describe_member(*divmod(index, 16)) | {"group": index // 16}
        for index, record in enumerate(make_records([[0]] * 160))
    ]
    training, holdout = split_holdout(source, 20, 0.2)
    assert (len(training), len(holdout)) == (128, 20)
    assert not {x["group"] for x in training} & {x["group"] for x in holdout}


def test_a_single_video_is_split_into_contiguous_segments():
    source = [
        record | {"file_name": f"frame_{index:04d}.png"}
        for index, record in enumerate(make_records([[0]] * 200))
    ]
    training, holdout = split_holdout(source, 100, 0.2)
    assert len(training) == 160
    assert len({record["image_id"] // 20 for record in holdout}) == 2
