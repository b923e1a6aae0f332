"""Inference from Python, on arrays, PIL images and image files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Literal, cast

import numpy as np
from detectron2.config import CfgNode
from detectron2.structures import Instances
from PIL import Image, ImageOps
from torch import Tensor

from da_det.config import get_head_key, override_config
from da_det.data.datasets import attach_preprocessing, get_intensity_range
from da_det.detectors import build_mapper
from da_det.errors import SetupError
from da_det.evaluation.tiled_inference import TileAwareMapper, iter_detections
from da_det.models.builder import load_detector
from da_det.models.model_spec import ModelSpec, resolve_model
from da_det.structures import Record
from da_det.utils.paths import PathLike

_INTENSITY_SAMPLE_SIZE = 200  # The number of images to which an intensity range is fitted.


class Predictor:
    """A trained detector as a function from images to Detectron2's `Instances`.

    A colour array is in BGR order by default, as OpenCV reads it and as `DefaultPredictor`
    expects it. PIL images and files need no channel order, and their EXIF orientation is applied.

    Args:
        model: whatever `--model` takes, a `ModelSpec`, or a config. A config is used as it is, so
            the per-class thresholds and the preprocessing in its checkpoint do not apply.
        channel_order: "BGR" or "RGB", for arrays.
        threshold: the minimum score for all classes. It replaces the model's own thresholds.
        options: the keyword arguments of `resolve_model`, such as `config` and `weights`.

    Attributes:
        classes: the class names, which `pred_classes` indexes.
        score_thresholds: the minimum score by class name. Other classes have the config's.
    """

    def __init__(
        self,
        model: PathLike | ModelSpec | CfgNode | None = None,
        *,
        channel_order: Literal["BGR", "RGB"] = "BGR",
        threshold: float | None = None,
        **options: Any,
    ) -> None:
        if channel_order not in ("BGR", "RGB"):
            raise SetupError(f'channel_order must be "BGR" or "RGB"; got {channel_order!r}.')
        spec = apply_score_threshold(_get_model_spec(model, options), threshold)
        self.cfg = spec.config
        self.channel_order = channel_order
        self.detector = load_detector(spec.config)
        self.model = self.detector.model
        self.mapper = build_mapper(spec.config)
        self.classes = self.detector.classes
        self.score_thresholds: Mapping[str, float] = spec.score_thresholds
        self._is_always_lazy = isinstance(model, CfgNode)

    def __call__(self, images: Any) -> Any:
        """Detect objects. Boxes are XYXY, in the pixels of the original image.

        Args:
            images: one image or several. An image is a path, a PIL image, or an array of shape
                (H, W, 3), (H, W, 4) or (H, W).

        Returns:
            For one image, its `Instances`. For a list, a tuple or an (N, H, W, C) array, a list of
            them. For any other iterable, such as a generator of frames, an iterator. A predictor
            that was built from a config returns an iterator for lists too.
        """
        is_array = isinstance(images, np.ndarray)
        is_single = isinstance(images, str | Tensor) or not isinstance(images, Iterable)
        if is_single or (is_array and np.ndim(images) != 4):
            return next(self._iter_instances([images]))
        instances = self._iter_instances(images)
        if (is_array or isinstance(images, Sequence)) and not self._is_always_lazy:
            return list(instances)
        return instances

    def map_record(self, record: Record) -> Record:
        """Read and resize the image of `record`, for `detect`."""
        # The mapper returns None only for a target record.
        return cast(Record, TileAwareMapper(self.mapper)(record))

    def detect(self, mapped_records: Iterable[Record]) -> Iterator[Instances]:
        """Yield the detections for each of `mapped_records`, which come from `map_record`."""
        all_instances = iter_detections(self.detector.predict, self.mapper, mapped_records)
        return map(self._filter_by_class_threshold, all_instances)

    def _filter_by_class_threshold(self, instances: Instances) -> Instances:
        if not self.score_thresholds:
            return instances
        thresholds = [self.score_thresholds.get(name, 0.0) for name in self.classes]
        box_thresholds = instances.scores.new_tensor(thresholds)[instances.pred_classes]
        indices = (instances.scores >= box_thresholds).nonzero().flatten()
        fields = {
            # A tiled image's masks are a list, which a tensor cannot index.
            name: [value[index] for index in indices] if isinstance(value, list) else value[indices]
            for name, value in instances.get_fields().items()
        }
        return Instances(instances.image_size, **fields)

    def _iter_instances(self, images: Iterable[Any]) -> Iterator[Instances]:
        records = map(self._make_record, images)
        sample = list(islice(records, 1))
        if not sample:
            return
        is_live_stream = "decoded_image" in sample[0] and not isinstance(
            images, Sequence | np.ndarray
        )
        if not is_live_stream:
            sample += islice(records, _INTENSITY_SAMPLE_SIZE - 1)
        sample = attach_preprocessing(self.cfg, sample)
        preprocessing = {key: sample[0][key] for key in ("window", "tile") if key in sample[0]}
        other_records = (record | preprocessing for record in records)
        yield from self.detect(map(self.map_record, chain(sample, other_records)))

    def _make_record(self, image: Any) -> Record:
        if isinstance(image, str | os.PathLike):
            return {"file_name": os.path.expanduser(image)}
        if isinstance(image, Image.Image):
            return {"file_name": "<PIL image>", "decoded_image": ImageOps.exif_transpose(image)}
        if isinstance(image, np.ndarray):
            if not get_intensity_range(self.cfg):
                image = _restore_byte_dtype(image)
            pixels = _convert_to_rgb(image, self.channel_order, self.cfg.INPUT.FORMAT)
            return {"file_name": "<array>", "decoded_image": pixels}
        raise SetupError(
            f"An image must be a path, a PIL image or a NumPy array; got {type(image).__name__}."
        )


def apply_score_threshold(spec: ModelSpec, threshold: float | None) -> ModelSpec:
    """Return `spec` with the minimum scores that inference is to use.

    Args:
        spec: the model. An override of its `SCORE_THRESH_TEST` replaces its per-class thresholds.
        threshold: a minimum score for all classes, which replaces both.
    """
    key = get_head_key(spec.config, "SCORE_THRESH_TEST")
    if threshold is None:
        return replace(spec, score_thresholds={}) if key in spec.user_overrides else spec
    if not 0 <= threshold <= 1:
        raise SetupError(f"threshold (--threshold) must be a score from 0 to 1; got {threshold}.")
    cfg = override_config(spec.config, {key: float(threshold)})
    return replace(spec, config=cfg, score_thresholds={})


def _get_model_spec(model: Any, options: dict[str, Any]) -> ModelSpec:
    if not isinstance(model, CfgNode | ModelSpec):
        return resolve_model(model, **options)
    if options:
        raise SetupError(f"A config or a ModelSpec takes no options; got {', '.join(options)}.")
    return ModelSpec(model) if isinstance(model, CfgNode) else model


def _restore_byte_dtype(array: np.ndarray) -> np.ndarray:
    """Return `array` as uint8 if it has 8-bit values in a wider type, whose range would be fitted.

    Values up to 1 are normalised pixels, and 16-bit integers are a sensor's counts.
    """
    is_wide = array.dtype.kind == "f" or array.itemsize > 2
    if is_wide and array.size and array.min() >= 0 and 1 < array.max() <= 255:
        return array.round().astype(np.uint8)
    return array


def _convert_to_rgb(array: np.ndarray, channel_order: str, model_format: str) -> np.ndarray:
    """Return `array` with shape (H, W), or (H, W, 3) in RGB order.

    Its memory is in the order of `model_format`, so that resizing reads a contiguous array.
    """
    if array.ndim == 2:
        return array
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        raise SetupError(
            f"An image array must have the shape (H, W, 3), (H, W, 4) or (H, W); got {array.shape}."
        )
    if array.shape[2] == 1:
        return array[..., 0]
    if {channel_order, model_format} == {"BGR", "RGB"}:
        # This is several times faster than copying a view with a reversed last axis.
        array = np.stack([array[..., channel] for channel in (2, 1, 0)], axis=2)
        channel_order = model_format
    return array[..., 2::-1] if channel_order == "BGR" else array[..., :3]
