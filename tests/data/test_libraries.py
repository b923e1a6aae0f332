import sys

import pytest
from helpers import make_tiny_config

from da_det import SetupError
from da_det.data.libraries import check_required_libraries

POLYGONS = [{"annotations": [{"segmentation": [[0, 0, 4, 0, 4, 4]]}]}]
RUNS = [{"annotations": [{"segmentation": {"size": [1, 1], "counts": b"01"}}]}]


def test_a_setting_whose_library_is_missing_is_refused_with_the_remedy(monkeypatch):
    for library in ("cv2", "shapely"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(SetupError, match="pip install opencv"):
        check_required_libraries(make_tiny_config("fpn", "VIS_PERIOD", 5), [])
    crop = "INPUT.CROP.ENABLED", True
    with pytest.raises(SetupError, match="pip install shapely"):
        check_required_libraries(make_tiny_config("mask", *crop), POLYGONS)
    check_required_libraries(make_tiny_config("mask", *crop), RUNS)
    check_required_libraries(make_tiny_config("fpn", *crop), POLYGONS)
    check_required_libraries(make_tiny_config("mask"), POLYGONS)
