"""Deciding whether a model needs tiled inference for a command's images."""

import random
from collections.abc import Sequence
from contextlib import suppress
from statistics import median

from detectron2.config import CfgNode

from da_det.data.batches.mapper import Mapper
from da_det.data.images import ImageError, inspect_image, open_record
from da_det.data.images.tiles import compute_tile_crops, parse_tile_size
from da_det.detectors import Detector, build_mapper
from da_det.evaluation.inference import run_inference
from da_det.evaluation.matching import CONFIDENT_SCORE_THRESHOLD
from da_det.models.builder import load_detector
from da_det.structures import Record

NUM_PROBE_IMAGES = 12
"""The number of images from which tiling is decided."""

_MIN_SIZE_RATIO = 2  # Tiling is tried if an image's short side is this many times a tile's.
_MAX_PROBE_TILES = 96
_MIN_DETECTION_RATIO = 4  # Tiles must give this many times the detections of whole images.


def choose_tile_size(cfg: CfgNode, images: Sequence[Record], source: Sequence[Record] = ()) -> int:
    """Return `DA.TILE` if it is set, and otherwise the tile size that the model needs, or 0.

    A large image may show a wider scene, which needs tiles. It may also show the same scene at a
    higher resolution, and then tiles would cut its objects apart. To tell which, the model runs
    on a few images both ways.

    Args:
        cfg: the config of a trained model.
        images: the records on which it is to run.
        source: its training images, whose median short side is the minimum tile size.
    """
    if cfg.DA.TILE is not None:
        return parse_tile_size(cfg.DA.TILE)
    if not cfg.INPUT.MIN_SIZE_TEST:  # Images are not resized.
        return 0
    short_sides = [min(record["width"], record["height"]) for record in source if "width" in record]
    tile_size = max(int(median(short_sides or [0])), cfg.INPUT.MIN_SIZE_TEST)
    sample = random.Random(0).sample(images, min(NUM_PROBE_IMAGES, len(images)))
    large_records = [
        record for record in sample if _get_short_side(record) >= _MIN_SIZE_RATIO * tile_size
    ]
    if not large_records:
        return 0

    detector = load_detector(cfg)
    mapper = build_mapper(cfg)
    tiles_per_image = _MAX_PROBE_TILES // len(large_records)
    untiled_count = 0.0
    tiled_count = 0
    for record in large_records:
        with suppress(ImageError):
            image = open_record(record)
            decoded_record = {"file_name": record["file_name"], "decoded_image": image}
            crops = compute_tile_crops(image.width, image.height, tile_size)
            crops = random.Random(0).sample(crops, min(tiles_per_image, len(crops)))
            tile_records = [decoded_record | {"crop": crop} for crop in crops]
            area_ratio = len(crops) * tile_size**2 / (image.width * image.height)
            untiled_count += area_ratio * _count_detections(detector, mapper, [decoded_record])
            tiled_count += _count_detections(detector, mapper, tile_records)
    return tile_size if tiled_count >= _MIN_DETECTION_RATIO * max(untiled_count, 0.5) else 0


def _get_short_side(record: Record) -> int:
    """Return the shorter side of the image of `record` in pixels, or 0 if it is unreadable."""
    try:
        if "decoded_image" in record:
            return min(open_record(record).size)
        return min(inspect_image(record["file_name"]).size)
    except ImageError:
        return 0


def _count_detections(detector: Detector, mapper: Mapper, records: list[Record]) -> int:
    mapped_records = ((mapper(record) or {}) | {"image_index": 0} for record in records)
    return len(run_inference(detector, mapped_records).filter_by_score(CONFIDENT_SCORE_THRESHOLD))
