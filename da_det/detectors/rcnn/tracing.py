"""R-CNN inference for ONNX export.

Detectron2 0.6 sorts all anchors of a level to select the best, which exports as a TopK over all of
them. TensorRT limits K to 3,840, so this module selects the anchors with `topk` first.
"""

from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from da_det.detectors.rcnn.heads import run_rpn_head


def trace_inference(model: Any, image: Tensor) -> Instances:
    """Return the detections of the `GeneralizedRCNN` `model` in one (C, H, W) `image`."""
    batch = [{"image": image}]
    if type(model.proposal_generator) is not RPN or _has_custom_inference(model):
        return model.inference(batch, do_postprocess=False)[0]
    images = model.preprocess_image(batch)
    features = model.backbone(images.tensor)
    proposals = _generate_top_proposals(model.proposal_generator, images, features)
    detections, _ = model.roi_heads(images, features, proposals, None)
    return detections[0]


def _has_custom_inference(model: Any) -> bool:
    """Return whether a user's subclass overrides `inference`, which the trace must then follow."""
    method = type(model).inference
    return method is not GeneralizedRCNN.inference and not method.__module__.startswith("da_det.")


def _generate_top_proposals(
    rpn: RPN, images: ImageList, features: dict[str, Tensor]
) -> list[Instances]:
    top_anchors = []
    top_logits = []
    top_deltas = []
    for anchors, logits, deltas in zip(*run_rpn_head(rpn, features), strict=True):
        # While tracing, a shape is a tensor, and `min` would freeze its value into the graph.
        count: Any = logits.shape[1]
        max_count = rpn.pre_nms_topk[False]
        count = count.clamp(max=max_count) if torch.jit.is_tracing() else min(count, max_count)
        logits, indices = logits.topk(count, dim=1)
        top_anchors.append(Boxes(anchors.tensor[indices[0]]))
        top_logits.append(logits)
        top_deltas.append(deltas[:, indices[0]])
    return rpn.predict_proposals(top_anchors, top_logits, top_deltas, images.image_sizes)
