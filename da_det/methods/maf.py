"""Multi-adversarial Faster R-CNN."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from da_det.layers.discriminators import ImageDiscriminator, InstanceDiscriminator
from da_det.layers.reversal import GradientReversal, WeightedGradientReversal
from da_det.methods.adversarial import compute_domain_loss, select_trainable_features
from da_det.methods.base import METHODS, Method
from da_det.structures import DetectorOutputSpec, ForwardPass


@METHODS.register("maf")
class MAF(Method):
    """He and Zhang 2019, "Multi-adversarial Faster-RCNN for Unrestricted Object Detection".

    Each backbone block m has a discriminator, after a scale reduction to the last block's stride:

        L_m   = mean BCE(p_m(u, v), D)
        L_ins = mean BCE(p(features, class softmax, box deltas), D)

    The detector gets -lambda times the gradient of each L_m. From each RoI it gets
    -instance_lambda P(true domain) times the gradient of instance_weight L_ins.
    """

    needs = ("features",)

    @configurable
    def __init__(
        self,
        *,
        layout: DetectorOutputSpec,
        lambd: float = 0.1,
        blocks: Sequence[str] | None = None,
        instance: bool = True,
        instance_lambda: float = 0.3,
        instance_weight: float = 0.1,
        aggregate: bool = True,
        weighted: bool = True,
        paper: bool = False,
    ) -> None:
        """
        Args:
            layout: the detector's outputs.
            lambd: the weight of each L_m in the detector's gradient.
            blocks: the backbone blocks to align. None means the last three trainable ones.
            instance: enable L_ins.
            instance_lambda: the gradient reversal factor of L_ins.
            instance_weight: the weight of L_ins.
            aggregate: concatenate the class probabilities and box deltas to the RoI features.
            weighted: weight each RoI's reversed gradient by P(true domain).
            paper: as `DA.PAPER_DISCRIMINATORS`.
        """
        super().__init__()
        if instance:
            layout.require(["rois"], "maf's instance level", "Set DA.MAF.INSTANCE False.")
        if blocks is None:
            trainable_blocks = [name for name in layout.stages if layout.features[name].trainable]
            blocks = trainable_blocks[-3:] or layout.stages[-1:]
        feature_specs = select_trainable_features(layout, blocks, "DA.MAF.BLOCKS")
        max_stride = max((spec.stride for spec in feature_specs.values()), default=1)
        # The attribute names `image` and `instance` are state-dict keys in checkpoints.
        self.image: Any = nn.ModuleDict()
        for name, spec in feature_specs.items():
            reduction = max_stride // spec.stride
            self.image[name] = ImageDiscriminator(spec.channels, reduction, paper, layout.domains)
        self.instance: InstanceDiscriminator | None = None
        if instance:
            channels = layout.roi_channels + (layout.roi_outputs if aggregate else 0)
            self.instance = InstanceDiscriminator(channels, paper, layout.domains)
        self.aggregate = aggregate
        self.weighted = weighted
        self.image_reversal = GradientReversal(lambd)
        # The authors weight L_ins by 0.1 and give its discriminator 10 times the learning rate.
        # That is equivalent to weighting only the reversed gradient.
        reversal_class = WeightedGradientReversal if weighted else GradientReversal
        self.instance_reversal = reversal_class(instance_lambda * instance_weight)

    @classmethod
    def from_config(cls, cfg: CfgNode, layout: DetectorOutputSpec) -> dict[str, Any]:
        options = cfg.DA.MAF
        return {
            "layout": layout,
            "lambd": options.LAMBDA,
            "blocks": options.BLOCKS,
            "instance": options.INSTANCE,
            "instance_lambda": options.INSTANCE_LAMBDA,
            "instance_weight": options.INSTANCE_WEIGHT,
            "aggregate": options.AGGREGATE,
            "weighted": options.WEIGHTED,
            "paper": cfg.DA.PAPER_DISCRIMINATORS,
        }

    def losses(self, forward_pass: ForwardPass) -> dict[str, Tensor]:
        losses = {}
        for name, discriminator in self.image.items():
            # The scale reduction is part of the discriminator, so the reversal precedes it.
            feature_map = self.image_reversal(forward_pass.features[name])
            inputs, image_index = discriminator.extract_locations(
                feature_map, forward_pass.valid(name)
            )
            losses[f"loss_maf_{name}"] = compute_domain_loss(
                f"maf_{name}", discriminator, inputs, forward_pass.domain_index[image_index]
            )
        if self.instance is not None:
            losses["loss_maf_instance"] = self._compute_instance_loss(forward_pass, self.instance)
        return losses

    def _compute_instance_loss(
        self, forward_pass: ForwardPass, discriminator: InstanceDiscriminator
    ) -> Tensor:
        rois = forward_pass.rois
        domain_labels = forward_pass.domain_index[rois.image]
        roi_vectors = rois.features
        if self.aggregate:
            roi_vectors = torch.cat([roi_vectors, rois.logits.softmax(1), rois.deltas], dim=1)
        if self.weighted:
            # Under no_grad, autocast would cache copies of the weights that get no gradient.
            logits = discriminator(
                discriminator.prepare_inputs(roi_vectors.detach()), dropout=False
            )
            true_domain_probability = logits.softmax(1).gather(1, domain_labels[:, None])[:, 0]
            # With the label 1, the two-domain layer weights each row by the probability as given.
            roi_vectors = self.instance_reversal(
                roi_vectors, true_domain_probability, torch.ones_like(domain_labels)
            )
        else:
            roi_vectors = self.instance_reversal(roi_vectors)
        inputs = discriminator.prepare_inputs(roi_vectors)
        return compute_domain_loss("maf_instance", discriminator, inputs, domain_labels)
