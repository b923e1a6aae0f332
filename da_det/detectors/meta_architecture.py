"""Detectors for Detectron2's meta-architectures."""

import re
from typing import Any, ClassVar

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from torch import Tensor, nn

from da_det.detectors.interface import Detector
from da_det.detectors.optimized.precision import has_fast_bfloat16
from da_det.detectors.optimized.speedups import has_only_known_modules, replace_modules
from da_det.detectors.registry import DETECTORS
from da_det.detectors.weights import load_timm_weights
from da_det.errors import SetupError
from da_det.structures import Batch

# A key that only a checkpoint or only a model has means that their ResNets differ in depth.
_RESNET_BLOCK_KEY = re.compile(r"backbone\.(bottom_up\.)?res[2-4]\.\d+\.conv\d\.weight")


@DETECTORS.register("detectron2")
class MetaArchitecture(Detector):
    """Any model that returns losses in training mode, and "instances" in evaluation mode."""

    architecture: ClassVar[type] = nn.Module
    box_loss_words = Detector.box_loss_words | {"ctr"}  # FCOS's centerness
    has_named_classes = False
    usage = ""  # unmodified Detectron2 loads the results

    @classmethod
    def configure(cls, cfg: CfgNode) -> None:
        """Leave `cfg` unchanged, since it describes the model already."""

    @classmethod
    def build(cls, cfg: CfgNode) -> nn.Module:
        return META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE)(cfg)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return self.model(batch)

    def detect(self, batch: Batch) -> list[Instances]:
        outputs = self.model([{"image": record["image"]} for record in batch])
        if "instances" not in outputs[0]:
            raise SetupError(
                f'{type(self.model).__name__} returns {list(outputs[0])} and no "instances". '
                "Set MODEL.META_ARCHITECTURE to an object detector."
            )
        return [output["instances"] for output in outputs]

    def extra_state(self) -> dict[str, dict[str, Any]]:
        """Return each one-stage head's moving average of its number of positive anchors."""
        return {
            name: {"loss_normalizer": module.loss_normalizer}
            for name, module in self.model.named_modules()
            if "loss_normalizer" in vars(module)
        }

    def published_weights(self, name: str) -> dict[str, Tensor] | None:
        return load_timm_weights(name, self.model) if name.startswith("timm/") else None

    def check_weights(self, path: str, missing: list[str], unexpected: list[str]) -> None:
        super().check_weights(path, missing, unexpected)
        for key in [*sorted(missing), *unexpected]:
            if _RESNET_BLOCK_KEY.fullmatch(key):
                owner = "the model" if key in missing else "the file"
                raise SetupError(
                    f"{path} is for a network of another depth: {key} is only in {owner}. "
                    "Correct MODEL.RESNETS.DEPTH."
                )


class BuiltinArchitecture(MetaArchitecture):
    """A meta-architecture that ships with Detectron2, whose modules have faster replacements."""

    def prefers_bfloat16(self) -> bool:
        return has_fast_bfloat16() and has_only_known_modules(self.model)

    def apply_speedups(self) -> None:
        replace_modules(self.model)

    def predict(self, batch: Batch) -> list[Instances]:
        with self.autocast():
            return [output["instances"] for output in self.model(batch)]
