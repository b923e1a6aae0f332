"""A training loop without any trainer, with a custom mapper.

The lines marked `da_det` are all that adaptation needs:

    python examples/plain_loop.py --config-file your.yaml DATASETS.TARGET "['new_site/']"
"""

import detectron2.data.transforms as T
from detectron2.config import get_cfg
from detectron2.data import DatasetMapper
from detectron2.engine import default_argument_parser
from detectron2.modeling import build_model
from detectron2.solver import build_lr_scheduler, build_optimizer
from detectron2.utils.events import EventStorage

import da_det  # da_det

args = default_argument_parser().parse_args()
cfg = get_cfg()
da_det.add_da_config(cfg)  # da_det
cfg.merge_from_file(args.config_file)
cfg.merge_from_list(args.opts)
cfg.MODEL.META_ARCHITECTURE = "DomainAdaptiveRCNN"  # da_det

resize = T.ResizeShortestEdge(cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN, "choice")
mapper = DatasetMapper(cfg, is_train=True, augmentations=[resize, T.RandomContrast(0.8, 1.2)])
loader = da_det.build_domain_train_loader(cfg, mapper=mapper)  # da_det
model = build_model(cfg)
optimizer = build_optimizer(cfg, model)
scheduler = build_lr_scheduler(cfg, optimizer)
checkpointer = da_det.Checkpointer(model, cfg.OUTPUT_DIR)  # da_det
checkpointer.load(cfg.MODEL.WEIGHTS)
model.prepare(da_det.take_survey(model, loader))  # da_det

with EventStorage() as storage:
    for step, batch in zip(range(cfg.SOLVER.MAX_ITER), loader, strict=False):
        storage.iter = step
        losses = model(batch)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        model.after_step()  # da_det
        scheduler.step()
        if step % 20 == 0:
            print(step, {name: round(loss.item(), 3) for name, loss in losses.items()})
checkpointer.save("model_final")
