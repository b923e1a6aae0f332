"""Wrapping a model for training in several processes."""

from inspect import signature

from detectron2.engine import create_ddp_model
from detectron2.utils import comm
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from da_det.errors import SetupError


def wrap_in_ddp(model: nn.Module, has_unused_parameters: bool) -> nn.Module:
    """Return `model` in a DistributedDataParallel, if there are several processes."""
    is_on_cpu = next(model.parameters()).is_cpu
    has_sync_bn = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    if has_sync_bn and is_on_cpu and comm.get_world_size() > 1:
        raise SetupError(
            "SyncBN cannot synchronise processes on a CPU. Use one process, or set NORM to BN."
        )
    options = {
        "device_ids": None,  # the model moves its inputs itself
        "find_unused_parameters": has_unused_parameters,
    }
    if "forward_sync_buffers" in signature(DistributedDataParallel).parameters:
        options["forward_sync_buffers"] = False
    else:  # its name in older versions of PyTorch
        options["broadcast_buffers"] = False
    return create_ddp_model(model, **options)
