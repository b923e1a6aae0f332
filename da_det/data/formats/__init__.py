"""One reader per file format. Each module here is imported, and registers its own format."""

import importlib
import pkgutil

from da_det.data.reading.records import XYWH, XYXY, Dataset, get_box_corners

__all__ = ["XYWH", "XYXY", "Dataset", "get_box_corners"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
