"""The core of Detectron2's lazyconfig_train_net.py. The lines marked `da_det` differ.

Run it with Detectron2's flags and key=value overrides:

    python examples/lazy_train_net.py --config-file examples/lazy_config.py \
        train.init_checkpoint=your.pth train.max_iter=1000
"""

from detectron2.config import LazyConfig, instantiate
from detectron2.engine import SimpleTrainer, default_argument_parser, default_writers, hooks
from detectron2.utils.logger import setup_logger

import da_det  # da_det


def train(cfg, resume=False):
    model = instantiate(cfg.model).to(cfg.train.device)
    cfg.optimizer.params.model = model
    trainer = SimpleTrainer(model, instantiate(cfg.dataloader.train), instantiate(cfg.optimizer))
    output_dir = cfg.train.output_dir
    max_iter = cfg.train.max_iter
    checkpointer = da_det.Checkpointer(model, output_dir, trainer=trainer)  # da_det
    trainer.register_hooks(
        [
            da_det.MethodHook(),  # da_det
            hooks.PeriodicCheckpointer(checkpointer, **cfg.train.checkpointer),
            hooks.PeriodicWriter(default_writers(output_dir, max_iter), cfg.train.log_period),
        ]
    )
    checkpointer.resume_or_load(cfg.train.init_checkpoint, resume=resume)
    start_iter = trainer.iter + 1 if resume and checkpointer.has_checkpoint() else 0
    trainer.train(start_iter, max_iter)


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    setup_logger()
    train(LazyConfig.apply_overrides(LazyConfig.load(args.config_file), args.opts), args.resume)
