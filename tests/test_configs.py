import gc

import pytest
import torch
from helpers import ROOT

from da_det import DomainAdaptiveTrainer
from da_det.engine.run import load_config

CONFIGS = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("configs/**/*.yaml"))
# These differ from Foggy Cityscapes' only in their data, which tests/data/test_formats.py reads.
CONFIGS = [name for name in CONFIGS if not name.startswith(("configs/sim10k", "configs/kitti"))]
IMAGE, INSTANCE, CONSISTENCY = "loss_da_image_vgg5", "loss_da_instance", "loss_da_consistency"
VGG_LOSSES = {
    "source_only": set(),
    "oracle": set(),
    "image": {IMAGE},
    "instance": {INSTANCE},
    "image_instance": {IMAGE, INSTANCE},
    "da_faster": {IMAGE, INSTANCE, CONSISTENCY},
    "maf": {"loss_maf_vgg3", "loss_maf_vgg4", "loss_maf_vgg5", "loss_maf_instance"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_packaged_config_runs_a_training_step(name, cityscapes, shapes, tmp_path, storage):
    gc.collect()  # Free the previous case's model, which may be large.
    overrides = ["MODEL.WEIGHTS", "", "MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", 0]
    overrides += ["INPUT.MIN_SIZE_TRAIN", [48], "OUTPUT_DIR", str(tmp_path)]
    overrides += ["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 8, "DA.ROIS_PER_IMAGE", 8]
    overrides += ["DA.MEAN_TEACHER.BURN_IN", 0.0, "MODEL.RPN.POST_NMS_TOPK_TEST", 16]
    if "foggy_cityscapes" not in name:
        overrides += ["DATASETS.TRAIN", [shapes.source], "DATASETS.TARGET", [shapes.target]]
        overrides += ["MODEL.ROI_HEADS.NUM_CLASSES", 3]
    trainer = DomainAdaptiveTrainer(load_config(ROOT / name, overrides))
    weight = trainer.model.roi_heads.box_predictor.cls_score.weight
    initial_weight = weight.clone()
    trainer.model.prepare()
    trainer.run_step()
    assert weight.isfinite().all()
    assert not torch.equal(weight, initial_weight)
    if "/vgg16_" in name:
        losses = {key for key in storage.latest() if key.startswith(("loss_da", "loss_maf"))}
        assert losses == VGG_LOSSES[name.partition("/vgg16_")[2].removesuffix(".yaml")]
