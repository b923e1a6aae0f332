"""The replacement for Detectron2's `Conv2d`."""

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor

from da_det.detectors.optimized.precision import has_fast_bfloat16, read_cpu_flags
from da_det.layers.winograd import winograd_conv2d

# Below these sizes, Winograd's transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS = 64
_MIN_WINOGRAD_PIXELS = 256


class FastConv2d(Conv2d):
    """Runs channels-last, folds frozen batch norm into the weights, and may use Winograd."""

    def forward(self, x: Tensor) -> Tensor:
        """Convolve the (N, C, H, W) input `x`, then apply the norm and the activation."""
        if x.numel() == 0:
            return super().forward(x)
        is_autocast = torch.is_autocast_enabled(x.device.type)
        if is_autocast and self.in_channels <= 3:
            # The input is pixels, whose low contrast in fog or at night bfloat16 would lose.
            with torch.autocast(x.device.type, torch.float16, enabled=x.is_cuda):
                return self._convolve(x, is_autocast=x.is_cuda)
        return self._convolve(x, is_autocast)

    def _convolve(self, x: Tensor, is_autocast: bool) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        weight = self.weight
        bias = self.bias
        norm = self.norm
        has_frozen_norm = type(norm) is FrozenBatchNorm2d
        # Folding scales the weights instead of the output, which helps if the output is larger.
        if has_frozen_norm and (x.is_cuda or x[:, 0].numel() > weight[0].numel()):
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            shift = -norm.running_mean if bias is None else bias - norm.running_mean
            weight = weight * scale.view(-1, 1, 1, 1)
            bias = norm.bias + shift * scale
            norm = None
        if not is_autocast and self._should_use_winograd(x):
            x = winograd_conv2d(x, weight, bias)
        else:
            x = F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        if norm is not None:
            # A frozen scale that is rounded to bfloat16 would bias a whole channel.
            x = norm(x.float() if has_frozen_norm and is_autocast else x)
        return x if self.activation is None else self.activation(x)

    def _should_use_winograd(self, x: Tensor) -> bool:
        geometry = (self.kernel_size, self.stride, self.padding, self.dilation, self.groups)
        return (
            geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
            and min(self.in_channels, self.out_channels) >= _MIN_WINOGRAD_CHANNELS
            and x[:, 0].numel() >= _MIN_WINOGRAD_PIXELS
            and x.dtype == torch.float32
            and x.is_cpu
            and _is_winograd_faster()
        )


def _is_winograd_faster() -> bool:
    """Return False on AMD CPUs with AVX-512, which are those with bfloat16 and without AMX.

    There, MKL's matrix products run at under half the speed of oneDNN's direct convolution.
    """
    return not has_fast_bfloat16() or "amx_tile" in read_cpu_flags()
