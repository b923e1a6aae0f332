"""Training steps of da_det and of unmodified ("stock") Detectron2, for the speed benchmarks."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.engine import AMPTrainer, SimpleTrainer
from detectron2.modeling import build_model
from detectron2.solver import build_lr_scheduler, build_optimizer
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from torch import nn

from da_det import DomainAdaptiveTrainer
from da_det.config import override_config
from da_det.data.images.synthetic import write_shapes
from da_det.detectors.optimized.speedups import replace_modules
from da_det.engine.run import load_config
from da_det.structures import Batch, Record

ROOT = Path(__file__).resolve().parents[1]
STOCK = "stock"
HAS_GPU = torch.cuda.is_available()
R50_FPN = ROOT / "configs" / "base_r50_fpn.yaml"
NARROW_OVERRIDES = [
    *("MODEL.RESNETS.STEM_OUT_CHANNELS", 4, "MODEL.RESNETS.RES2_OUT_CHANNELS", 16),
    *("MODEL.RESNETS.WIDTH_PER_GROUP", 4, "MODEL.FPN.OUT_CHANNELS", 4),
    *("MODEL.ROI_BOX_HEAD.FC_DIM", 16),
]
"""As many layers as the R50-FPN has, with few channels."""


def build_config(path: Path, method: str, *overrides: Any) -> CfgNode:
    """Return the config of a benchmark case, with AMP if there is a GPU.

    Args:
        path: the base config.
        method: STOCK, "default" or "" for the default methods, or the name of one method.
        overrides: KEY VALUE pairs.
    """
    settings: dict[str, Any] = {
        "MODEL.META_ARCHITECTURE": "GeneralizedRCNN" if method == STOCK else "DomainAdaptiveRCNN",
        "MODEL.ROI_HEADS.NUM_CLASSES": 3,
        "MODEL.DEVICE": "cuda" if HAS_GPU else "cpu",
        "SOLVER.AMP.ENABLED": HAS_GPU,
        "SEED": 0,
        "OUTPUT_DIR": tempfile.mkdtemp(dir="."),
        "DA.MEAN_TEACHER.BURN_IN": 0.0,  # a step of the burn-in costs half as much
    }
    if method not in (STOCK, "default", ""):
        settings["DA.METHODS"] = [method]
    pairs = [item for pair in settings.items() for item in pair]
    return load_config(path, [*pairs, *overrides])


def write_random_weights(cfg: CfgNode) -> None:
    """Write `cfg.MODEL.WEIGHTS`, with each residual branch scaled down as in a trained model."""
    torch.manual_seed(0)
    weights = build_model(override_config(cfg, {"MODEL.DEVICE": "cpu"})).state_dict()
    for name, value in weights.items():
        if name.endswith("conv3.norm.weight"):
            value.fill_(0.2)
    torch.save({"model": weights}, cfg.MODEL.WEIGHTS)


def build_stock_trainer(cfg: CfgNode, loader: Iterable[Batch]) -> SimpleTrainer:
    """Return Detectron2's own trainer of `cfg` on `loader`, with the weights loaded."""
    model = build_model(cfg)
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    optimizer = build_optimizer(cfg, model)
    build_lr_scheduler(cfg, optimizer)  # it applies the warm-up factor, as da_det's trainer does
    trainer_class = AMPTrainer if cfg.SOLVER.AMP.ENABLED else SimpleTrainer
    return trainer_class(model, loader, optimizer)


def build_adaptive_trainer(cfg: CfgNode, trainer_class: type = DomainAdaptiveTrainer) -> Any:
    """Return a `trainer_class` of `cfg` that is ready for `run_step`, without a survey."""
    trainer = trainer_class(cfg)
    trainer.resume_or_load(resume=False)
    trainer.adaptive.prepare()
    return trainer


def make_step_function(trainer: Any) -> Callable[[], None]:
    """Return a function that runs one step of `trainer`, without its hooks."""
    trainer.storage = EventStorage()

    def run_step() -> None:
        with trainer.storage:
            trainer.run_step()
        trainer.iter += 1

    return run_step


def generate_batches(cfg: CfgNode, heights: Sequence[int], num_batches: int) -> list[Batch]:
    """Return batches of images that are twice as wide as high, each with one of the `heights`.

    For stock Detectron2 all images are labelled, and otherwise half of them.
    """
    batch_size = cfg.SOLVER.IMS_PER_BATCH
    num_source_images = batch_size if _is_stock(cfg) else batch_size // 2
    generator = np.random.default_rng(0)
    batches = []
    for _ in range(num_batches):
        batch = []
        for index in range(batch_size):
            height = int(generator.choice(heights))
            batch.append(_generate_record(generator, height, is_target=index >= num_source_images))
        batches.append(batch)
    return batches


def build_in_memory_trainer(
    cfg: CfgNode, batches: Sequence[Batch], replacements: Sequence[str] = ()
) -> Any:
    """Return a trainer that cycles through `batches`.

    Args:
        cfg: from `build_config`.
        batches: from `generate_batches`.
        replacements: keys of `REPLACEMENTS` to apply, whatever `DA.SPEEDUPS` is.
    """
    if _is_stock(cfg):
        return build_stock_trainer(cfg, cycle(batches))

    class InMemoryTrainer(DomainAdaptiveTrainer):
        @classmethod
        def build_model(cls, cfg: CfgNode) -> nn.Module:
            model = super().build_model(cfg)
            replace_modules(model, replacements)
            return model

        @classmethod
        def build_train_loader(cls, cfg: CfgNode, **_: Any) -> Any:
            return cycle(batches)

    # The trainer validates its datasets, though no step reads them.
    datasets = [str(write_shapes(Path(cfg.OUTPUT_DIR, "shapes"), 8, hazy=False, seed=0))]
    cfg = override_config(cfg, {"DATASETS.TRAIN": datasets, "DATASETS.TARGET": datasets})
    return build_adaptive_trainer(cfg, InMemoryTrainer)


def _is_stock(cfg: CfgNode) -> bool:
    return cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN"


def _generate_record(generator: np.random.Generator, height: int, is_target: bool) -> Record:
    """Draw 8 to 16 rectangles, whose class is their colour. A target image has less contrast."""
    width = 2 * height
    num_boxes = generator.integers(8, 17)
    background = torch.from_numpy(generator.integers(0, 110, (1, 3, 12, 24), dtype=np.uint8))
    pixels = F.interpolate(background, (height, width), mode="bilinear")[0]
    log_scales = generator.uniform(-3, -1, (num_boxes, 1))
    box_sizes = height * np.exp(log_scales + generator.uniform(-0.3, 0.3, (num_boxes, 2)))
    corners = generator.uniform(0, np.array([width, height]) - box_sizes)
    boxes = np.hstack([corners, corners + box_sizes]).round().astype(int)
    classes = generator.integers(3, size=num_boxes)
    for (left, top, right, bottom), class_id in zip(boxes, classes, strict=True):
        pixels[:, top:bottom, left:right] = int(generator.integers(100))
        pixels[class_id, top:bottom, left:right] = int(generator.integers(150, 256))
    if is_target:
        pixels = pixels - pixels // 4 + 40
    pixels = pixels.contiguous()
    record: Record = {"image": pixels.pin_memory() if HAS_GPU else pixels, "domain": int(is_target)}
    if not is_target:
        record["instances"] = Instances(
            (height, width), gt_boxes=Boxes(torch.tensor(boxes)), gt_classes=torch.tensor(classes)
        )
    return record
