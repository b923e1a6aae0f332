#!/usr/bin/env python
"""Count the operator calls and host-device synchronisations of an R50-FPN step, without a GPU.

Every tensor is on the CPU. Those that would stay on the host in a GPU run get `on_host = True`.
"""

import argparse
import inspect
import logging
import os
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import steps
import torch
import torch.nn.functional as F
from steps import STOCK
from tabulate import tabulate
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.ops import boxes as box_ops

from da_det.structures import Batch
from da_det.utils import device as device_utils

_HOST = torch.device("cpu", 0)  # the `.device` of a tensor that would stay on the host
_VALUE_READS = {"_local_scalar_dense", "is_nonzero", "equal"}
_DYNAMIC_SHAPE_OPS = {"nonzero", "masked_select", "_unique2", "unique_dim", "bincount", "nms"}
_INDEXING_OPS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_OPS = {"_unsafe_view", "lift_fresh", "_record_function_enter_new", "_record_function_exit"}
_COPY_FUNCTIONS = {"to", "tolist", "numpy", "cpu", "tensor", "as_tensor", "new_tensor"}


@contextmanager
def force_gpu_paths() -> Iterator[None]:
    """Make da_det and torchvision take their GPU code paths on the CPU."""

    def conv_add_relu(x: Tensor, weight: Tensor, shortcut: Any, alpha: float, *rest: Any) -> Tensor:
        return (F.conv2d(x, weight, *rest) + alpha * shortcut).relu()

    def conv_relu(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        return conv_add_relu(x, weight, 0, 0, *rest)

    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_convolution_add_relu", conv_add_relu, "CPU")
    library.impl("cudnn_convolution_relu", conv_relu, "CPU")
    try:
        with (
            mock.patch.object(device_utils, "GPU_TYPES", {"cuda", "cpu"}),
            mock.patch.object(box_ops, "batched_nms", box_ops._batched_nms_coordinate_trick),
        ):
            yield
    finally:
        library._destroy()


class CallCounter(TorchDispatchMode):
    """Counts operator calls, forward and backward, by the source line that makes them.

    A tensor is on the host if it was created without a device, or only from such tensors.
    """

    def __init__(self) -> None:
        super().__init__()
        self.device_calls: Counter[str] = Counter()
        self.host_calls: Counter[str] = Counter()
        self.view_calls: Counter[str] = Counter()
        self.synchronizations: Counter[str] = Counter()
        self.mixed_device_calls: Counter[str] = Counter()  # these would raise an error on a GPU
        self.creates_on_host = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        result = func(*args, **kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_factory = not inputs or (name == "lift_fresh" and not hasattr(inputs[0], "on_host"))
        on_host = self.creates_on_host if is_factory else all(map(_is_on_host, inputs))
        for output in tree_leaves(result):
            if isinstance(output, Tensor):
                output.on_host = on_host  # type: ignore[attr-defined]

        line = _find_calling_line()
        if func.is_view or name in _NO_OPS:
            self.view_calls[line] += 1
        elif on_host:
            self.host_calls[line] += 1
        else:
            self.device_calls[line] += 1
        may_mix_devices = name == "copy_" or (name in _INDEXING_OPS and not _is_on_host(args[0]))
        locations = {_is_on_host(tensor) for tensor in inputs if tensor.dim()}
        if len(locations) > 1 and not may_mix_devices:
            self.mixed_device_calls[line] += 1
        if not on_host and _synchronizes(name, args, kwargs):
            self.synchronizations[line] += 1
        return result


class _TransferCounter(TorchFunctionMode):
    """Counts the copies between host and GPU, which on a CPU reach no operator."""

    def __init__(self, counter: CallCounter) -> None:
        super().__init__()
        self.counter = counter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        if func == Tensor.device.__get__:
            return _HOST if _is_on_host(args[0]) else func(*args)
        destination = kwargs.get("device")
        is_factory = not any(isinstance(leaf, Tensor) for leaf in tree_leaves(args))
        if name == "to" and len(args) > 1 and not isinstance(args[1], torch.dtype):
            destination = args[1]
        elif name == "new_tensor":
            destination = args[0]
            is_factory = True
        elif name in ("tolist", "numpy", "cpu") or (is_factory and destination is None):
            destination = _HOST
        elif name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            if any(isinstance(index, list) for index in indices):  # it is copied to the device
                destination = args[0]
                if not _is_on_host(destination):
                    self.counter.synchronizations[_find_calling_line()] += 1
        if destination is None:
            return func(*args, **kwargs)

        if isinstance(destination, Tensor):
            on_host = _is_on_host(destination)
        else:
            on_host = destination in (_HOST, "cpu")
        if kwargs.get("device") == _HOST:  # PyTorch would copy to a device with another index
            kwargs["device"] = "cpu"
        self.counter.creates_on_host = on_host
        result = func(*args, **kwargs)
        self.counter.creates_on_host = False
        if name in _COPY_FUNCTIONS and on_host != (is_factory or _is_on_host(args[0])):
            self.counter.device_calls[_find_calling_line()] += 1
            if not kwargs.get("non_blocking"):
                self.counter.synchronizations[_find_calling_line()] += 1
            if result is args[0]:
                result = result.view_as(result)
        if isinstance(result, Tensor):
            result.on_host = on_host  # type: ignore[attr-defined]
        return result


@contextmanager
def count_calls() -> Iterator[CallCounter]:
    """Yield a counter of the calls in the context, with the GPU code paths forced."""
    counter = CallCounter()
    with force_gpu_paths(), _TransferCounter(counter), counter:
        yield counter


def mark_as_host(batch: Batch) -> Batch:
    """Mark the tensors of `batch` as being on the host, as a loader's are, and return it."""
    for record in batch:
        fields = record["instances"].get_fields().values() if "instances" in record else ()
        for value in (record["image"], *fields):
            getattr(value, "tensor", value).on_host = True
    return batch


def count_step_calls(method: str, batch_size: int, height: int = 160) -> CallCounter:
    """Count the second step of `method`, under autocast and with `DA.SPEEDUPS`.

    The model has few channels, and as many layers and RoIs as at full size.
    """
    options = ["MODEL.WEIGHTS", "weights.pth", "SOLVER.IMS_PER_BATCH", batch_size]
    options += ["MODEL.DEVICE", "cpu", "SOLVER.AMP.ENABLED", False, "DA.BFLOAT16", False]
    options += ["DA.MEAN_TEACHER.THRESHOLDS", (0.2, 0.8)]  # which random weights reach
    options += steps.NARROW_OVERRIDES
    steps.write_random_weights(steps.build_config(steps.R50_FPN, STOCK, *options))
    cfg = steps.build_config(steps.R50_FPN, method, *options)
    batches = [mark_as_host(batch) for batch in steps.generate_batches(cfg, [height], 1)]
    trainer = steps.build_in_memory_trainer(cfg, batches)
    for group in trainer.optimizer.param_groups:
        group["foreach"] = True  # as PyTorch chooses on a GPU
    trainer.model.forward = torch.autocast("cpu", torch.bfloat16)(trainer.model.forward)
    run_step = steps.make_step_function(trainer)
    for _ in range(2):
        with count_calls() as counter:
            run_step()
    return counter


def _is_on_host(tensor: Tensor) -> bool:
    return getattr(tensor, "on_host", False)


def _synchronizes(name: str, args: Any, kwargs: Any) -> bool:
    """Return whether the operator `name` would make the host wait for a GPU."""
    if name in _INDEXING_OPS:
        indices = [index for index in args[1] if index is not None]
        masks = [index for index in indices if index.dtype == torch.bool]
        if name != "index" and len(masks) == len(indices) == args[2].numel() == 1:
            return False  # it becomes masked_fill
        return bool(masks) or any(map(_is_on_host, indices))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _VALUE_READS | _DYNAMIC_SHAPE_OPS


def _find_calling_line() -> str:
    """Return "file:line" of the innermost frame in da_det or Detectron2."""
    for frame, line_number in traceback.walk_stack(inspect.currentframe()):
        path = Path(frame.f_code.co_filename)
        if {"da_det", "detectron2"} & set(path.parts[-4:-1]) and path.name != "calls.py":
            return f"{path.name}:{line_number}"
    return ""


def main(batch_size: int, num_lines: int) -> None:
    rows = []
    for method in (STOCK, "da_faster", "default"):
        counter = count_step_calls(method, batch_size)
        columns = {
            "synchronisations": counter.synchronizations,
            "calls on the GPU": counter.device_calls,
            "on the host": counter.host_calls,
            "views": counter.view_calls,
        }
        rows.append({"step": method} | {name: counts.total() for name, counts in columns.items()})
        if num_lines:
            for name, counts in columns.items():
                print(f"{method}, {name}: {counts.most_common(num_lines)}\n")
    print(tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=4, help="per step")
    parser.add_argument("--lines", type=int, default=0, help="list this many top source lines")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        main(args.images, args.lines)
