"""The registry of detector families, and finding the family of a config, model or checkpoint."""

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from torch import nn

from da_det.data.batches.mapper import Mapper
from da_det.detectors.interface import Detector
from da_det.errors import SetupError
from da_det.utils.registry import Registry

DETECTORS: Registry[type[Detector]] = Registry("detector")


def find_detector_class(architecture: type) -> type[Detector]:
    """Return the family that wraps the nearest base class of the model class `architecture`."""
    families = {
        family.architecture: family
        for family in DETECTORS.values()
        if "architecture" in vars(family)
    }
    base_classes = getattr(architecture, "__mro__", [nn.Module])  # it may be a function
    return next(families[base] for base in base_classes if base in families)


def get_detector_class(cfg: CfgNode) -> type[Detector]:
    """Return the family in `cfg.DA.DETECTOR`, or else that of `cfg.MODEL.META_ARCHITECTURE`."""
    if cfg.DA.DETECTOR:
        return DETECTORS[cfg.DA.DETECTOR]
    name = cfg.MODEL.META_ARCHITECTURE
    if name not in META_ARCH_REGISTRY:
        raise SetupError(
            f"MODEL.META_ARCHITECTURE is {name}, which is not registered. Correct the name, or "
            "pass the module that registers it as --import."
        )
    return find_detector_class(META_ARCH_REGISTRY.get(name))


def find_checkpoint_family(path: str) -> type[Detector] | None:
    """Return the family whose library wrote the checkpoint `path`, which also defines its model."""
    for family in DETECTORS.values():
        if family.checkpoint_suffix and family.can_open(path):
            return family
    return None


def get_detector(model: nn.Module) -> Detector:
    """Return the detector of an adaptive `model`, or wrap a plain Detectron2 `model` in one."""
    detector = getattr(model, "detector", None)
    if isinstance(detector, Detector):
        return detector
    return find_detector_class(type(model))(model)


def build_mapper(cfg: CfgNode, is_train: bool = False) -> Mapper:
    """Return the mapper of the family of `cfg`, for training if `is_train`."""
    return get_detector_class(cfg).mapper(cfg, is_train)
