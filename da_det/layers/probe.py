"""A linear probe: logistic regression between the fixed features of two domains."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_WEIGHT_DECAY = 0.01  # needed because there are often more channels than feature vectors


@torch.enable_grad()
def fit_probe(source: Tensor, target: Tensor) -> Callable[[Tensor], Tensor]:
    """Fit a domain classifier, with equal weight on both domains.

    Args:
        source: (S, C) features.
        target: (T, C) features.

    Returns:
        A function from (M, C) features to their (M,) logits of the target domain. The logits are
        NaN if a domain is empty or a feature is not finite.
    """
    all_features = torch.cat([source, target])
    if not (len(source) and len(target) and all_features.square().sum().isfinite()):
        return lambda features: features[:, 0] * torch.nan
    mean = all_features.mean(0)
    # The last term keeps the rounding error of a large constant channel from being amplified.
    std = all_features.std(0) + 1e-6 + 1e-5 * mean.abs()
    source = (source - mean) / std
    target = (target - mean) / std
    weight = torch.zeros(source.shape[1], requires_grad=True)
    bias = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        source_loss = F.softplus(source @ weight + bias).mean()
        target_loss = F.softplus(-target @ weight - bias).mean()
        loss = source_loss + target_loss + _WEIGHT_DECAY * weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return lambda features: (features - mean) / std @ weight.detach() + bias.detach()
