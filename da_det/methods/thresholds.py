"""Adaptive score thresholds for pseudo-labels."""

import torch
import torch.distributed as dist
from detectron2.structures import Instances
from torch import Tensor, nn

from da_det.utils.device import copy_to_device

_DECAY = 0.99  # of the running sums, per update


class AdaptiveThresholds(nn.Module):
    """For each domain and class, the mean score that the teacher gives to true objects.

    If a score s is the probability that a detection is correct, that mean is sum(s^2) / sum(s) over
    recent detections. A weak class thus gets a low threshold, without labels or a class prior.
    """

    sums: Tensor  # (2, num_domains, num_classes): sum(s) and sum(s^2). A checkpoint key.

    def __init__(self, num_domains: int, num_classes: int, bounds: tuple[float, float]) -> None:
        """
        Args:
            num_domains: the number of domains with separate thresholds.
            num_classes: the number of foreground classes.
            bounds: the minimum and the maximum threshold.
        """
        super().__init__()
        self.bounds = bounds
        self.register_buffer("sums", torch.zeros(2, num_domains, num_classes))

    def forward(self, detections: list[Instances], domain_index: Tensor) -> Tensor:
        """Update the sums over all processes, and return (num_domains, num_classes) thresholds.

        Args:
            detections: the teacher's detections in N images, on the CPU.
            domain_index: (N,), the domain of each image.
        """
        batch_sums = torch.zeros(self.sums.shape)
        for instances, domain in zip(detections, domain_index.tolist(), strict=True):
            score_powers = torch.stack([instances.scores, instances.scores.square()])
            batch_sums[:, domain].index_add_(1, instances.pred_classes, score_powers)
        batch_sums = copy_to_device(batch_sums, self.sums.device)
        if dist.is_initialized():
            dist.all_reduce(batch_sums)
        self.sums.mul_(_DECAY).add_(batch_sums)
        return (self.sums[1] / self.sums[0].clamp(min=1e-6)).clamp(*self.bounds)
