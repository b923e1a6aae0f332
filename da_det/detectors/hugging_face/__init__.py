"""The detectors of Hugging Face's `transformers`, such as DETR, RT-DETR and OWLv2."""

from da_det.detectors.hugging_face.detector import HuggingFace

__all__ = ["HuggingFace"]
