"""One dataset mapper for source and target images."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetMapper
from detectron2.data.detection_utils import (
    SizeMismatchError,
    annotations_to_instances,
    check_image_size,
)
from detectron2.data.transforms import AugInput
from detectron2.structures import BoxMode, Instances
from detectron2.utils.logger import log_first_n
from torch import Tensor

from da_det.config import override_config
from da_det.data.datasets import strip_labels
from da_det.data.images import ImageError, get_record_size, read_record
from da_det.data.reading.shapes import add_box_polygon
from da_det.errors import SetupError
from da_det.structures import SOURCE_DOMAIN, BoxTable, Record, infer_byte_range, is_target
from da_det.utils.seeding import use_seed

Mapper = Callable[[Record], Record | None]

_LOGGER_NAME = f"detectron2.{__name__}"
# Records with one of these keys are left to `DatasetMapper.__call__`.
_UNSUPPORTED_KEYS = {"sem_seg_file_name", "proposal_boxes"}
_EMPTY_RESIZE_MESSAGE = "must be > 0"  # in Pillow's error for an output side of 0 pixels
_NUM_PROBED_IMAGES = 16


class DomainMapper:
    """Runs any Detectron2 mapper on source and target records, and removes target labels.

    Both domains get the same augmentation, since a discriminator would detect a difference.
    `DomainMapper(cfg, augmentations=[...])` takes the arguments of `DatasetMapper`, and
    `DomainMapper(your_mapper)` wraps a custom mapper.
    """

    @configurable
    def __init__(self, mapper: Mapper, num_channels: int | None = None) -> None:
        """
        Args:
            mapper: any Detectron2 mapper.
            num_channels: the number of the model's input channels, if known.
        """
        self.mapper = mapper
        self.num_channels = num_channels

    @classmethod
    def from_config(cls, cfg: CfgNode, is_train: bool = True, **options: Any) -> dict[str, Any]:
        if cfg.MODEL.KEYPOINT_ON and not (is_train and cfg.DATASETS.TRAIN):
            # DatasetMapper would look up the keypoint names of DATASETS.TRAIN.
            cfg = override_config(cfg, {"MODEL.KEYPOINT_ON": False})
        return {
            "mapper": DatasetMapper(cfg, is_train, **options),
            "num_channels": len(cfg.MODEL.PIXEL_MEAN),
        }

    @classmethod
    def from_mapper(cls, mapper: Mapper) -> "DomainMapper":
        """Wrap `mapper`, unless it is a `DomainMapper` already."""
        return mapper if isinstance(mapper, cls) else cls(mapper)

    def __call__(self, record: Record) -> Record | None:
        """Map `record`, which is from the source unless its "domain" says otherwise.

        Returns None for an image to skip, such as an unreadable target image.
        """
        return self.map_with_boxes(record, {})

    def map_with_boxes(self, record: Record, tables: Mapping[str, BoxTable]) -> Record | None:
        """Map a record, and apply its geometric augmentation to detections.

        Args:
            record: as for `__call__`. It must be from a target if there are `tables`.
            tables: detections in that image. Each becomes `Instances` under its key in the result.
        """
        domain = record.get("domain", SOURCE_DOMAIN)
        is_target_image = is_target(record)
        if is_target_image:
            record = strip_labels(record) | {"annotations": []}  # many mappers require the key
        try:
            if tables:
                record["annotations"] = _convert_to_annotations(tables, get_record_size(record))
            mapped = self._apply_mapper(record, is_target_image)
        except (OSError, SizeMismatchError) as error:
            message = str(error)
            if not isinstance(error, ImageError):
                message = f"Cannot use the image {record.get('file_name')}: {error}"
            if not (is_target_image and isinstance(error, OSError)):
                raise SetupError(message) from error
            warning = f"{message}. Skipping it."
            log_first_n(logging.WARNING, warning, name=_LOGGER_NAME, key="message")
            return None
        if mapped is None:
            return None
        if tables:
            mapped.update(_convert_to_detections(tables, mapped))
        if is_target_image:
            mapped.pop("instances", None)
            mapped.pop("annotations", None)
        return mapped | {"domain": domain}

    def _apply_mapper(self, record: Record, is_target_image: bool) -> Record | None:
        is_stock_mapper = type(self.mapper) is DatasetMapper
        try:
            if is_stock_mapper and not record.keys() & _UNSUPPORTED_KEYS:
                return self._apply_stock_mapper(record, is_target_image)
            if "crop" in record:
                raise SetupError("A custom mapper reads whole images, so DA.TILE must be 0.")
            return self.mapper(record)
        except ValueError as error:
            if _EMPTY_RESIZE_MESSAGE not in str(error):
                raise
            raise OSError("it is too thin, since resizing leaves a side of 0 pixels") from error

    def _apply_stock_mapper(self, record: Record, is_target_image: bool) -> Record:
        """Run the steps of `DatasetMapper.__call__`, whose image reader cannot be replaced."""
        mapper: Any = self.mapper
        image = read_record(record, mapper.image_format)
        if self.num_channels not in (None, 1, image.shape[2]) and image.shape[2] > 1:
            raise SetupError(
                f"The model takes {self.num_channels} bands (MODEL.PIXEL_MEAN), but INPUT.FORMAT "
                f"gives {image.shape[2]} for {record['file_name']}. Use a custom mapper."
            )
        record = copy.deepcopy(
            {key: value for key, value in record.items() if key != "decoded_image"}
        )
        if is_target_image:  # without annotations, a wrong size in a label file is harmless
            record["height"], record["width"] = image.shape[:2]
        check_image_size(record, image)

        augmentation_input = AugInput(image)
        transforms = mapper.augmentations(augmentation_input)
        image = augmentation_input.image
        record["image"] = torch.as_tensor(np.ascontiguousarray(image.transpose(2, 0, 1)))
        if mapper.is_train and "annotations" in record:
            has_objects = not all(box.get("iscrowd") for box in record["annotations"])
            if mapper.recompute_boxes and not has_objects:
                # Recomputing boxes from cropped masks fails for an image without masks.
                record["instances"] = annotations_to_instances([], image.shape[:2])
            else:
                mapper._transform_annotations(record, transforms, image.shape[:2])
        record.pop("annotations", None)
        return record


def probe_byte_range(mapper: Mapper, records: Sequence[Record]) -> bool:
    """Return whether a mapper's pixel values are in [0, 255]. The random state is unchanged.

    Args:
        mapper: any Detectron2 mapper. If it returns uint8, only one image is read.
        records: a dataset, of which evenly spaced images are mapped without their labels.
    """
    domain_mapper = DomainMapper.from_mapper(mapper)

    def iter_images() -> Iterator[Tensor]:
        stride = max(len(records) // _NUM_PROBED_IMAGES, 1)
        for index in range(0, len(records), stride):
            mapped = domain_mapper(records[index] | {"domain": SOURCE_DOMAIN + 1})
            if mapped is not None:
                yield mapped["image"]

    with use_seed(0):
        return infer_byte_range(iter_images())


def _convert_to_annotations(
    tables: Mapping[str, BoxTable], image_size: tuple[int, int]
) -> list[Record]:
    """A mapper keeps only boxes and class ids, so "category_id" carries each box's row index."""
    boxes = torch.cat([table.boxes for table in tables.values()]) * torch.tensor(image_size * 2)
    return [
        add_box_polygon({"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": row_index})
        for row_index, box in enumerate(boxes.tolist())
    ]


def _convert_to_detections(tables: Mapping[str, BoxTable], mapped: Record) -> dict[str, Instances]:
    """Invert `_convert_to_annotations` for the boxes that the mapper kept."""
    instances = mapped.get("instances") or annotations_to_instances([], mapped["image"].shape[1:])
    detections = {}
    offset = 0
    for key, table in tables.items():
        row_indices = instances.gt_classes - offset
        is_in_table = (row_indices >= 0) & (row_indices < len(table))
        rows = table[row_indices[is_in_table]]
        detections[key] = Instances(
            instances.image_size,
            pred_boxes=instances.gt_boxes[is_in_table],
            pred_classes=rows.label,
            scores=rows.score,
        )
        offset += len(table)
    return detections
