"""Detections that any tool wrote as a COCO file or as a COCO results list."""

from da_det.data.predictions.detections import load_detections
from da_det.data.predictions.reader import Predictions

__all__ = ["Predictions", "load_detections"]
