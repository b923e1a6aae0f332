"""A LazyConfig: FCOS on the benchmark model's ResNet-18 and feature pyramid."""

import torch
from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.backbone import FPN, BasicStem, ResNet
from detectron2.modeling.meta_arch.fcos import FCOS, FCOSHead
from detectron2.solver import get_default_optimizer_params

_STAGES = ["res2", "res3", "res4", "res5"]

model = L(FCOS)(
    backbone=L(FPN)(
        bottom_up=L(ResNet)(
            stem=L(BasicStem)(norm="FrozenBN"),
            stages=L(ResNet.make_default_stages)(depth=18, norm="FrozenBN"),
            out_features=_STAGES,
            freeze_at=2,
        ),
        in_features=_STAGES,
        out_channels=64,
    ),
    head=L(FCOSHead)(
        input_shape=[ShapeSpec(channels=64)] * 4,
        num_classes="${..num_classes}",
        conv_dims=[64, 64],
        norm=lambda channels: torch.nn.GroupNorm(min(32, channels), channels),
    ),
    num_classes=1,
    test_score_thresh=0.2,
    pixel_mean=[123.675, 116.28, 103.53],
    pixel_std=[58.395, 57.12, 57.375],
)
optimizer = L(torch.optim.SGD)(
    params=L(get_default_optimizer_params)(weight_decay_norm=0.0),
    lr=0.002,
    momentum=0.9,
    weight_decay=1e-4,
)
