"""The replacement for the RPN's head.

Shapes: N images, L locations of all levels, A anchors per location, S sampled anchors.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from detectron2.modeling.proposal_generator import StandardRPNHead
from torch import Tensor

from da_det.detectors.optimized.resnet import run_conv_relu
from da_det.layers.box_ops import gather_rows


class SparseRPNHead(StandardRPNHead):
    """Runs backward only at the locations that have a gradient: a few hundred per image."""

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return float32 (N, A, H, W) logits and (N, 4A, H, W) deltas for each of `features`."""
        if not (features[0].is_cpu and self.has_single_conv()):
            logits, deltas = super().forward(features)
            return [level.float() for level in logits], [level.float() for level in deltas]
        outputs = [_SparseBackward.apply(self, level, *self.parameters()) for level in features]
        return [logits for logits, _ in outputs], [deltas for _, deltas in outputs]

    def get_predictors(self) -> tuple[Any, Any]:
        """Return the 1x1 convolutions for the logits and for the deltas."""
        return self.objectness_logits, self.anchor_deltas

    def has_single_conv(self) -> bool:
        """Return whether the hidden part is one convolution without a norm."""
        return isinstance(self.conv, Conv2d) and self.conv.norm is None

    def predict_all_anchors(self, feature_maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return (N, L A) logits and (N, L A, 4) deltas for `feature_maps`, without gradients."""
        device_type = feature_maps[0].device.type
        dtype = feature_maps[0].dtype
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        conv_weight = self.conv.weight.to(dtype)
        conv_bias = self.conv.bias.to(dtype)
        weight, bias = self._concatenate_predictors()
        weight = weight.to(dtype)
        outputs = []
        for feature_map in feature_maps:
            hidden = run_conv_relu(self.conv, feature_map.to(dtype), conv_weight, conv_bias)
            outputs.append(F.linear(hidden.flatten(2).mT, weight))
        return self._split_outputs(torch.cat(outputs, 1) + bias)

    def predict_anchors(
        self, feature_maps: list[Tensor], anchor_indices: Tensor, neighbours: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (N, S) logits and (N, S, 4) deltas of some anchors, with gradients.

        Args:
            feature_maps: (N, C, H, W) for each level.
            anchor_indices: (N, S), below L A.
            neighbours: (L, 9), the locations of each 3x3 patch, or -1 outside the map.
        """
        anchors_per_location = self.objectness_logits.out_channels
        locations = neighbours[anchor_indices // anchors_per_location].flatten(1)
        rows = torch.cat([feature_map.flatten(2).mT for feature_map in feature_maps], 1)
        patches = gather_rows(rows, locations.clamp(min=0)) * (locations >= 0)[..., None]
        kernel = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = F.linear(patches.view(*anchor_indices.shape, -1), kernel, self.conv.bias).relu()
        with torch.autocast(hidden.device.type, enabled=False):
            outputs = F.linear(hidden.float(), *self._concatenate_predictors())
        logits, deltas = self._split_outputs(outputs)
        # Each sample has outputs for all A anchors of its location, of which it needs one.
        sample_indices = torch.arange(anchor_indices.shape[1], device=hidden.device)
        indices = anchor_indices % anchors_per_location
        indices.add_(sample_indices, alpha=anchors_per_location)
        return logits.gather(1, indices), gather_rows(deltas, indices)

    def _concatenate_predictors(self) -> tuple[Tensor, Tensor]:
        """Return the (5A, C) weight and (5A,) bias of both predictors as one linear layer."""
        weight = torch.cat([predictor.weight for predictor in self.get_predictors()])
        bias = torch.cat([predictor.bias for predictor in self.get_predictors()])
        return weight.flatten(1), bias

    def _split_outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Split (N, L, 5A) `outputs` into (N, L A) logits and (N, L A, 4) deltas."""
        sizes = [predictor.out_channels for predictor in self.get_predictors()]
        logits, deltas = outputs.split(sizes, 2)
        return logits.flatten(1), deltas.reshape(len(outputs), -1, 4)


class _SparseBackward(torch.autograd.Function):
    """The head on one level. Backward recomputes only the 3x3 patches that have a gradient."""

    @staticmethod
    def forward(ctx: Any, head: SparseRPNHead, x: Tensor, *_weights: Tensor) -> tuple[Tensor, ...]:
        ctx.head = head
        ctx.save_for_backward(x)
        hidden = head.conv(x).float()
        with torch.autocast("cpu", enabled=False):
            return tuple(predictor(hidden).contiguous() for predictor in head.get_predictors())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        head = ctx.head
        (x,) = ctx.saved_tensors
        num_images, channels, height, width = x.shape
        image, row, column = torch.cat(grad_outputs, 1).any(1).nonzero().T
        patch_rows = (row[:, None] + torch.arange(-1, 2))[:, :, None]
        patch_columns = (column[:, None] + torch.arange(-1, 2))[:, None]
        is_inside = (patch_rows >= 0) & (patch_rows < height)
        is_inside = is_inside & (patch_columns >= 0) & (patch_columns < width)
        locations = (image[:, None, None] * height + patch_rows) * width + patch_columns
        locations = (locations * is_inside).flatten()

        all_pixels = x.permute(0, 2, 3, 1).reshape(-1, channels)
        pixels = all_pixels[locations].float().requires_grad_()
        weights = [weight for weight in head.parameters() if weight.requires_grad]
        with torch.enable_grad():
            patches = (pixels.view(-1, 3, 3, channels) * is_inside[..., None]).permute(0, 3, 1, 2)
            hidden = F.linear(patches.flatten(1), head.conv.weight.flatten(1), head.conv.bias)
            hidden = head.conv.activation(hidden)
            outputs = [
                F.linear(hidden, predictor.weight.flatten(1), predictor.bias)
                for predictor in head.get_predictors()
            ]
        sparse_grads = [grad_output[image, :, row, column] for grad_output in grad_outputs]
        grad_pixels, *grad_weights = torch.autograd.grad(outputs, [pixels, *weights], sparse_grads)

        grad_x = all_pixels.new_zeros(all_pixels.shape)
        grad_x.index_add_(0, locations, grad_pixels.to(x.dtype))
        grad_x = grad_x.view(num_images, height, width, channels).permute(0, 3, 1, 2)
        grad_by_weight = dict(zip(weights, grad_weights, strict=True))
        return None, grad_x, *(grad_by_weight.get(weight) for weight in head.parameters())
