"""Batch inference over many images, with the detections collected in a `BoxTable`."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence

import torch
from detectron2.structures import BoxMode, Instances
from detectron2.utils import comm

from da_det.data.batches.mapper import DomainMapper, Mapper
from da_det.detectors import Detector
from da_det.structures import Batch, BoxTable, ForwardPass, Record

_MAX_BATCH_PIXELS = 1_000_000  # larger batches run no faster


def batch_by_size(images: Iterable[Record]) -> Iterator[Batch]:
    """Batch consecutive mapped `images` of equal size, so that padding changes no detection."""
    batch: Batch = []
    for image in images:
        height, width = image["image"].shape[1:]
        if batch:
            is_other_size = batch[0]["image"].shape[1:] != (height, width)
            is_full = (len(batch) + 1) * height * width > _MAX_BATCH_PIXELS
            if is_other_size or is_full:
                yield batch
                batch = []
        batch.append(image)
    if batch:
        yield batch


def sample_records(domains: Sequence[Sequence[Record]], count: int) -> list[Record]:
    """Return a deterministic random sample.

    Args:
        domains: the records of each domain.
        count: the sample size, which is divided equally among the domains.
    """
    count_per_domain = math.ceil(count / max(len(domains), 1))
    return [
        records[index]
        for records in domains
        for index in sample_indices(len(records), count_per_domain)
    ]


def sample_indices(num_records: int, count: int) -> list[int]:
    """Return the indices of `sample_records` in one domain. A larger sample extends a smaller."""
    return random.Random(0).sample(range(num_records), num_records)[:count]


def iter_rank_inputs(records: Sequence[Record], mapper: Mapper) -> Iterator[Record]:
    """Map this process's shard of `records` without labels, and skip unreadable images.

    Each result has the key "image_index", its index in `records`.
    """
    domain_mapper = DomainMapper.from_mapper(mapper)
    for image_index in range(comm.get_rank(), len(records), comm.get_world_size()):
        image = domain_mapper(records[image_index] | {"domain": 1})
        if image:
            yield image | {"image_index": image_index}


def iter_forward_passes(
    detector: Detector, images: Iterable[Record], rois_per_image: int | None = None
) -> Iterator[ForwardPass]:
    """Yield a forward pass for each batch of mapped `images`.

    Read each pass inside the loop, where `no_grad` and autocast are still active.
    """
    with torch.no_grad(), detector.autocast():
        for batch in batch_by_size(images):
            yield detector.run(batch, rois_per_image)


def run_inference(
    detector: Detector, images: Iterable[Record], low_confidence: bool = True
) -> BoxTable:
    """Return the detections of all processes.

    Args:
        detector: in evaluation mode.
        images: this process's mapped images, each with an "image_index".
        low_confidence: if True, scores are probabilities and boxes below the config's score
            threshold are kept. If False, the result is what the deployed model reports.
    """
    tables = [
        extract_detections(detector, forward_pass, low_confidence)
        for forward_pass in iter_forward_passes(detector, images)
    ]
    return gather_tables(tables)


def extract_detections(
    detector: Detector, forward_pass: ForwardPass, low_confidence: bool = True
) -> BoxTable:
    """Return the detections of `forward_pass`. `low_confidence` is as in `run_inference`."""
    if low_confidence:
        predictions = detector.get_calibrated_detections(forward_pass)
    else:
        predictions = detector.read_boxes(forward_pass)
    return BoxTable.cat(
        to_box_table(instances, image["image_index"])
        for instances, image in zip(predictions, forward_pass.batch, strict=True)
    )


def to_box_table(instances: Instances, image_index: int) -> BoxTable:
    """Convert the predicted `instances` of the image with index `image_index`."""
    instances = instances.to("cpu")
    height, width = instances.image_size
    return BoxTable(
        image=torch.full((len(instances),), image_index),
        label=instances.pred_classes.long(),
        score=instances.scores.float(),
        boxes=instances.pred_boxes.tensor / torch.tensor([width, height, width, height]),
        crowd=torch.zeros(len(instances), dtype=torch.bool),
    )


def build_ground_truth_table(records: Sequence[Record]) -> BoxTable:
    """Return the "annotations" of `records`, which need a "width" and a "height"."""
    rows = []
    is_crowd = []
    for image_index, record in enumerate(records):
        width, height = record["width"], record["height"]
        for annotation in record["annotations"]:
            box = list(annotation["bbox"])
            left, top, right, bottom = BoxMode.convert(
                box, annotation["bbox_mode"], BoxMode.XYXY_ABS
            )
            corners = [left / width, top / height, right / width, bottom / height]
            rows.append([image_index, annotation["category_id"], 1, *corners])
            is_crowd.append(bool(annotation.get("iscrowd")))
    return BoxTable.from_rows(rows, is_crowd)


def gather_tables(tables: list[BoxTable]) -> BoxTable:
    """Concatenate the `tables` of all processes, sorted by image."""
    gathered = BoxTable.cat(table for shard in comm.all_gather(tables) for table in shard)
    return gathered[gathered.image.argsort(stable=True)]
