"""The domain classification loss and the feature selection of the adversarial methods."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from da_det.errors import SetupError
from da_det.layers.discriminators import Discriminator
from da_det.structures import DetectorOutputSpec, FeatureSpec
from da_det.utils.device import log_scalars


def compute_mean(values: Tensor) -> Tensor:
    """Return the mean of `values`. If they are empty, return a 0 that stays in the graph."""
    return values.sum() / max(values.numel(), 1)


def compute_domain_loss(
    name: str, discriminator: Discriminator, inputs: Tensor, domain_labels: Tensor
) -> Tensor:
    """Return a discriminator's mean cross-entropy, and log its accuracy.

    Args:
        name: the accuracy is logged as `accuracy/<name>`.
        discriminator: the domain classifier.
        inputs: (M, C), its inputs.
        domain_labels: (M,), the domain index of each row.
    """
    logits = discriminator(inputs)
    penalty = discriminator.compute_penalty(inputs)
    log_scalars({f"accuracy/{name}": compute_mean(logits.argmax(1) == domain_labels)})
    loss = compute_mean(F.cross_entropy(logits, domain_labels, reduction="none"))
    # The penalty contributes its gradient, but not its value, to the logged loss.
    return loss + (penalty - penalty.detach())


def select_trainable_features(
    layout: DetectorOutputSpec, names: Sequence[str], config_key: str
) -> dict[str, FeatureSpec]:
    """Return the specs of feature maps, or raise `SetupError` if one is unknown or frozen.

    Args:
        layout: the detector's outputs.
        names: the feature maps to align.
        config_key: the key that gave `names`, for the error message.
    """
    choices = ", ".join(name for name, spec in layout.features.items() if spec.trainable)
    for name in names:
        if name not in layout.features:
            raise SetupError(
                f"The backbone has no feature {name!r}. Set {config_key} from: {choices}."
            )
        if not layout.features[name].trainable:
            raise SetupError(
                f"{name} is frozen, so a discriminator on it would adapt nothing. Lower "
                f"MODEL.BACKBONE.FREEZE_AT, or set {config_key} to trainable features: "
                f"{choices or '[]'}."
            )
    return {name: layout.features[name] for name in names}
