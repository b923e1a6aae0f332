"""Backbones that Detectron2 lacks. Importing this package registers them."""

from da_det.detectors.backbones import timm_backbone, vgg

__all__ = ["timm_backbone", "vgg"]
