from itertools import pairwise

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as mask_utils

from da_det.data.images import read_record
from da_det.data.images.tiles import compute_tile_crops, split_into_tiles
from da_det.evaluation.tiled_inference import TileAwareMapper, convert_to_coco, iter_detections


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 300))
def test_tiles_cover_the_image_and_overlap_by_a_quarter(width, height, tile):
    crops = compute_tile_crops(width, height, tile)
    for axis, side in enumerate((width, height)):
        spans = sorted({(crop[axis], crop[axis + 2]) for crop in crops})
        assert (spans[0][0], spans[-1][1]) == (0, side)
        assert all(end - start >= tile // 4 - 1 for (_, end), (start, _) in pairwise(spans))


def map_grey(record):
    return {"image": torch.tensor(read_record(record, "L").copy()).permute(2, 0, 1)}


def detect_grey_levels(batch):
    """Each grey level is one object."""
    for image in batch:
        pixels = image["image"][0]
        masks = pixels == pixels[pixels > 0].unique()[:, None, None]
        coordinates = [mask.nonzero().flip(1) for mask in masks]
        boxes = torch.tensor([[*x.amin(0), *(x.amax(0) + 1)] for x in coordinates]).view(-1, 4)
        fields = {"scores": torch.rand(len(masks)), "pred_classes": torch.zeros(len(masks)).long()}
        yield Instances(pixels.shape, pred_boxes=Boxes(boxes), pred_masks=masks, **fields)


def make_scene(seed):
    """Rectangles from a few pixels to more than a tile, in a grid so that none hides another."""
    generator = np.random.default_rng(seed)
    pixels = np.zeros((240, 360), np.uint8)
    for index in range(6):
        top, left = np.array(divmod(index, 3)) * 120 + generator.integers(0, 30, 2)
        height, width = generator.integers(4, 90, 2)
        pixels[top : top + height, left : left + width] = index + 1
    return pixels


@given(st.integers(0, 9999))
def test_every_object_is_detected_once_with_its_complete_mask(seed):
    pixels = make_scene(seed)
    image = TileAwareMapper(map_grey)(
        {"file_name": "", "decoded_image": Image.fromarray(pixels), "tile": 64}
    )
    (output,) = iter_detections(detect_grey_levels, map_grey, [image])
    actual = sorted(convert_to_coco(output, 0), key=lambda box: box["bbox"])
    masks = [
        mask_utils.encode(np.asfortranarray(pixels == level, np.uint8)) for level in range(1, 7)
    ]
    masks.sort(key=lambda mask: mask_utils.toBbox(mask).tolist())
    assert [x["bbox"] for x in actual] == mask_utils.toBbox(masks).tolist()
    assert np.array_equal(
        mask_utils.decode([x["segmentation"] for x in actual]), mask_utils.decode(masks)
    )


@pytest.mark.parametrize("polygons", [True, False])
def test_annotations_are_cropped_to_their_tiles(tmp_path, polygons):
    pixels = make_scene(0)
    path = str(tmp_path / "a.png")
    Image.fromarray(pixels).save(path)
    boxes = []
    for level in range(1, 7):
        mask = mask_utils.encode(np.asfortranarray(pixels == level, np.uint8))
        x, y, w, h = mask_utils.toBbox(mask)
        outline = [[x, y, x + w, y, x + w, y + h, x, y + h]]
        annotation = {"bbox": [x, y, w, h], "segmentation": outline if polygons else mask}
        boxes.append(annotation | {"bbox_mode": 1, "category_id": level})
    for tile in split_into_tiles([{"file_name": path, "tile": 64, "annotations": boxes}]):
        tile_pixels = read_record(tile, "L")[..., 0]
        assert {x["category_id"] for x in tile["annotations"]} == set(tile_pixels[tile_pixels > 0])
        for box in tile["annotations"]:
            expected = tile_pixels == box["category_id"]
            mask = box["segmentation"]
            mask = mask_utils.frPyObjects(mask, 64, 64)[0] if polygons else mask
            assert np.array_equal(mask_utils.decode(mask), expected)
            x, y, w, h = mask_utils.toBbox(mask)
            assert box["bbox"] == [x, y, x + w, y + h]
            assert box["iscrowd"] == (expected.sum() < 0.4 * (pixels == box["category_id"]).sum())
