"""The libraries that Detectron2 imports for some settings, but does not install."""

from collections.abc import Iterable
from importlib.util import find_spec

from detectron2.config import CfgNode

from da_det.errors import SetupError
from da_det.structures import Record


def check_required_libraries(cfg: CfgNode, source: Iterable[Record]) -> None:
    """Raise before the first step what would otherwise be an `ImportError` during one."""
    if cfg.VIS_PERIOD > 0 and not find_spec("cv2"):
        raise SetupError(
            "VIS_PERIOD needs OpenCV. Run `pip install opencv-python-headless`, or set "
            "VIS_PERIOD 0."
        )
    masks = (box.get("segmentation") for x in source for box in x.get("annotations", ()))
    crops_masks = cfg.INPUT.CROP.ENABLED and cfg.MODEL.MASK_ON
    if crops_masks and not find_spec("shapely") and any(isinstance(x, list) for x in masks):
        raise SetupError(
            "INPUT.CROP needs shapely to crop the masks' polygons. Run `pip install shapely`, or "
            "set INPUT.CROP.ENABLED False."
        )
