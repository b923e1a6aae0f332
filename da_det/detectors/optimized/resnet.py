"""A ResNet with frozen batch norm that launches about one GPU kernel per convolution."""

from collections import defaultdict
from functools import cache
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import ResNet
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock
from torch import Tensor

from da_det.utils.device import is_on_gpu

# The weight and bias of each convolution, with its norm folded in.
_FoldedParameters = dict[Conv2d, tuple[Tensor, Tensor]]


class FusedResNet(ResNet):
    """On a GPU, folds all norms at once, and lets cuDNN fuse the bias, shortcut and ReLU."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Return the feature maps of the (N, C, H, W) images `x`."""
        if is_on_gpu(x) and self._can_fuse():
            return self._run_fused(x)
        return super().forward(x)

    def _can_fuse(self) -> bool:
        """Return whether all blocks are Detectron2's, with frozen norms and no forward hooks."""
        if self.num_classes or type(self.stem) is not BasicStem:
            return False
        blocks = list(chain.from_iterable(self.stages))
        convs = self._list_convolutions()
        return (
            all(type(block) in (BasicBlock, BottleneckBlock) for block in blocks)
            and all(type(getattr(conv, "norm", None)) is FrozenBatchNorm2d for conv in convs)
            and all(conv.bias is None and conv.norm.eps == convs[0].norm.eps for conv in convs)
            and not any(module._forward_hooks for module in (*self.children(), *blocks, *convs))
        )

    def _list_convolutions(self) -> list[Conv2d]:
        convs = [self.stem.conv1]
        for block in chain.from_iterable(self.stages):
            convs += block.children()
        return convs

    def _run_fused(self, x: Tensor) -> dict[str, Tensor]:
        device_type = x.device.type
        stem = self.stem.conv1
        dtype = stem_dtype = stem.weight.dtype
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
            stem_dtype = torch.float16  # bfloat16 would lose the low contrast of fog or night
        with torch.autocast(device_type, enabled=False):
            dtypes = dict.fromkeys(self._list_convolutions(), dtype) | {stem: stem_dtype}
            parameters = _fold_norms(dtypes)
            x = x.to(stem_dtype, memory_format=torch.channels_last)
            x = _ConvReLU.apply(stem, x, *parameters[stem], None)
            x = F.max_pool2d(x, 3, 2, 1).to(dtype)
            outputs = {"stem": x}
            for name, stage in zip(self.stage_names, self.stages, strict=True):
                for block in stage:
                    x = _run_block(block, x, parameters)
                outputs[name] = x
        return {name: output for name, output in outputs.items() if name in self._out_features}


def _fold_norms(dtypes: dict[Conv2d, torch.dtype]) -> _FoldedParameters:
    """Fold each convolution's norm into a weight and a bias of the given dtype."""
    groups = defaultdict(list)  # weights that can be concatenated, and scaled in one call
    for conv, dtype in dtypes.items():
        groups[dtype, conv.weight.shape[1:], conv.weight.requires_grad].append(conv)
    norms = [conv.norm for conv in chain.from_iterable(groups.values())]
    gain = torch.cat([norm.weight for norm in norms])
    bias = torch.cat([norm.bias for norm in norms])
    mean = torch.cat([norm.running_mean for norm in norms])
    variance = torch.cat([norm.running_var for norm in norms])
    scale = gain * (variance + norms[0].eps).rsqrt()
    shift = bias.addcmul(mean, scale, value=-1)
    shift_by_dtype = {dtype: shift.to(dtype) for dtype in set(dtypes.values())}

    parameters: _FoldedParameters = {}
    start = 0
    for (dtype, *_), convs in groups.items():
        channel_counts = [conv.out_channels for conv in convs]
        channels = slice(start, start + sum(channel_counts))
        start = channels.stop
        weights = torch.cat([conv.weight for conv in convs]) if len(convs) > 1 else convs[0].weight
        weights = (weights * scale[channels].view(-1, 1, 1, 1)).to(dtype)
        biases = shift_by_dtype[dtype][channels]
        pairs = zip(weights.split(channel_counts), biases.split(channel_counts), strict=True)
        parameters.update(zip(convs, pairs, strict=True))
    return parameters


def _run_block(
    block: BasicBlock | BottleneckBlock, x: Tensor, parameters: _FoldedParameters
) -> Tensor:
    *inner_convs, last_conv = (conv for conv in block.children() if conv is not block.shortcut)
    weight, bias = parameters[last_conv]
    shortcut = x
    if block.shortcut is not None:
        shortcut_weight, shortcut_bias = parameters[block.shortcut]
        shortcut = F.conv2d(x, shortcut_weight, None, block.shortcut.stride)
        bias = bias + shortcut_bias
    for conv in inner_convs:
        x = _ConvReLU.apply(conv, x, *parameters[conv], None)
    return _ConvReLU.apply(last_conv, x, weight, bias, shortcut)


@cache
def has_fused_convolution(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether cuDNN's fused kernels exist, and are correct, for `device` and `dtype`."""
    generator = torch.Generator().manual_seed(0)

    def make_random_tensor(size: int) -> Tensor:
        tensor = torch.randn(8, 8, size, size, generator=generator)
        return tensor.to(device, dtype, memory_format=torch.channels_last)

    x = make_random_tensor(5)
    weight = make_random_tensor(3)
    shortcut = make_random_tensor(5)
    bias = x[0, :, 0, 0].contiguous()
    geometry = ((1, 1), (1, 1), (1, 1), 1)
    expected = F.conv2d(x, weight, bias, *geometry)
    try:
        without_shortcut = torch.cudnn_convolution_relu(x, weight, bias, *geometry)
        with_shortcut = torch.cudnn_convolution_add_relu(x, weight, shortcut, 1, bias, *geometry)
    except RuntimeError:
        return False
    pairs = [(without_shortcut, expected), (with_shortcut, expected + shortcut)]
    return all(torch.allclose(fused, plain.relu(), rtol=0.05, atol=0.1) for fused, plain in pairs)


def run_conv_relu(
    conv: Conv2d, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None = None
) -> Tensor:
    """Return relu(conv2d(x, weight, bias) + shortcut) from one kernel, without a gradient.

    Args:
        conv: gives the stride, padding, dilation and groups.
        x: (N, C, H, W).
        weight, bias: used instead of those of `conv`.
        shortcut: of the output's shape, or None.
    """
    geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
    if x.is_cuda and not (
        torch.backends.cudnn.enabled and has_fused_convolution(x.device, x.dtype)
    ):
        output = F.conv2d(x, weight, bias, *geometry)
        return (output if shortcut is None else output.add_(shortcut)).relu_()
    if shortcut is None:
        return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
    return torch.cudnn_convolution_add_relu(x, weight, shortcut, 1, bias, *geometry)


class _ConvReLU(torch.autograd.Function):
    """`run_conv_relu` with gradients for all tensors except the bias."""

    @staticmethod
    def forward(
        ctx: Any, conv: Conv2d, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None
    ) -> Tensor:
        ctx.geometry = (conv.stride, conv.padding, conv.dilation)
        ctx.groups = conv.groups
        output = run_conv_relu(conv, x, weight, bias, shortcut)
        ctx.save_for_backward(x, weight, output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, output = ctx.saved_tensors
        _, needs_x, needs_weight, _, needs_shortcut = ctx.needs_input_grad
        grad_output = torch.ops.aten.threshold_backward(grad_output, output, 0)
        output_mask = (needs_x, needs_weight, False)
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
            grad_output, x, weight, None, *ctx.geometry, False, (0, 0), ctx.groups, output_mask
        )
        return None, grad_x, grad_weight, None, grad_output if needs_shortcut else None
