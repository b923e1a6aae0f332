"""Transfers between the host and a GPU that avoid host-device synchronisation.

The host queues a GPU's kernels and runs ahead of it. Reading a value, or creating a tensor whose
shape depends on values, blocks the host until the queue is empty, after which the GPU is idle.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor

GPU_TYPES = {"cuda"}
"""The device types that take the GPU code paths. Tests and benchmarks add "cpu"."""

_DEFERRED_SCALARS: ContextVar[dict[str, Tensor] | None] = ContextVar("scalars", default=None)


def is_on_gpu(tensor: Tensor) -> bool:
    """Return whether `tensor` takes the GPU code paths, none of which can be traced."""
    return tensor.device.type in GPU_TYPES and not torch.jit.is_tracing()


def copy_to_device(values: Any, device: torch.device) -> Tensor:
    """Return `torch.as_tensor(values)` on `device`, without synchronisation."""
    return torch.as_tensor(values).to(device, non_blocking=device.type in GPU_TYPES)


def copy_instances_to_device(instances: Instances, device: torch.device) -> Instances:
    """Return `instances.to(device)`, without synchronisation for boxes and tensors."""
    result = Instances(instances.image_size)
    for name, value in instances.get_fields().items():
        if type(value) is Boxes:
            value = Boxes(copy_to_device(value.tensor, device))
        elif isinstance(value, Tensor):
            value = copy_to_device(value, device)
        result.set(name, value)
    return result.to(device)


@lru_cache(256)
def get_constant_tensor(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return a cached tensor of `values` on `device`. The caller must not modify it."""
    with torch.inference_mode(False):
        return copy_to_device(values, device)


def log_scalars(scalars: dict[str, Tensor]) -> None:
    """Log the 0-d tensors in `scalars`, or collect them inside `defer_scalar_logging`."""
    deferred_scalars = _DEFERRED_SCALARS.get()
    if deferred_scalars is None:
        put_scalars({name: value.item() for name, value in scalars.items()})
    else:
        prefix = get_event_storage()._current_prefix
        deferred_scalars.update({prefix + name: value for name, value in scalars.items()})


def put_scalars(scalars: dict[str, float]) -> None:
    """Put the `scalars` that are not NaN into the current event storage."""
    numbers = {name: value for name, value in scalars.items() if not math.isnan(value)}
    get_event_storage().put_scalars(**numbers)


@contextmanager
def defer_scalar_logging() -> Iterator[dict[str, Tensor]]:
    """Yield a dict that collects the arguments of `log_scalars`, to be read in one transfer."""
    deferred_scalars: dict[str, Tensor] = {}
    token = _DEFERRED_SCALARS.set(deferred_scalars)
    try:
        yield deferred_scalars
    finally:
        _DEFERRED_SCALARS.reset(token)
