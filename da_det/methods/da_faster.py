"""DA Faster R-CNN."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from da_det.layers.discriminators import ImageDiscriminator, InstanceDiscriminator
from da_det.layers.reversal import GradientReversal, scale_gradient
from da_det.methods.adversarial import compute_domain_loss, compute_mean, select_trainable_features
from da_det.methods.base import METHODS, Method
from da_det.structures import DetectorOutputSpec, ForwardPass


@METHODS.register("da_faster")
class DAFaster(Method):
    """Chen et al. 2018, "Domain Adaptive Faster R-CNN for Object Detection in the Wild".

    With p = P(target) at location (u, v) or RoI j of image i, whose domain is D_i:

        L_img = mean BCE(p_i(u, v), D_i)
        L_ins = mean BCE(p_ij, D_i)
        L_cst = mean |mean_uv p_i(u, v) - p_ij|

    The detector gets the gradient of lambda (-L_img - L_ins + L_cst). Each pyramid level has a
    separate discriminator; L_img is the sum over levels and L_cst the mean. With K domains, BCE
    becomes cross-entropy, and |.| half the L1 distance between two softmax outputs.
    """

    needs = ("features",)

    @configurable
    def __init__(
        self,
        *,
        layout: DetectorOutputSpec,
        lambd: float = 0.1,
        features: Sequence[str] | None = None,
        instance: bool = True,
        consistency: bool = True,
        paper: bool = False,
    ) -> None:
        """
        Args:
            layout: the detector's outputs.
            lambd: the weight of the losses in the detector's gradient.
            features: the feature maps for L_img. None means `layout.levels`.
            instance: enable L_ins.
            consistency: enable L_cst, if both other losses are enabled.
            paper: as `DA.PAPER_DISCRIMINATORS`.
        """
        super().__init__()
        if instance:
            suggestion = "Set DA.DA_FASTER.INSTANCE False."
            layout.require(["rois"], "da_faster's instance level", suggestion)
        feature_names = layout.levels if features is None else features
        feature_specs = select_trainable_features(layout, feature_names, "DA.DA_FASTER.FEATURES")
        # The attribute names `image` and `instance` are state-dict keys in checkpoints.
        self.image: Any = nn.ModuleDict()
        for name, spec in feature_specs.items():
            self.image[name] = ImageDiscriminator(spec.channels, 1, paper, layout.domains)
        self.instance: InstanceDiscriminator | None = None
        if instance:
            self.instance = InstanceDiscriminator(layout.roi_channels, paper, layout.domains)
        self.has_consistency_loss = consistency and instance and len(self.image) > 0
        self.lambd = lambd
        self.gradient_reversal = GradientReversal(lambd)

    @classmethod
    def from_config(cls, cfg: CfgNode, layout: DetectorOutputSpec) -> dict[str, Any]:
        options = cfg.DA.DA_FASTER
        return {
            "layout": layout,
            "lambd": options.LAMBDA,
            "features": options.FEATURES if options.IMAGE else (),
            "instance": options.INSTANCE,
            "consistency": options.CONSISTENCY,
            "paper": cfg.DA.PAPER_DISCRIMINATORS,
        }

    def losses(self, forward_pass: ForwardPass) -> dict[str, Tensor]:
        # For L_cst each discriminator runs a second time, since that gradient is not reversed.
        losses = {}
        image_probabilities = []  # (N, domains) for each level
        domain_labels = forward_pass.domain_index
        for name, discriminator in self.image.items():
            valid_mask = forward_pass.valid(name)
            inputs, image_index = discriminator.extract_locations(
                forward_pass.features[name], valid_mask
            )
            losses[f"loss_da_image_{name}"] = compute_domain_loss(
                f"da_image_{name}",
                discriminator,
                self.gradient_reversal(inputs),
                domain_labels[image_index],
            )
            if self.has_consistency_loss:
                probabilities = discriminator(inputs).softmax(1)
                sums = probabilities.new_zeros(len(valid_mask), probabilities.shape[1])
                sums = sums.index_add(0, image_index, probabilities)
                image_probabilities.append(sums / valid_mask.sum((1, 2))[:, None])

        if self.instance is not None:
            rois = forward_pass.rois
            inputs = self.instance.prepare_inputs(rois.features)
            losses["loss_da_instance"] = compute_domain_loss(
                "da_instance",
                self.instance,
                self.gradient_reversal(inputs),
                domain_labels[rois.image],
            )
            if self.has_consistency_loss:
                image_level = torch.stack(image_probabilities)[:, rois.image]
                differences = image_level - self.instance(inputs).softmax(1)
                distance = compute_mean(differences.abs().sum(2) / 2)
                losses["loss_da_consistency"] = scale_gradient(distance, self.lambd)
        return losses
