import pytest
import torch
from helpers import build_model_pair, make_tiny_config
from torch.testing import assert_close

from da_det.detectors.optimized.proposals import BatchedRPN


def build_rpns(*overrides):
    stock, optimized = (
        model.proposal_generator for model in build_model_pair(make_tiny_config("fpn", *overrides))
    )
    assert type(optimized) is BatchedRPN
    feature_maps = [
        torch.zeros(2, 16, 64 // stride, 128 // stride) for stride in (4, 8, 16, 32, 64)
    ]
    return stock, optimized, stock.anchor_generator(feature_maps)


@pytest.mark.parametrize("nms_threshold", [0.05, 0.7])  # at 0.05, the top boxes leave too few
@pytest.mark.parametrize("min_size", [0, 20])
def test_proposals_match_stock(nms_threshold, min_size):
    stock, optimized, anchors = build_rpns(
        *("MODEL.RPN.NMS_THRESH", nms_threshold, "MODEL.PROPOSAL_GENERATOR.MIN_SIZE", min_size),
        *("MODEL.RPN.PRE_NMS_TOPK_TRAIN", 200),
    )
    logits = [torch.randn(2, len(level)) for level in anchors]
    deltas = [torch.randn(2, len(level), 4) for level in anchors]
    inputs = anchors, logits, deltas, [(64, 128), (50, 70)]
    proposals = optimized.predict_proposals(*inputs)
    for actual, expected in zip(proposals, stock.predict_proposals(*inputs), strict=True):
        assert_close(actual.proposal_boxes.tensor, expected.proposal_boxes.tensor)
        assert_close(actual.objectness_logits, expected.objectness_logits)

    logits[0][1] = torch.nan
    with pytest.raises(FloatingPointError):
        optimized.predict_proposals(*inputs)
