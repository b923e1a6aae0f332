"""The `Detector` interface and its families: the only code that knows a model's internals.

Every module of this package is imported here, so a new family registers itself from one new file.
"""

import importlib
import pkgutil

from da_det.detectors.interface import Detector, resolve_speedups
from da_det.detectors.registry import (
    DETECTORS,
    build_mapper,
    find_checkpoint_family,
    get_detector,
    get_detector_class,
)

__all__ = [
    "DETECTORS",
    "Detector",
    "build_mapper",
    "find_checkpoint_family",
    "get_detector",
    "get_detector_class",
    "resolve_speedups",
]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
