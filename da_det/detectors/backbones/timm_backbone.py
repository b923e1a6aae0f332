"""Any hierarchical timm model as the bottom-up network of a feature pyramid."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor

from da_det.errors import SetupError

_STAGE_BY_STRIDE = {4: "res2", 8: "res3", 16: "res4", 32: "res5"}


class TimmBackbone(Backbone):
    """Names its feature maps by stride as a ResNet does, so that a ResNet-FPN config fits it."""

    def __init__(self, name: str, freeze_at: int, frozen_norm: bool, **arguments: Any) -> None:
        """
        Args:
            name: the model's name in timm.
            freeze_at: freeze all layers up to the feature map of stride 2 ** freeze_at.
            frozen_norm: whether to freeze the batch norm layers.
            arguments: passed to `timm.create_model`.
        """
        super().__init__()
        self.name = name
        self.arguments = arguments
        self.model = self.create_model(pretrained=False)
        features = self.model.feature_info.get_dicts()
        strides = [feature["reduction"] for feature in features]
        self.stage_indices = {
            _STAGE_BY_STRIDE[stride]: index
            for index, stride in enumerate(strides)
            if stride in _STAGE_BY_STRIDE
        }
        if len(self.stage_indices) < len(_STAGE_BY_STRIDE):
            raise SetupError(
                f"{name} has feature maps at strides {strides}, and a pyramid needs 4, 8, 16 and "
                "32. Choose a hierarchical model for DA.TIMM.NAME."
            )
        self._out_features = list(self.stage_indices)
        self._out_feature_channels = {
            stage: features[index]["num_chs"] for stage, index in self.stage_indices.items()
        }
        self._out_feature_strides = {stage: stride for stride, stage in _STAGE_BY_STRIDE.items()}

        if frozen_norm:
            # Detectron2's conversion would drop the activations that timm fuses into its norms.
            from timm.layers import freeze_batch_norm_2d

            freeze_batch_norm_2d(self.model)
        max_frozen_stride = 2**freeze_at
        self.frozen_features = [
            stage for stride, stage in _STAGE_BY_STRIDE.items() if stride <= max_frozen_stride
        ]
        frozen_modules = [
            feature["module"] for feature in features if feature["reduction"] <= max_frozen_stride
        ]
        if frozen_modules:
            self._freeze_modules_through(frozen_modules[-1])

    def create_model(self, pretrained: bool) -> Any:
        """Return a new timm feature extractor, with the hub's weights if `pretrained`."""
        try:
            import timm  # imported on demand: it is optional, and takes seconds to import

            return timm.create_model(self.name, pretrained, features_only=True, **self.arguments)
        except (ImportError, RuntimeError, TypeError, OSError) as error:
            raise SetupError(
                f"Cannot get feature maps of DA.TIMM.NAME {self.name!r} from timm: {error}. "
                "Check the name, DA.TIMM.ARGUMENTS, the connection and that timm is installed."
            ) from error

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Return the (N, C, H / stride, W / stride) feature maps of the (N, 3, H, W) images `x`."""
        feature_maps = self.model(x)
        if getattr(self.model, "output_fmt", None) == "NHWC":
            feature_maps = [feature_map.permute(0, 3, 1, 2) for feature_map in feature_maps]
        return {stage: feature_maps[index] for stage, index in self.stage_indices.items()}

    def _freeze_modules_through(self, last_name: str) -> None:
        """timm registers modules in execution order, and may write "_" for "." in their names."""
        prefix = last_name.replace("_", ".") + "."
        modules = list(self.model.named_modules())
        last_index = max(
            index
            for index, (name, _) in enumerate(modules)
            if (name.replace("_", ".") + ".").startswith(prefix)
        )
        for _, module in modules[: last_index + 1]:
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Return an FPN on `cfg.DA.TIMM.NAME`, for images with the channels of `input_shape`."""
    bottom_up = TimmBackbone(
        cfg.DA.TIMM.NAME,
        cfg.MODEL.BACKBONE.FREEZE_AT,
        frozen_norm=cfg.MODEL.RESNETS.NORM == "FrozenBN",
        in_chans=input_shape.channels,
        **cfg.DA.TIMM.ARGUMENTS,
    )
    fpn = cfg.MODEL.FPN
    return FPN(
        bottom_up, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, LastLevelMaxPool(), fpn.FUSE_TYPE
    )
