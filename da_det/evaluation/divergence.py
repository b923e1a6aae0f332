"""The H-divergence: how well a linear classifier separates the features of two domains."""

from collections.abc import Sequence

import torch
from torch import Tensor

from da_det.layers.probe import fit_probe
from da_det.structures import ForwardPass

_GRID_SIZE = 4  # an image gives at most _GRID_SIZE ** 2 feature vectors of each type


def extract_probe_features(forward_pass: ForwardPass, image_index: int = 0) -> dict[str, Tensor]:
    """Sample feature vectors of one image.

    Args:
        forward_pass: a pass of a detector that exposes feature maps.
        image_index: the index of the image in `forward_pass.batch`.

    Returns:
        "image": (16, C) vectors, each of which concatenates all pyramid levels at one grid point.
        "instance": up to (16, roi_channels) RoI features, if the detector has RoIs.
    """
    grid = (torch.arange(_GRID_SIZE) + 0.5) / _GRID_SIZE
    level_features = []
    for level in forward_pass.layout.levels:
        valid_mask = forward_pass.valid(level)[image_index]
        rows = (grid * int(valid_mask[:, 0].sum())).long()
        columns = (grid * int(valid_mask[0].sum())).long()
        feature_map = forward_pass.features[level][image_index]
        level_features.append(feature_map[:, rows][:, :, columns].flatten(1).T)
    features = {"image": torch.cat(level_features, dim=1)}
    if forward_pass.layout.roi_channels:
        rois = forward_pass.rois
        features["instance"] = rois.features[rois.image == image_index][: _GRID_SIZE**2]
    return {name: value.to("cpu", torch.float32, copy=True) for name, value in features.items()}


def estimate_h_divergence(source: Sequence[Tensor], target: Sequence[Tensor]) -> float:
    """Return d_H = 2 (1 - (err_S + err_T)), clipped at 0: 0 is inseparable, 2 is separable.

    A logistic probe is fitted on every second image, with both domains weighted equally, and the
    errors are measured on the other images. The split is by image, since the vectors of one image
    are strongly correlated.

    Args:
        source, target: one (rows, channels) tensor per image. Each needs at least two images.
    """
    probe = fit_probe(torch.cat(list(source[0::2])), torch.cat(list(target[0::2])))
    source_logits = probe(torch.cat(list(source[1::2])))
    target_logits = probe(torch.cat(list(target[1::2])))
    if source_logits.isnan().any():
        return torch.nan
    error = (source_logits > 0).float().mean() + (target_logits <= 0).float().mean()
    return max(2 * (1 - error.item()), 0.0)
