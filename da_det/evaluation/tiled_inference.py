"""Inference on whole images, through overlapping tiles where a record has a "tile" size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm
from pycocotools import mask as mask_utils

from da_det.data.batches.mapper import Mapper
from da_det.data.images import open_record
from da_det.data.images.tiles import Crop, compute_tile_crops
from da_det.detectors import Detector
from da_det.evaluation.inference import (
    batch_by_size,
    gather_tables,
    iter_rank_inputs,
    run_inference,
    to_box_table,
)
from da_det.evaluation.tile_merging import merge_boxes
from da_det.structures import Batch, BoxTable, Record

Predict = Callable[[Batch], list[Instances]]


@dataclass(frozen=True)
class TileAwareMapper:
    """A test-time mapper that only decodes a record with a "tile". Its tiles are mapped later."""

    mapper: Mapper

    def __call__(self, record: Record) -> Record | None:
        if not record.get("tile"):
            return self.mapper(record)
        pil_image = open_record(record)
        return record | {
            "decoded_image": pil_image,
            "width": pil_image.width,
            "height": pil_image.height,
        }


def iter_detections(
    predict: Predict, mapper: Mapper, images: Iterable[Record]
) -> Iterator[Instances]:
    """Yield the detections of each image.

    The masks of a tiled image are run-length encoded in the field "pred_rles", since bitmaps of
    the whole image would exhaust the memory.

    Args:
        predict: returns the detections of a batch, such as `Detector.predict`.
        mapper: the test-time mapper, which is applied to each tile.
        images: the outputs of a `TileAwareMapper`.
    """
    for is_mapped, group in groupby(images, lambda image: "image" in image):
        if is_mapped:
            yield from _predict_in_batches(predict, group)
        else:
            for image in group:
                yield _predict_in_tiles(predict, mapper, image)


def run_tiled_inference(
    detector: Detector, records: Sequence[Record], mapper: Mapper, low_confidence: bool
) -> BoxTable:
    """Return the detections in `records`, which may have a "tile" size.

    Args:
        detector, low_confidence: as in `run_inference`.
        records: unmapped records.
        mapper: the test-time mapper.
    """
    if not any(record.get("tile") for record in records):
        return run_inference(detector, iter_rank_inputs(records, mapper), low_confidence)
    image_indices = range(comm.get_rank(), len(records), comm.get_world_size())
    images: Any = (TileAwareMapper(mapper)(records[index]) for index in image_indices)
    predict = detector.predict_low_confidence if low_confidence else detector.predict
    predictions = iter_detections(predict, mapper, images)
    return gather_tables(list(map(to_box_table, predictions, image_indices)))


def convert_to_coco(instances: Instances, image_id: Any) -> list[dict[str, Any]]:
    """Convert the `instances` of `iter_detections` to COCO results with the id `image_id`."""
    results = instances_to_coco_json(instances.to("cpu"), image_id)
    if instances.has("pred_rles"):
        for result, mask in zip(results, instances.pred_rles, strict=True):
            result["segmentation"] = mask
    return results


@torch.no_grad()
def _predict_in_batches(predict: Predict, images: Iterable[Record]) -> Iterator[Instances]:
    for batch in batch_by_size(images):
        yield from predict(batch)


def _predict_in_tiles(predict: Predict, mapper: Mapper, image: Record) -> Instances:
    image_size = image["height"], image["width"]
    crops = compute_tile_crops(image["width"], image["height"], image["tile"])
    record = {"file_name": image["file_name"], "decoded_image": image["decoded_image"]}
    tiles: Any = (mapper(record | {"crop": crop}) for crop in crops)
    tile_instances = []
    tile_masks = []
    for tile_index, prediction in enumerate(_predict_in_batches(predict, tiles)):
        crop = crops[tile_index]
        fields = prediction.to("cpu").get_fields()
        for mask in fields.pop("pred_masks", ()):
            tile_masks.append((mask_utils.encode(np.asfortranarray(mask.numpy(), np.uint8)), crop))
        offset = torch.tensor(crop[:2])
        fields["pred_boxes"].tensor += offset.repeat(2)
        if "pred_keypoints" in fields:
            fields["pred_keypoints"][..., :2] += offset
            fields.pop("pred_keypoint_heatmaps", None)
        fields["tile"] = torch.full((len(fields["scores"]),), tile_index)
        tile_instances.append(Instances(image_size, **fields))

    instances = Instances.cat(tile_instances)
    boxes, groups = merge_boxes(instances, torch.tensor(crops))
    merged = instances[torch.tensor([group[0] for group in groups], dtype=torch.long)]
    merged.pred_boxes = Boxes(boxes)
    merged.remove("tile")
    if tile_masks:
        merged.pred_rles = [
            _merge_masks([tile_masks[index] for index in group], image_size) for group in groups
        ]
    return merged


def _merge_masks(tile_masks: list[tuple[Any, Crop]], image_size: tuple[int, int]) -> dict[str, Any]:
    """Return the union of encoded `tile_masks`, at a cost independent of `image_size`."""
    height, width = image_size
    pixel_indices = []
    for tile_mask, (left, top, _, _) in tile_masks:
        rows, columns = mask_utils.decode(tile_mask).nonzero()
        pixel_indices.append((columns + left) * height + rows + top)  # COCO is column-major
    foreground = np.unique(np.concatenate(pixel_indices))
    run_boundaries = np.setxor1d(foreground, foreground + 1)
    run_lengths = np.diff([0, *run_boundaries, height * width]).tolist()
    mask = mask_utils.frPyObjects({"size": image_size, "counts": run_lengths}, height, width)
    return {"size": [height, width], "counts": mask["counts"].decode()}
