"""Temporary changes to the attributes of a model's modules."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn


@contextmanager
def override_attributes(objects: Sequence[Any], **values: Any) -> Iterator[None]:
    """Set the attributes in `values` on all `objects`, and restore them on exit."""
    with ExitStack() as stack:
        for instance in objects:
            for name, value in values.items():
                stack.callback(setattr, instance, name, getattr(instance, name, value))
                setattr(instance, name, value)
        yield


def use_running_statistics(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context manager in which the batch norm layers of `model` are in evaluation mode.

    The statistics of a few strongly augmented images are noisy, and are those of neither domain.
    """
    layers = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    return override_attributes(layers, training=False)
