"""An exponential moving average (EMA) of a detector."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from da_det.detectors import Detector
from da_det.utils.weak_reference import WeakReference


class _TensorLocation(NamedTuple):
    """A parameter or buffer, as an attribute of a submodule of the average and of the student."""

    average_module: nn.Module
    student_module: WeakReference[nn.Module]  # weak, since the student owns the average
    name: str


class EMA(nn.Module):
    """Holds a frozen copy of a detector.

    The state-dict key of the model's "a.b" is "detector/a/b". Detectron2 matches ImageNet weights
    to keys by suffix, and would otherwise find two keys for each weight.
    """

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector.make_frozen_copy()
        self.model = self.detector.model
        self._locations: list[_TensorLocation] = []
        self.register_state_dict_post_hook(_encode_keys)
        self.register_load_state_dict_pre_hook(_decode_keys)

    def train(self, mode: bool = True) -> "EMA":
        """Stay in evaluation mode."""
        return self

    @torch.no_grad()
    def update(self, student: nn.Module, rate: float) -> None:
        """Compute `average += rate * (student - average)`, and copy integer buffers.

        Args:
            student: the model that was copied. It must be the same in every call.
            rate: 1 minus the decay.
        """
        if not self._locations:  # cached, since the lookup takes longer than a GPU's update
            self._locations = _find_tensor_locations(self.model, student)
        average_tensors = []
        student_tensors = []
        for average_module, student_module, name in self._locations:
            average = getattr(average_module, name)
            current = getattr(student_module.get_referent(), name)
            if average.is_floating_point():
                average_tensors.append(average)
                student_tensors.append(current)
            else:
                average.copy_(current)
        torch._foreach_lerp_(average_tensors, student_tensors, rate)


def _find_tensor_locations(average: nn.Module, student: nn.Module) -> list[_TensorLocation]:
    """List each parameter and persistent buffer of `average`. Tied weights are listed once."""
    state_dict = average.state_dict()
    keys = [key for key, _ in average.named_parameters()]
    keys += [key for key, _ in average.named_buffers() if key in state_dict]
    locations = []
    for key in keys:
        path, _, name = key.rpartition(".")
        student_module = WeakReference(student.get_submodule(path))
        locations.append(_TensorLocation(average.get_submodule(path), student_module, name))
    return locations


def create_ema_on_load(method: nn.Module, attribute: str) -> None:
    """Make loading a checkpoint create an EMA, as `prepare` does, if the checkpoint has one.

    The copy is not made earlier, since a script may modify the model after building it.

    Args:
        method: the `Method` that owns the EMA.
        attribute: the name under which `method` holds it.
    """
    method.register_load_state_dict_pre_hook(partial(_create_ema, attribute))


def _create_ema(
    attribute: str, method: Any, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    if any(key.startswith(f"{prefix}{attribute}.") for key in state):
        setattr(method, attribute, EMA(method.detector))


def _encode_keys(_module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _rename_keys(state, f"{prefix}model.", f"{prefix}detector/")


def _decode_keys(_module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _rename_keys(state, f"{prefix}detector/", f"{prefix}model.")


def _rename_keys(state: dict[str, Tensor], old_prefix: str, new_prefix: str) -> None:
    """Replace a prefix in place. The last character of each prefix is its path separator."""
    for key in [key for key in state if key.startswith(old_prefix)]:
        path = key.removeprefix(old_prefix).replace(old_prefix[-1], new_prefix[-1])
        state[new_prefix + path] = state.pop(key)
