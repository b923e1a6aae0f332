"""Runs in which only rank 1 meets an unusual condition. test_scripts.py starts this script."""

import signal

import pytest
import torch
from detectron2.engine import default_argument_parser, hooks
from detectron2.utils import comm

from da_det import METHODS, DomainAdaptiveTrainer, SetupError, SNDHook
from da_det.engine import run
from da_det.engine.candidates import ADAPTED_NAME
from da_det.engine.launch import launch
from da_det.errors import TrainingDivergedError, TrainingInterrupted


def main(args):
    rank = comm.get_local_rank()
    root = run.load_config(args.config_file).OUTPUT_DIR
    results = {"num_boxes": 0}

    def build_trainer(name, *overrides):
        cfg = run.load_config(args.config_file, ["OUTPUT_DIR", f"{root}/{name}", *overrides])
        trainer = DomainAdaptiveTrainer(cfg)
        trainer.resume_or_load()
        return trainer

    def train_weights(trainer):
        trainer.train()
        return trainer.adaptive.state_dict()

    def drop_boxes_on_rank_1(_model, inputs):
        for record in inputs[0]:
            if "instances" in record:
                if rank == 1:
                    record["instances"] = record["instances"][:0]
                results["num_boxes"] += len(record["instances"])

    def interrupt_rank_1(trainer):
        if rank == 1 and trainer.iter == 1:
            signal.raise_signal(signal.SIGTERM)

    # Rank 1 has neither annotations nor pseudo-labels. A job's pseudo-labels would be on both.
    trainer = build_trainer(
        "uneven",
        *("DA.METHODS", [name for name in METHODS if METHODS[name].job is None]),
        *("SOLVER.IMS_PER_BATCH", 8, "DA.ACCUMULATE", 2, "SOLVER.MAX_ITER", 2),
        *("DA.SELECTION.PERIOD", 1, "DA.SELECTION.VALIDATOR", "snd"),
        *("DA.MEAN_TEACHER.THRESHOLDS", (float(rank), float(rank))),
    )
    trainer.adaptive.register_forward_pre_hook(drop_boxes_on_rank_1)
    results["uneven"] = train_weights(trainer)
    scalars = trainer.storage.latest()
    results["num_pseudo_labels"] = sum(
        value for name, (value, _) in scalars.items() if name.startswith("pseudo_labels/")
    )
    results["num_fingerprints"] = len(trainer.detector.training_fingerprints)
    (store,) = (hook.store for hook in trainer._hooks if isinstance(hook, SNDHook))
    results["best"] = [store.iterations[ADAPTED_NAME], store.scores[ADAPTED_NAME].selection_score]

    results["uninterrupted"] = train_weights(build_trainer("uninterrupted"))
    trainer = build_trainer("interrupted")
    trainer.register_hooks([hooks.CallbackHook(before_step=interrupt_rank_1)])
    with pytest.raises(TrainingInterrupted):
        trainer.train()
    trainer = build_trainer("interrupted")
    assert trainer.start_iter == 2
    results["resumed"] = train_weights(trainer)

    with pytest.raises(SetupError, match="see different checkpoints"):
        build_trainer("empty" if rank == 1 else "interrupted")
    trainer = build_trainer("diverged")
    extra_loss = {"loss_extra": torch.tensor(torch.nan if rank == 1 else 0)}
    trainer.adaptive.register_forward_hook(lambda _model, _inputs, losses: losses | extra_loss)
    with pytest.raises(TrainingDivergedError, match="loss_extra is nan"):
        trainer.train()
    torch.save(results, f"{root}/rank{rank}.pth")


if __name__ == "__main__":
    launch(main, default_argument_parser().parse_args())
