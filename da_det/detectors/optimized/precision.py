"""bfloat16 on CPUs that have instructions for it, and the modules that must stay in float32."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from detectron2.modeling.roi_heads import (
    FastRCNNOutputLayers,
    KRCNNConvDeconvUpsampleHead,
    MaskRCNNConvUpsampleHead,
)
from torch import Tensor, nn

# Substrings of the values of ONEDNN_MAX_CPU_ISA that allow bfloat16 instructions.
_BFLOAT16_ISA_NAMES = ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10")


@cache
def read_cpu_flags() -> frozenset[str]:
    """Return the CPU's feature flags on Linux, and an empty set on other systems."""
    with suppress(OSError):
        first_processor = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
        return frozenset(first_processor.split())
    return frozenset()


def has_fast_bfloat16() -> bool:
    """Return whether oneDNN may use AVX-512 BF16, without which bfloat16 is slower than float32."""
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    is_allowed = any(name in max_isa for name in _BFLOAT16_ISA_NAMES)
    return is_allowed and "avx512_bf16" in read_cpu_flags() and torch.backends.mkldnn.is_available()


class _Float32Mixin(nn.Module):
    """Disables autocast: bfloat16's 8 significant bits are too few for coordinates and scores."""

    def forward(self, x: Tensor, *arguments: Any) -> Any:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float(), *arguments)


class Float32BoxPredictor(_Float32Mixin, FastRCNNOutputLayers):
    pass


class Float32P6P7(_Float32Mixin, LastLevelP6P7):
    """On a CPU, PyTorch's strided bfloat16 convolution has a wrong gradient at a width of 1."""


class Float32Linear(_Float32Mixin, nn.Linear):
    pass


class Float32Conv2d(_Float32Mixin, nn.Conv2d):
    pass


class Float32MaskHead(_Float32Mixin, MaskRCNNConvUpsampleHead):
    pass


class Float32KeypointHead(_Float32Mixin, KRCNNConvDeconvUpsampleHead):
    pass
