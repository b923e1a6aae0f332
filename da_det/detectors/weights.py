"""Loading ImageNet weights from timm's hub into Detectron2's backbones."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from detectron2.layers import Conv2d
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

from da_det.detectors.backbones.timm_backbone import TimmBackbone
from da_det.detectors.feature_maps import get_bottom_up
from da_det.errors import SetupError

# For each block of VGG16, the indices of its convolutions in timm's `features`.
_VGG_CONV_INDICES = [(0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)]
# Patterns of timm's keys and their replacements, applied in this order.
_KEY_SUBSTITUTIONS = [
    (r"^(conv1|bn1)\.", r"stem.\1."),
    *((rf"^layer{stage}\.", f"res{stage + 1}.") for stage in range(1, 5)),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
    *(
        (rf"^features\.{timm_index}\.", f"vgg{block_index}.conv{conv_index}.")
        for block_index, timm_indices in enumerate(_VGG_CONV_INDICES, 1)
        for conv_index, timm_index in enumerate(timm_indices, 1)
    ),
    (r"^pre_logits\.", "box_head."),
]


def load_timm_weights(name: str, model: Any) -> dict[str, Tensor]:
    """Download pretrained weights, and return them under the state-dict keys of `model`.

    Args:
        name: "timm/<model>". It must be a plain ResNet or VGG16, unless the backbone of `model`
            is a `TimmBackbone`.
        model: a Detectron2 meta-architecture.
    """
    bottom_up = get_bottom_up(model.backbone)
    if isinstance(bottom_up, TimmBackbone):
        return _load_timm_backbone_weights(name, model, bottom_up)
    try:
        hub_config = json.loads(Path(hf_hub_download(name, "config.json")).read_bytes())
        weights = load_file(hf_hub_download(name, "model.safetensors"))
    except (OSError, ValueError) as error:
        raise SetupError(
            f"Cannot download {name} from huggingface.co. Check the name and the connection, "
            f"or set MODEL.WEIGHTS to a file. ({error})"
        ) from error
    _check_conventions(name, hub_config["pretrained_cfg"], model)

    for pattern, replacement in _KEY_SUBSTITUTIONS:
        weights = {re.sub(pattern, replacement, key): value for key, value in weights.items()}
    state_dict = {}
    for key, model_value in model.state_dict().items():
        value = weights.get(re.sub(r"^(backbone\.(bottom_up\.)?|roi_heads\.)", "", key))
        if value is not None:
            # timm stores VGG's fully connected layers as convolutions.
            state_dict[key] = value.flatten(1) if model_value.dim() == 2 else value
    return state_dict


def _load_timm_backbone_weights(name: str, model: Any, backbone: TimmBackbone) -> dict[str, Tensor]:
    if name != f"timm/{backbone.name}":
        raise SetupError(
            f"MODEL.WEIGHTS is {name}, but DA.TIMM.NAME is {backbone.name}. Name the same model."
        )
    pretrained = backbone.create_model(pretrained=True)
    _check_conventions(name, pretrained.pretrained_cfg, model)
    expected_keys = backbone.model.state_dict().keys()  # frozen norms lack `num_batches_tracked`
    return {
        f"backbone.bottom_up.model.{key}": value
        for key, value in pretrained.state_dict().items()
        if key in expected_keys
    }


def _check_conventions(name: str, pretrained_config: dict[str, Any], model: Any) -> None:
    """Raise `SetupError` if `model` has Caffe's conventions, which Detectron2 defaults to.

    timm's weights would load into such a model without an error, and compute wrong features.
    """
    mean = 255 * torch.tensor(pretrained_config["mean"], dtype=torch.float64)
    std = 255 * torch.tensor(pretrained_config["std"], dtype=torch.float64)
    expected = torch.cat([mean, std])
    actual = torch.cat([model.pixel_mean, model.pixel_std]).flatten().cpu().double()
    has_same_normalization = len(actual) == 6 and torch.allclose(actual, expected, atol=0.5)
    has_stride_in_1x1 = any(
        key.endswith(".conv1") and layer.kernel_size == (1, 1) and layer.stride != (1, 1)
        for key, layer in get_bottom_up(model.backbone).named_modules()
        if isinstance(layer, Conv2d)
    )
    is_rgb = getattr(model, "input_format", None) in ("RGB", None)
    if has_stride_in_1x1 or not has_same_normalization or not is_rgb:
        raise SetupError(
            f"{name} was trained with other conventions than this config's. Set INPUT.FORMAT RGB, "
            f"MODEL.PIXEL_MEAN {mean.round(decimals=3).tolist()}, "
            f"MODEL.PIXEL_STD {std.round(decimals=3).tolist()} "
            "and MODEL.RESNETS.STRIDE_IN_1X1 False."
        )
