import torch
from torch.testing import assert_close

from da_det import GradientReversal, WeightedGradientReversal


def test_reversal_keeps_values_and_scales_the_gradient_by_minus_lambda():
    x = torch.randn(3, 4, requires_grad=True)
    grad_output = torch.randn(3, 4)
    y = GradientReversal(0.3)(x)
    y.backward(grad_output)
    assert torch.equal(y, x)
    assert_close(x.grad, -0.3 * grad_output)


def test_weighted_reversal_scales_each_row_by_the_probability_of_its_true_domain():
    x = torch.randn(4, 2, requires_grad=True)
    p_target = torch.tensor([0.1, 0.8, 0.1, 0.8], requires_grad=True)
    y = WeightedGradientReversal(0.5)(x, p_target, torch.tensor([0, 0, 1, 1]))
    y.sum().backward()
    assert torch.equal(y, x)
    assert_close(x.grad, -0.5 * torch.tensor([0.9, 0.2, 0.1, 0.8])[:, None].expand(4, 2))
    assert p_target.grad is None
