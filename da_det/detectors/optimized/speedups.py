"""Applying the replacement modules to a model.

A replacement changes a module's class and the strides of its weights, and keeps their values and
keys. Only Detectron2's exact types are replaced, so a user's subclass runs unchanged.
"""

import ctypes
import platform
from collections.abc import Iterable

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d, NaiveSyncBatchNorm, ROIAlign
from detectron2.modeling import ResNet
from detectron2.modeling.anchor_generator import BufferList, DefaultAnchorGenerator
from detectron2.modeling.backbone import fpn, resnet
from detectron2.modeling.meta_arch.fcos import FCOSHead
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import (
    FastRCNNConvFCHead,
    FastRCNNOutputLayers,
    KRCNNConvDeconvUpsampleHead,
    MaskRCNNConvUpsampleHead,
    Res5ROIHeads,
    StandardROIHeads,
)
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from torch import nn
from torchvision.ops import RoIPool

from da_det.detectors.optimized import precision, proposals, rois, rpn_head
from da_det.detectors.optimized.convolution import FastConv2d
from da_det.detectors.optimized.resnet import FusedResNet

REPLACEMENTS: dict[str, dict[type, type]] = {
    "convolution": {Conv2d: FastConv2d},
    "resnet": {ResNet: FusedResNet},
    "rpn": {RPN: proposals.BatchedRPN, StandardRPNHead: rpn_head.SparseRPNHead},
    "roi_sampling": {
        StandardROIHeads: rois.BatchedStandardROIHeads,
        Res5ROIHeads: rois.BatchedRes5ROIHeads,
        CascadeROIHeads: rois.BatchedCascadeROIHeads,
    },
    "roi_pooler": {ROIPooler: rois.FastROIPooler},
    "box_predictor": {FastRCNNOutputLayers: rois.BatchedBoxPredictor},
    "float32": {
        fpn.LastLevelP6P7: precision.Float32P6P7,
        MaskRCNNConvUpsampleHead: precision.Float32MaskHead,
        KRCNNConvDeconvUpsampleHead: precision.Float32KeypointHead,
    },
}
"""Detectron2's types and their replacements, in groups that work independently of each other."""

# The types that are known to accept channels-last and bfloat16 tensors. Others may call `view` on
# their input, or assume contiguous float32 in a kernel, as deformable convolutions do.
_KNOWN_TYPES = {
    *(nn.Sequential, nn.ModuleList, nn.Identity, nn.Flatten, nn.ReLU, nn.Dropout, nn.MaxPool2d),
    *(nn.Linear, nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.GroupNorm),
    *(FrozenBatchNorm2d, NaiveSyncBatchNorm, ROIAlign, RoIPool),
    *(resnet.BasicStem, resnet.BasicBlock, resnet.BottleneckBlock, fpn.FPN, fpn.LastLevelMaxPool),
    *(DefaultAnchorGenerator, BufferList, RetinaNetHead, FCOSHead, FastRCNNConvFCHead),
    *(original for group in REPLACEMENTS.values() for original in group),
}
_DETECTOR_PARTS = ("backbone", "proposal_generator", "roi_heads", "head")
# Parameter numbers of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def has_only_known_modules(model: nn.Module) -> bool:
    """Return whether every module of `model` is known to accept channels-last bfloat16 tensors."""
    other_types = {type(module) for _, module in _list_modules(model)} - _KNOWN_TYPES
    return all(other.__module__.startswith("da_det.detectors.") for other in other_types)


def has_exact_roi_pooling(model: nn.Module) -> bool:
    """Return whether no pooler of `model` rounds its boxes to the dtype of the features."""
    poolers = [module for module in model.modules() if isinstance(module, ROIPooler)]
    return all(type(pooler) is rois.FastROIPooler for pooler in poolers)


def replace_modules(model: nn.Module, groups: Iterable[str] = tuple(REPLACEMENTS)) -> None:
    """Replace modules in place.

    Args:
        model: a `GeneralizedRCNN` or a `DenseDetector`.
        groups: the keys of `REPLACEMENTS` to apply.
    """
    replacements: dict[type, type] = {}
    for group in groups:
        replacements |= REPLACEMENTS[group]
    if not has_only_known_modules(model):
        # These two output channels-last tensors.
        replacements.pop(Conv2d, None)
        replacements.pop(ResNet, None)
    for name, module in _list_modules(model):
        replacement = replacements.get(type(module))
        if replacement is None or (replacement is FastConv2d and ".keypoint_head." in name):
            continue
        module.__class__ = replacement
        if replacement is FastConv2d:
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def configure_allocator() -> None:
    """Make glibc reuse this process's large blocks instead of returning them to the system.

    Otherwise each step page-faults all its activations again, which can take a fifth of its time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MMAP_MAX, 0)


def _list_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the named modules of the detector's parts, without those of adaptation methods."""
    parts = [getattr(model, name, None) for name in _DETECTOR_PARTS]
    return list(nn.ModuleList(filter(None, parts)).named_modules())
