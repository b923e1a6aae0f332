"""A LazyConfig for Faster R-CNN, with a custom mapper. lazy_train_net.py trains it.

The lines marked `da_det` are all that adaptation needs.
"""

import detectron2.data.transforms as T
from detectron2.config import LazyCall as L
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.data.datasets import load_coco_json
from detectron2.model_zoo import get_config
from omegaconf import OmegaConf

import da_det  # da_det

train = get_config("common/train.py").train
optimizer = get_config("common/optim.py").SGD
optimizer.lr = 0.002
model = get_config("common/models/mask_rcnn_fpn.py").model
model.roi_heads.num_classes = 3
for key in ("mask_in_features", "mask_pooler", "mask_head"):
    del model.roi_heads[key]

dataloader = OmegaConf.create()
dataloader.train = L(build_detection_train_loader)(
    dataset=L(load_coco_json)(
        json_file="data/source.json", image_root="data/source", dataset_name="source"
    ),
    mapper=L(DatasetMapper)(
        is_train=True,
        augmentations=[L(T.ResizeShortestEdge)(short_edge_length=600), L(T.RandomFlip)()],
        image_format="BGR",
    ),
    total_batch_size=4,
    num_workers=2,
)

model._target_ = da_det.DomainAdaptiveRCNN  # da_det
model.methods = [  # da_det
    L(da_det.method)(name="keep_classes"),  # da_det
    L(da_det.method)(name="rescale"),  # da_det
    L(da_det.method)(name="copy_paste"),  # da_det
    L(da_det.method)(name="restyle"),  # da_det
    L(da_det.method)(name="mean_teacher", run_steps="${train.max_iter}"),  # da_det
]
dataloader.train._target_ = da_det.domain_train_loader  # da_det
dataloader.train.target = ["data/new_site"]  # da_det
