"""Domain classifiers for feature-map locations and for RoIs.

Shapes: N images, M feature vectors, C channels, K domains.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from da_det.layers.reversal import scale_gradient

# The factor on a discriminator's gradient, so that it learns as fast as the deeper detector.
_GRADIENT_SCALE = 30.0
# The approximate number of vectors in the R1 penalty. It is prime, so that the sampled locations
# do not line up in the columns of a feature map.
_PENALTY_SAMPLE_SIZE = 61


class _Standardize(torch.autograd.Function):
    """Centres each column of (M, C) features, and scales all entries to a joint variance of 1.

    Autograd would create and keep several copies of a large feature map for this.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        output = (features - features.mean(0)).contiguous()
        scale = (torch.dot(output.flatten(), output.flatten()) / output.numel() + 1e-6).rsqrt()
        ctx.save_for_backward(output.mul_(scale), scale)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        output, scale = ctx.saved_tensors
        projection = torch.dot(grad_output.flatten(), output.flatten()) / output.numel()
        centred = torch.addcmul(-scale * grad_output.mean(0), grad_output, scale)
        return centred.addcmul_(output, -scale * projection)


class Discriminator(nn.Module):
    """A multilayer perceptron with ReLU and dropout.

    With `paper`, it follows the papers' code. Such a classifier barely learns in a short run, and
    at a higher learning rate the adversarial game oscillates until the features overflow. So by
    default:

    - Its input is standardised, and the detector gains nothing by shifting or scaling features.
    - It starts from He initialisation, and the gradient of its weights is multiplied by 30.
    - It has the R1 penalty, mean |d logit / d input|^2 / 2, which damps oscillations (Mescheder
      et al. 2018, "Which Training Methods for GANs do actually Converge?").

    The detector's gradient remains that of the unpenalised classification loss.
    """

    def __init__(
        self, widths: list[int], stds: list[float], dropout: float, paper: bool, domains: int
    ) -> None:
        """
        Args:
            widths: C, then the width of each hidden layer.
            stds: the standard deviation of each layer's initial weights, if `paper`.
            dropout: the dropout probability after each hidden layer.
            paper: whether to follow the papers' code.
            domains: K. The source's logit is 0, so two domains need one output, as published.
        """
        super().__init__()
        layers = [nn.Linear(*sizes) for sizes in pairwise([*widths, domains - 1])]
        for layer, paper_std in zip(layers, stds, strict=True):
            default_std = 0.01 if layer is layers[-1] else (2 / layer.in_features) ** 0.5
            nn.init.normal_(layer.weight, std=paper_std if paper else default_std)
            nn.init.zeros_(layer.bias)
        self.hidden = nn.ModuleList(layers[:-1])
        self.logit = layers[-1]
        self.dropout = dropout
        self.paper = paper

    def prepare_inputs(self, features: Tensor) -> Tensor:
        """Return the (M, C) inputs of the classifier for (M, C) `features`."""
        if self.paper or len(features) == 0:
            return features
        with torch.autocast(features.device.type, enabled=False):
            return _Standardize.apply(features.float())

    def forward(self, x: Tensor, dropout: bool = True) -> Tensor:
        """Return (M, K) logits for the (M, C) inputs `x`, in training mode with `dropout`."""
        for layer in self.hidden:
            x = F.linear(x, *self._get_scaled_parameters(layer)).relu_()
            if dropout and self.training and self.dropout:  # F.dropout is slower on a CPU
                x = x * (torch.rand(x.shape, device=x.device) >= self.dropout) / (1 - self.dropout)
        return F.pad(F.linear(x, *self._get_scaled_parameters(self.logit)).float(), (1, 0))

    def compute_penalty(self, inputs: Tensor) -> Tensor:
        """Return the R1 penalty on a sample of (M, C) `inputs`, which get no gradient from it."""
        if self.paper or len(inputs) == 0:
            return inputs.new_zeros(())
        x = inputs.detach()[:: max(len(inputs) // _PENALTY_SAMPLE_SIZE, 1)]
        # Compute each logit's input gradient by the chain rule. ReLU's derivative is constant.
        relu_masks = []
        with torch.no_grad():
            for layer in self.hidden:
                x = layer(x).relu_()
                relu_masks.append(x > 0)
        gradient = self._get_scaled_parameters(self.logit)[0][:, None]
        for layer, mask in zip(reversed(self.hidden), reversed(relu_masks), strict=True):
            gradient = (gradient * mask) @ self._get_scaled_parameters(layer)[0]
        return gradient.float().square().sum(2).mean() / 2

    def _get_scaled_parameters(self, layer: nn.Module) -> list[Tensor]:
        """Return the weight and bias of `layer`, with their gradient scaled unless `paper`."""
        if self.paper:
            return list(layer.parameters())
        return [scale_gradient(parameter, _GRADIENT_SCALE) for parameter in layer.parameters()]


class InstanceDiscriminator(Discriminator):
    """The papers' classifier of RoI features with `channels` elements. See `Discriminator`."""

    def __init__(self, channels: int, paper: bool = False, domains: int = 2) -> None:
        super().__init__([channels, 1024, 1024], [0.01, 0.01, 0.05], 0.5, paper, domains)


class ImageDiscriminator(Discriminator):
    """The papers' two 1x1 convolutions, as linear layers on the locations of a feature map."""

    def __init__(
        self, channels: int, scale: int = 1, paper: bool = False, domains: int = 2
    ) -> None:
        """
        Args:
            channels: those of the feature map. The hidden layer has as many, up to 512.
            scale: if above 1, MAF's scale reduction by this factor comes first. It outputs the
                papers' 1,024 channels, unless the feature map has too few for that.
            paper, domains: as for `Discriminator`.
        """
        reduced_channels = min(channels, max(1024 // scale**2, 1))
        width = channels if scale == 1 else reduced_channels * scale**2
        super().__init__([width, min(width, 512)], [0.001, 0.001], 0.0, paper, domains)
        self.scale = scale
        self.reduction = nn.Conv2d(channels, reduced_channels, 1) if scale > 1 else None
        if paper and self.reduction is not None:
            nn.init.normal_(self.reduction.weight, std=0.001)
            nn.init.zeros_(self.reduction.get_parameter("bias"))

    def extract_locations(self, x: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (M, C) inputs at the valid locations, and their (M,) image indices.

        Args:
            x: the (N, C, H, W) feature map.
            is_valid: (N, H, W) bool, False on padding.
        """
        if self.reduction is not None:
            weight, bias = self._get_scaled_parameters(self.reduction)
            x = space_to_depth(F.conv2d(x, weight, bias).relu_(), self.scale)
            is_valid = space_to_depth(is_valid[:, None], self.scale).all(1)
        features = x.permute(0, 2, 3, 1).flatten(0, 2)
        valid_indices = is_valid.flatten().nonzero()[:, 0]
        if len(valid_indices) < len(features):
            features = features.index_select(0, valid_indices)
        return self.prepare_inputs(features), valid_indices // is_valid[0].numel()


def space_to_depth(x: Tensor, scale: int) -> Tensor:
    """Reshape (N, C, H, W) `x` to (N, C scale^2, H // scale, W // scale), cropping the rest."""
    height, width = (size - size % scale for size in x.shape[2:])
    return F.pixel_unshuffle(x[..., :height, :width], scale)
