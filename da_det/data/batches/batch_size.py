"""Dividing a batch among the processes, and between the source and the targets."""

import math
from collections.abc import Sequence

from detectron2.utils import comm

from da_det.errors import SetupError


def split_batch(
    total_batch_size: int, ratio: Sequence[int], has_source: bool, has_target: bool
) -> tuple[int, int]:
    """Return the number of source and of target images in each process's batch.

    Args:
        total_batch_size: as `SOLVER.IMS_PER_BATCH`.
        ratio: as `DA.BATCH_RATIO`.
        has_source: if False, all images are from the targets.
        has_target: if False, all images are from the source.
    """
    if not (has_source and has_target):
        ratio = int(has_source), int(has_target)
    elif len(ratio) != 2 or not all(type(part) is int and part > 0 for part in ratio):
        raise SetupError(
            f"DA.BATCH_RATIO must be two positive integers, such as (1, 1); got {ratio}."
        )
    source_part, target_part = ratio
    num_parts = source_part + target_part
    world_size = comm.get_world_size()
    min_batch_size = num_parts // math.gcd(source_part, target_part) * world_size
    if total_batch_size <= 0 or total_batch_size % min_batch_size:
        raise SetupError(
            f"SOLVER.IMS_PER_BATCH is {total_batch_size}, which {world_size} process(es) cannot "
            f"split {source_part}:{target_part} between source and target. Make it a multiple of "
            f"{min_batch_size}."
        )
    batch_size = total_batch_size // world_size
    return batch_size * source_part // num_parts, batch_size * target_part // num_parts
