"""The feature maps of Detectron2's backbones, for one-stage and two-stage detectors."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from da_det.structures import Batch, DetectorOutputSpec, FeatureSpec, ForwardPass
from da_det.utils.device import copy_instances_to_device


def get_bottom_up(backbone: nn.Module) -> Any:
    """Return the network under the feature pyramid, or `backbone` itself if it has no pyramid."""
    return getattr(backbone, "bottom_up", backbone)


def build_output_spec(backbone: Any, levels: Sequence[str], **fields: Any) -> DetectorOutputSpec:
    """Describe the outputs of a detector.

    Args:
        backbone: a Detectron2 `Backbone`.
        levels: the names of the feature maps that the heads read.
        fields: the fields of `DetectorOutputSpec` that do not depend on the backbone.
    """
    stages = _describe_stages(get_bottom_up(backbone))
    is_trainable = _has_trainable_parameters(backbone)
    outputs = {
        name: FeatureSpec(shape.channels, shape.stride, is_trainable)
        for name, shape in backbone.output_shape().items()
    }
    return DetectorOutputSpec(outputs | stages, tuple(stages), tuple(levels), **fields)


def run_backbone(model: Any, batch: Batch, layout: DetectorOutputSpec) -> ForwardPass:
    """Return a forward pass with the backbone's outputs and its trainable intermediate stages.

    Args:
        model: a meta-architecture with `preprocess_image` and `backbone`.
        batch: labelled and unlabelled images.
        layout: the result of `build_output_spec` for `model`.
    """
    forward_pass = ForwardPass.from_batch(batch, layout, model.device)
    forward_pass.images = model.preprocess_image(forward_pass.batch)
    features = forward_pass.features
    bottom_up = get_bottom_up(model.backbone)
    intermediate_stages = set(layout.stages) - set(bottom_up.output_shape())

    def record_outputs(_module: nn.Module, _inputs: object, outputs: dict[str, Tensor]) -> None:
        features.update(outputs)

    def record_stage(name: str, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        features[name] = output

    with ExitStack() as hooks:
        hooks.enter_context(bottom_up.register_forward_hook(record_outputs))
        for name, child in bottom_up.named_children():
            if name in intermediate_stages and layout.features[name].trainable:
                hooks.enter_context(child.register_forward_hook(partial(record_stage, name)))
        features.update(model.backbone(forward_pass.images.tensor))
    return forward_pass


def select_images(forward_pass: ForwardPass, indices: slice) -> tuple[ImageList, dict[str, Tensor]]:
    """Return the images of `forward_pass` at `indices`, and their feature maps."""
    images = forward_pass.images
    features = {name: feature[indices] for name, feature in forward_pass.features.items()}
    return ImageList(images.tensor[indices], images.image_sizes[indices]), features


def get_ground_truth(forward_pass: ForwardPass) -> list[Instances]:
    """Return the annotations of the labelled images of `forward_pass`, on the model's device."""
    return [
        copy_instances_to_device(record["instances"], forward_pass.domains.device)
        for record in forward_pass.batch[forward_pass.labelled]
    ]


def _describe_stages(network: Any) -> dict[str, FeatureSpec]:
    """Detectron2's backbones name a child after each stage, whether or not they return it."""
    channels = getattr(network, "_out_feature_channels", {})
    strides = getattr(network, "_out_feature_strides", {})
    child_stages = {}
    is_trainable = False  # whether this child or an earlier one has trainable parameters
    for name, child in network.named_children():
        is_trainable = is_trainable or _has_trainable_parameters(child)
        if name in channels and name in strides:
            child_stages[name] = FeatureSpec(channels[name], strides[name], is_trainable)
    frozen_features = getattr(network, "frozen_features", ())
    other_stages = {
        name: FeatureSpec(
            shape.channels, shape.stride, is_trainable and name not in frozen_features
        )
        for name, shape in network.output_shape().items()
        if name not in child_stages
    }
    return other_stages | child_stages


def _has_trainable_parameters(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
