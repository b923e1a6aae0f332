"""Soft Neighborhood Density."""

import torch
import torch.nn.functional as F
from torch import Tensor

from da_det.selection.outputs import TargetOutputs
from da_det.selection.validators.registry import VALIDATORS, requires_outputs

_BLOCK_ELEMENTS = 2**20  # similarities held at a time: 4 MB, which stays in a CPU's cache


@torch.no_grad()
def soft_neighborhood_density(probabilities: Tensor, temperature: float = 0.05) -> float:
    """Return the SND of Saito et al. 2021, "Tune it the Right Way", in O(N) memory.

    With f_i the L2-normalised row i, and j != i throughout:

        P_ij = softmax_j(<f_i, f_j> / temperature)
        SND  = -(1/N) sum_ij P_ij ln P_ij

    Any constant output reaches the maximum, ln(N - 1). Fewer than two rows give 0.

    Args:
        probabilities: (N, classes) softmax outputs.
        temperature: of the softmax over similarities.
    """
    rows = F.normalize(torch.as_tensor(probabilities).float(), dim=1)
    num_rows = len(rows)
    if num_rows < 2:
        return 0.0
    columns = (rows / temperature).T.contiguous()
    total_entropy = rows.new_zeros((), dtype=torch.float64)
    block_size = min(max(_BLOCK_ELEMENTS // num_rows, 1), num_rows)
    # The buffers are reused, since page faults in new memory can double the time.
    logit_buffer = rows.new_empty(block_size, num_rows)
    weight_buffer = rows.new_empty(block_size, num_rows)
    for start in range(0, num_rows, block_size):
        block = rows[start : start + block_size]
        logits = torch.mm(block, columns, out=logit_buffer[: len(block)])
        logits.diagonal(start).fill_(-1e30)  # finite, so that 0 * logit is 0
        logits -= logits.amax(1, keepdim=True)
        weights = torch.exp(logits, out=weight_buffer[: len(block)])
        normalizers = weights.sum(1)
        total_entropy += (normalizers.log() - weights.mul_(logits).sum(1) / normalizers).sum()
    return total_entropy.item() / num_rows


@VALIDATORS.register("snd")
@requires_outputs("rois")
def score_snd(outputs: TargetOutputs) -> float:
    """Return the published SND of `outputs.probabilities`."""
    return soft_neighborhood_density(outputs.probabilities)
