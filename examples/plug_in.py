"""A typical `DefaultTrainer` script, with custom augmentations and a custom box head.

The four lines marked `da_det` are all that adaptation needs. Run it with Detectron2's flags, and
name the unlabelled images in the config or on the command line:

    python examples/plug_in.py --config-file your.yaml DATASETS.TARGET "['new_site/']"
"""

import detectron2.data.transforms as T
from detectron2.config import get_cfg
from detectron2.data import DatasetMapper
from detectron2.engine import default_argument_parser, default_setup
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from torch import nn

import da_det  # da_det


@ROI_BOX_HEAD_REGISTRY.register()
class MyBoxHead(nn.Module):
    def __init__(self, cfg, shape):
        super().__init__()
        self.mix = nn.Linear(shape.channels * shape.height * shape.width, 96)
        self.output_shape = ShapeSpec(channels=96)

    def forward(self, x):
        return self.mix(x.view(len(x), self.mix.in_features)).tanh()


class Trainer(da_det.DomainAdaptiveTrainer):  # da_det, instead of DefaultTrainer
    @classmethod
    def build_train_loader(cls, cfg):
        resize = T.ResizeShortestEdge(cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN, "choice")
        augmentations = [resize, T.RandomFlip(), T.RandomBrightness(0.8, 1.2)]
        mapper = DatasetMapper(cfg, is_train=True, augmentations=augmentations)
        return da_det.build_domain_train_loader(cfg, mapper=mapper)  # da_det


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    cfg = get_cfg()
    da_det.add_da_config(cfg)  # da_det
    cfg.merge_from_file(args.config_file)
    cfg.merge_from_list(args.opts)
    cfg.MODEL.ROI_BOX_HEAD.NAME = "MyBoxHead"
    default_setup(cfg, args)
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    trainer.train()
