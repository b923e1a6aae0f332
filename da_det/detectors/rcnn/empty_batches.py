"""Training a head with SyncBN on a batch that has no objects."""

import torch.nn.functional as F
from detectron2.layers import Conv2d
from torch import Tensor, nn


class SyncedConv2d(Conv2d):
    """Detectron2's `Conv2d` without its assertion on empty inputs, which SyncBN now supports."""

    def forward(self, x: Tensor) -> Tensor:
        x = F.conv2d(
            x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )
        x = self.norm(x)
        return x if self.activation is None else self.activation(x)


def allow_empty_batches(roi_heads: nn.Module) -> None:
    """Replace each convolution with SyncBN in `roi_heads` by a `SyncedConv2d`, in place."""
    for module in roi_heads.modules():
        if type(module) is Conv2d and isinstance(module.norm, nn.SyncBatchNorm):
            module.__class__ = SyncedConv2d
