"""Faster, Mask and Cascade R-CNN."""

from da_det.detectors.rcnn.detector import RCNN

__all__ = ["RCNN"]
