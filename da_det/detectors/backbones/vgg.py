"""VGG16 as the papers use it: five blocks as the backbone, fc6 and fc7 as the box head."""

import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, ROI_BOX_HEAD_REGISTRY, Backbone
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from torch import Tensor, nn

# The number of convolutions and of output channels in each block.
_BLOCKS = [(2, 64), (2, 128), (3, 256), (3, 512), (3, 512)]


class VGG16(Backbone):
    """Blocks `vgg1` to `vgg5`, each ending before its pooling. Returns conv5_3, at stride 16."""

    def __init__(self, in_channels: int = 3, freeze_at: int = 2) -> None:
        """
        Args:
            in_channels: the number of channels of the images.
            freeze_at: the number of leading blocks that do not train.
        """
        super().__init__()
        self._out_features = ["vgg5"]
        self._out_feature_channels = {}
        self._out_feature_strides = {}
        for index, (depth, channels) in enumerate(_BLOCKS):
            block = nn.Sequential()
            if index > 0:
                block.add_module("pool", nn.MaxPool2d(2))
            for conv_index in range(1, depth + 1):
                conv = Conv2d(in_channels, channels, 3, padding=1, activation=F.relu_)
                nn.init.kaiming_normal_(conv.weight)
                nn.init.zeros_(conv.bias)
                block.add_module(f"conv{conv_index}", conv)
                in_channels = channels
            name = f"vgg{index + 1}"
            self.add_module(name, block.requires_grad_(index >= freeze_at))
            self._out_feature_channels[name] = channels
            self._out_feature_strides[name] = 2**index

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Return the (N, 512, H / 16, W / 16) feature map of the (N, C, H, W) images `x`."""
        for block in self.children():
            x = block(x)
        return {"vgg5": x}


@BACKBONE_REGISTRY.register()
def build_vgg16_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> VGG16:
    """Return the VGG16 of `cfg`, for images with the channels of `input_shape`."""
    return VGG16(input_shape.channels, cfg.MODEL.BACKBONE.FREEZE_AT)


@ROI_BOX_HEAD_REGISTRY.register()
class VGGBoxHead(FastRCNNConvFCHead):
    """Detectron2's box head, with VGG's dropout after each fully connected layer."""

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer(x)
            if isinstance(layer, nn.ReLU):
                x = F.dropout(x, 0.5, self.training)
        return x
