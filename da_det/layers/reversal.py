"""Layers that are the identity in the forward pass, and scale the gradient."""

from typing import Any

import torch
from torch import Tensor, nn


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor | float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None


def scale_gradient(x: Tensor, factor: Tensor | float) -> Tensor:
    """Return `x`, with its gradient multiplied by `factor`, which itself gets none."""
    return _ScaleGradient.apply(x, factor)


class GradientReversal(nn.Module):
    """R(x) = x and dR/dx = -`lambd`, for a tensor `x` of any shape.

    Ganin and Lempitsky 2015, "Unsupervised Domain Adaptation by Backpropagation".
    """

    def __init__(self, lambd: float = 1.0) -> None:
        super().__init__()
        self.lambd = lambd

    def forward(self, x: Tensor) -> Tensor:
        return scale_gradient(x, -self.lambd)


class WeightedGradientReversal(nn.Module):
    """R(x) = x and dR/dx = -`lambd` P(true domain), row by row.

    Rows that the discriminator classifies confidently get the largest gradient.
    He and Zhang 2019, "Multi-adversarial Faster-RCNN for Unrestricted Object Detection".
    """

    def __init__(self, lambd: float = 1.0) -> None:
        super().__init__()
        self.lambd = lambd

    def forward(self, x: Tensor, p_target: Tensor, domain: Tensor) -> Tensor:
        """
        Args:
            x: (R, ...) features.
            p_target: (R,) the discriminator's probability that each row is from the target.
            domain: (R,) 0 for source rows and 1 for target rows.
        """
        p_true = torch.where(domain.bool(), p_target, 1 - p_target).detach()
        return scale_gradient(x, -self.lambd * p_true.view(-1, *[1] * (x.dim() - 1)))
