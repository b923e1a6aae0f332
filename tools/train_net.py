#!/usr/bin/env python
"""Train or evaluate a domain-adaptive detector. The flags are those of Detectron2's own script."""

import gc
from argparse import Namespace

from detectron2.engine import default_argument_parser

from da_det.engine import run
from da_det.engine.launch import launch


def main(args: Namespace) -> None:
    cfg = run.load_config(args.config_file, args.opts)
    run.set_up(cfg, args)
    if args.eval_only:
        run.test(cfg, resume=args.resume)
    else:
        run.train(cfg, resume=args.resume)


if __name__ == "__main__":
    gc.freeze()  # the garbage collector need not scan the imported modules again
    launch(main, default_argument_parser().parse_args())
