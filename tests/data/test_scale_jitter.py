import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks, Boxes, Instances, Keypoints, PolygonMasks
from hypothesis import given
from hypothesis import strategies as st

from da_det.data.batches.scale_jitter import ScaleJitter, rescale_labelled_image


def get_bright_region(image):
    return BitMasks(image[:1] > 127).get_bounding_boxes().tensor


@given(st.integers(48, 90), st.integers(48, 90), st.floats(0.4, 1.5), st.integers(0, 1000))
def test_boxes_masks_and_keypoints_stay_aligned_with_pixels(height, width, factor, seed):
    torch.manual_seed(seed)
    left = width // 2 - 6
    top = height // 2 - 5
    right = left + 12
    bottom = top + 10
    image = torch.zeros(3, height, width)
    image[:, top:bottom, left:right] = 255
    instances = Instances(
        (height, width),
        gt_boxes=Boxes(torch.tensor([[left, top, right, bottom]])),
        bitmasks=BitMasks(image[:1] > 0),
        polygons=PolygonMasks([[np.array([left, top, right, top, right, bottom, left, bottom])]]),
        keypoints=Keypoints([[[left, top, 2], [right, bottom, 2]]]),
    )
    record = rescale_labelled_image({"image": image, "instances": instances}, factor)
    actual = record["instances"]
    assert actual.image_size == record["image"].shape[1:]
    assert actual.image_size[0] <= height
    expected = get_bright_region(record["image"])
    assert (expected[0, 2] - expected[0, 0]).item() == pytest.approx(12 * factor, abs=1.5)
    for corners in (
        actual.gt_boxes.tensor,
        actual.bitmasks.get_bounding_boxes().tensor,
        actual.polygons.get_bounding_boxes().tensor,
        actual.keypoints.tensor[..., :2].flatten(1),
    ):
        assert (corners - expected).abs().max() <= 1


@given(st.integers(48, 90), st.integers(48, 90), st.floats(1, 1.5), st.integers(0, 1000))
def test_upscaling_preserves_image_size_and_box_alignment(height, width, factor, seed):
    torch.manual_seed(seed)
    image = torch.zeros(3, height, width)
    box = torch.tensor([width // 2 - 4, height // 2 - 3, width // 2 + 4, height // 2 + 3])
    image[:, box[1] : box[3], box[0] : box[2]] = 255
    instances = Instances((height, width), gt_boxes=Boxes(box[None]))
    record = rescale_labelled_image({"image": image, "instances": instances}, factor)
    assert record["image"].shape == image.shape
    expected = get_bright_region(record["image"])
    assert (record["instances"].gt_boxes.tensor - expected).abs().max() <= 0.75


def test_box_mostly_outside_the_crop_is_dropped():
    boxes = Boxes(torch.tensor([[0, 10, 14, 20], [4, 10, 20, 20]]))
    transform = ScaleJitter(10, 10, 20, 20, (40, 40))
    actual = transform.apply_instances(Instances((40, 40), gt_boxes=boxes))
    assert actual.gt_boxes.tensor.tolist() == [[0, 0, 20, 20]]


def test_record_with_a_field_of_unknown_geometry_is_unchanged():
    instances = Instances((40, 40), gt_boxes=Boxes(torch.ones(1, 4)), corners=torch.ones(1, 8))
    record = {"image": torch.zeros(3, 40, 40), "instances": instances}
    assert rescale_labelled_image(record, 0.5) is record
