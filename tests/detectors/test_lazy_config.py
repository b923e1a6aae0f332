import pytest
import torch
from detectron2.config import LazyConfig
from families import MODEL_ZOO
from PIL import Image

from da_det import SetupError
from da_det.detectors import build_mapper, get_detector_class
from da_det.engine.run import load_config

pytestmark = pytest.mark.filterwarnings("ignore:pkg_resources")
MASK_RCNN = MODEL_ZOO / "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py"
FCOS = MODEL_ZOO / "COCO-Detection/fcos_R_50_FPN_1x.py"


@pytest.mark.parametrize(("path", "has_masks"), [(FCOS, False), (MASK_RCNN, True)])
def test_a_lazy_configs_settings_become_config_keys(path, has_masks):
    cfg = load_config(path)
    assert cfg.MODEL.ROI_HEADS.NUM_CLASSES == 80
    assert has_masks == cfg.MODEL.MASK_ON
    assert cfg.INPUT.MIN_SIZE_TEST == 800
    assert LazyConfig.load(str(path)).optimizer.lr == cfg.SOLVER.BASE_LR
    assert cfg.DATASETS.TRAIN == ("coco_2017_train",)


def test_config_keys_apply_to_the_model_and_its_mappers():
    overrides = ["MODEL.MASK_ON", False, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.9]
    overrides += ["INPUT.MIN_SIZE_TRAIN", [40], "MODEL.ROI_HEADS.NUM_CLASSES", 2]
    cfg = load_config(MASK_RCNN, overrides)
    with torch.device("meta"):
        roi_heads = get_detector_class(cfg).build(cfg).roi_heads
    assert not roi_heads.mask_on
    assert roi_heads.box_predictor.test_score_thresh == 0.9
    assert roi_heads.num_classes == 2
    mapper = build_mapper(cfg, is_train=True).mapper
    assert not mapper.use_instance_mask
    assert mapper.augmentations.augs[0].short_edge_length == (40, 40)


def test_large_scale_jitter_crops_polygon_masks(tmp_path):
    path = tmp_path / "image.png"
    Image.new("RGB", (64, 64)).save(path)
    annotation = {"bbox": [0, 0, 64, 64], "bbox_mode": 0, "category_id": 0}
    annotation["segmentation"] = [[0, 0, 64, 0, 64, 64, 0, 64]]
    cfg = load_config(MODEL_ZOO / "new_baselines/mask_rcnn_R_50_FPN_100ep_LSJ.py")
    record = {"file_name": str(path), "height": 64, "width": 64, "annotations": [annotation]}
    instances = build_mapper(cfg, is_train=True)(record)["instances"]
    assert instances.image_size == (1024, 1024)
    assert instances.gt_masks.area().tolist() == pytest.approx(instances.gt_boxes.area().tolist())
    assert len(instances) == 1


def test_a_yaml_file_cannot_execute_a_lazy_config_that_the_user_has_not_named(tmp_path):
    marker = tmp_path / "executed"
    code_path = tmp_path / "untrusted.py"
    code_path.write_text(f"open({str(marker)!r}, 'w').close()\nmodel = dict(num_classes=2)\n")
    config_path = tmp_path / "config.yaml"
    config_path.write_text("DA: {DETECTOR: lazy_config, DEFINITION: untrusted.py}")
    with pytest.raises(SetupError, match=r"add the .* DA\.DEFINITION"):
        load_config(config_path)
    assert not marker.exists()
    load_config(config_path, ["DA.DEFINITION", str(code_path)])
    assert load_config(config_path).MODEL.ROI_HEADS.NUM_CLASSES == 2
