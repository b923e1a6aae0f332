"""The input sizes of a model's image processor, and their relation to the `INPUT` keys."""

import copy
import math
from typing import Any

import detectron2.data.transforms as T
import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor

from da_det.detectors.hugging_face.loading import load_component
from da_det.errors import SetupError

Size = tuple[int, int]
"""A height and a width."""

# The forms of a processor's `size`. `INPUT.MIN_SIZE_TEST` and `INPUT.MAX_SIZE_TEST` stand for the
# two keys of each.
_EDGE_KEYS = ("shortest_edge", "longest_edge")
_SIZE_KEYS = (_EDGE_KEYS, ("height", "width"), ("max_height", "max_width"))


class ProcessorResize(T.Augmentation):
    """Resizes images exactly as the model's image processor does, without its padding.

    Attributes:
        processor: a copy of the model's image processor, with the configured size.
    """

    def __init__(self, name: str, size: tuple[int, int]) -> None:
        """
        Args:
            name: hf/OWNER/NAME, or a directory.
            size: the two values of the processor's `size`, as from `read_processor_size`.
        """
        self.processor = _copy_with_size(load_component("AutoImageProcessor", name), size)
        # OWLv2 pads to a square before it resizes. All other processors pad afterwards.
        is_owlv2 = load_component("AutoConfig", name).model_type == "owlv2"
        self._pads_first = is_owlv2 and self.processor.do_pad
        self._output_sizes: dict[Size, Size] = {}

    def __repr__(self) -> str:
        return f"ProcessorResize({dict(self.processor.size)})"

    __str__ = __repr__

    def get_transform(self, image: np.ndarray) -> T.Transform:
        """Return the transform of the (H, W, 3) `image`."""
        size = (image.shape[0], image.shape[1])
        return _ProcessorResizeTransform(size, self)

    def get_output_size(self, size: Size) -> Size:
        """Return the size to which the processor resizes an image of `size`."""
        if size not in self._output_sizes:
            _, height, width = self.resize(torch.zeros(3, *size, dtype=torch.uint8)).shape
            self._output_sizes[size] = (height, width)
        return self._output_sizes[size]

    def resize(self, image: Tensor) -> Tensor:
        """Return the resized (3, H, W) uint8 `image`."""
        outputs = self.processor(
            images=image.float() if self._pads_first else image,
            do_pad=self._pads_first,
            do_rescale=False,
            do_normalize=False,
            input_data_format="channels_first",
            return_tensors="pt",
        )
        pixels = outputs["pixel_values"][0]
        if self._pads_first:
            scale = pixels.shape[1] / max(image.shape[1:])
            height, width = (max(round(side * scale), 1) for side in image.shape[1:])
            pixels = pixels[:, :height, :width]
        return pixels.float().round().clamp(0, 255).byte()


class _ProcessorResizeTransform(T.ResizeTransform):
    def __init__(self, size: Size, resize: ProcessorResize) -> None:
        super().__init__(*size, *resize.get_output_size(size))
        self._resize = resize

    def apply_image(self, img: np.ndarray, interp: Any = None) -> np.ndarray:
        if interp is not None:  # a segmentation map
            return super().apply_image(img, interp)
        return (
            self._resize.resize(torch.tensor(img.copy()).permute(2, 0, 1)).permute(1, 2, 0).numpy()
        )


def read_processor_size(processor: Any) -> tuple[int, int]:
    """Return the values of `INPUT.MIN_SIZE_TEST` and `INPUT.MAX_SIZE_TEST` for `processor`."""
    first_key, second_key = _find_size_keys(processor)
    size = dict(processor.size)
    return size[first_key], size.get(second_key) or 4 * size[first_key]


def keeps_shortest_edge(name: str) -> bool:
    """Return whether the processor of the model `name` resizes as `ResizeShortestEdge` does."""
    return _find_size_keys(load_component("AutoImageProcessor", name)) == _EDGE_KEYS


def build_test_resize(cfg: CfgNode) -> ProcessorResize:
    """Return the resize of `cfg.DA.DEFINITION`, at the test size of `cfg`."""
    return ProcessorResize(cfg.DA.DEFINITION, (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST))


def build_training_resizes(cfg: CfgNode) -> list[ProcessorResize]:
    """Return a resize for each training size of `cfg`, if its model takes several sizes."""
    if not keeps_shortest_edge(cfg.DA.DEFINITION):
        return []
    return [
        ProcessorResize(cfg.DA.DEFINITION, (min_size, cfg.INPUT.MAX_SIZE_TRAIN))
        for min_size in cfg.INPUT.MIN_SIZE_TRAIN
    ]


def _find_size_keys(processor: Any) -> tuple[str, str]:
    size = dict(processor.size or {})
    for keys in _SIZE_KEYS:
        if size.get(keys[0]):
            return keys
    raise SetupError(
        f"The image processor's size is {size}. In preprocessor_config.json, give it height and "
        "width, max_height and max_width, or shortest_edge and longest_edge."
    )


def _copy_with_size(processor: Any, size: tuple[int, int]) -> Any:
    """Return a copy of `processor` with another `size`. Its `pad_size` scales in proportion."""
    if min(size) < 1:
        raise SetupError(
            "A Hugging Face model needs positive values of INPUT.MIN_SIZE_* and INPUT.MAX_SIZE_*; "
            f"got {size[0]} and {size[1]}."
        )
    keys = _find_size_keys(processor)
    original_size = read_processor_size(processor)
    settings = copy.deepcopy(processor.to_dict())
    settings["size"] = dict(zip(keys, size, strict=True))
    if settings.get("pad_size"):
        scales = [new / old for new, old in zip(size, original_size, strict=True)]
        if keys == _EDGE_KEYS:
            scales = [max(scales)] * 2
        settings["pad_size"] = {
            key: math.ceil(round(settings["pad_size"][key] * scale, 3))
            for key, scale in zip(("height", "width"), scales, strict=True)
        }
    return type(processor).from_dict(settings)
