"""Running an R-CNN's heads without the labels that they require in training mode.

Shapes: N images, A anchors of one level, R RoIs, K classes.
"""

from contextlib import AbstractContextManager, ExitStack, suppress

import torch
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn

from da_det.detectors.attribute_overrides import override_attributes


def get_box_predictors(roi_heads: nn.Module) -> list[nn.Module]:
    """Return the box predictor of `roi_heads`, or one per Cascade stage."""
    predictor = roi_heads.get_submodule("box_predictor")
    return list(predictor) if isinstance(predictor, nn.ModuleList) else [predictor]


def disable_non_box_heads(roi_heads: nn.Module) -> AbstractContextManager[None]:
    """Return a context manager in which `roi_heads` skips its mask and keypoint heads."""
    return override_attributes([roi_heads], mask_on=False, keypoint_on=False)


@torch.no_grad()
def generate_proposals(rpn: RPN, images: ImageList, features: dict[str, Tensor]) -> list[Instances]:
    """Return the proposals of `rpn` for `images`, from their `features`, in either mode."""
    return rpn.predict_proposals(*run_rpn_head(rpn, features), images.image_sizes)


def run_rpn_head(
    rpn: RPN, features: dict[str, Tensor]
) -> tuple[list[Boxes], list[Tensor], list[Tensor]]:
    """Run the head of `rpn` on the (N, C, H, W) maps in `features`.

    Returns:
        For each level: its A anchors, their (N, A) logits, and their (N, A, 4) deltas.
    """
    feature_maps = [features[name] for name in rpn.in_features]
    logits, deltas = rpn.rpn_head(feature_maps)
    box_dim = rpn.anchor_generator.box_dim
    return (
        rpn.anchor_generator(feature_maps),
        [level.permute(0, 2, 3, 1).flatten(1) for level in logits],
        [level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, box_dim) for level in deltas],
    )


class _PredictorsFinished(Exception):
    """Exits the RoI heads before NMS, masks and keypoints, whose results are not needed."""


def run_box_head(
    roi_heads: nn.Module, images: ImageList, features: dict[str, Tensor], proposals: list[Instances]
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `roi_heads` up to its box predictors, without sampling.

    Args:
        roi_heads: Detectron2's `ROIHeads`, in either mode.
        images: the N padded images.
        features: their (N, C, H, W) feature maps.
        proposals: for each image, its `proposal_boxes`; R in total.

    Returns:
        The predictor's (R, C) inputs, (R, K + 1) logits and (R, 4K) or (R, 4) deltas. For Cascade
        heads: all stages' inputs, the logits of their mean probabilities, and the last deltas.
    """
    predictors = get_box_predictors(roi_heads)
    stages = []

    def record_stage(
        _module: nn.Module, inputs: tuple[Tensor], outputs: tuple[Tensor, ...]
    ) -> None:
        stages.append((inputs[0].flatten(1).float(), outputs[0].float(), outputs[1].float()))
        if len(stages) == len(predictors):
            raise _PredictorsFinished

    with ExitStack() as stack, suppress(_PredictorsFinished):
        for predictor in predictors:
            stack.enter_context(predictor.register_forward_hook(record_stage))
        # This flag alone disables sampling by label. The submodules keep their mode.
        stack.enter_context(override_attributes([roi_heads], training=False))
        roi_heads(images, features, proposals, None)

    if len(stages) == 1:
        return stages[0]
    inputs, logits, deltas = zip(*stages, strict=True)
    return torch.cat(inputs, 1), torch.stack(logits).log_softmax(2).logsumexp(0), deltas[-1]
