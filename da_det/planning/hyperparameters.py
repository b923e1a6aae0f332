"""Training settings that suit the data and the machine."""

import math
import os
from collections.abc import Container

import numpy as np
from detectron2.config import CfgNode

from da_det.config import is_source_free
from da_det.data.batches.batch_size import split_batch
from da_det.data.reading.records import get_box_corners
from da_det.detectors import get_detector_class
from da_det.methods import METHODS
from da_det.models.model_spec import Settings
from da_det.structures import Record

NUM_FOLDS = 3
"""Of the labelled target images. Each fold's model trains on all other folds."""

_ADAMW_RATE = 1.5e-4  # for 2 images of each domain
# A user's value for one of these is meant for SGD. Its rates are ten times those of AdamW.
_SGD_KEYS = ("SOLVER.BASE_LR", "SOLVER.MOMENTUM", "SOLVER.NESTEROV")
_STEPS_PER_LABELLED_IMAGE = 5
_TARGET_EPOCHS = 2.5
_MIN_OBJECT_SIZE = 16  # pixels: a few cells of the finest feature map
_CPU_DETECTOR_SETTINGS = {
    "MODEL.WEIGHTS": "timm/resnet18.tv_in1k",
    "MODEL.RESNETS.DEPTH": 18,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
    "MODEL.FPN.OUT_CHANNELS": 64,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 300,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 300,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 256,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 256,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 128,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 512,
}


def get_hardware_settings(cfg: CfgNode, device: str) -> Settings:
    """Return the settings for running `cfg` on `device`, which may change when a run resumes."""
    is_cpu = device == "cpu"
    cores_per_worker = 8 if is_cpu else 2  # on a CPU, each worker takes a core from the training
    has_deformable_convolutions = any(cfg.MODEL.RESNETS.DEFORM_ON_PER_STAGE)  # float32 only
    return {
        "MODEL.DEVICE": device,
        "SOLVER.AMP.ENABLED": not (is_cpu or has_deformable_convolutions),
        "DATALOADER.NUM_WORKERS": min((os.cpu_count() or 1) // cores_per_worker, 4),
    }


def get_fine_tuning_settings(cfg: CfgNode, uses_adamw: bool = False) -> Settings:
    """Return the optimiser of the benchmarks, to replace the one that trained the model of `cfg`.

    It sets every key that the optimiser reads, since a value meant for another one would do harm.
    The batch is that of one device. A GPU gets twice the batch of a CPU, since it spends most of a
    small step waiting for kernel launches.

    Args:
        cfg: the config of the initial model.
        uses_adamw: from `should_use_adamw`.
    """
    images_per_domain = 4 if cfg.MODEL.DEVICE.startswith("cuda") else 2
    num_batch_parts = 1 if is_source_free(cfg) else sum(cfg.DA.BATCH_RATIO)
    settings = {
        "DA.OPTIMIZER": "",
        "SOLVER.IMS_PER_BATCH": images_per_domain * num_batch_parts,
        "SOLVER.BASE_LR": 0.001 * images_per_domain,
        "SOLVER.MOMENTUM": 0.9,
        "SOLVER.NESTEROV": False,
        "SOLVER.WEIGHT_DECAY": 0.0001,
        "SOLVER.WEIGHT_DECAY_NORM": 0.0,
        "SOLVER.WEIGHT_DECAY_BIAS": 0.0001,
        "SOLVER.BIAS_LR_FACTOR": 1.0,
        "SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR",
        "SOLVER.WARMUP_METHOD": "linear",
        "SOLVER.WARMUP_FACTOR": 0.001,
        "SOLVER.GAMMA": 0.1,
        "SOLVER.REFERENCE_WORLD_SIZE": 0,
        "SOLVER.CLIP_GRADIENTS.ENABLED": True,
        "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": "norm",
        "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": 5.0,
        "SOLVER.CLIP_GRADIENTS.NORM_TYPE": 2.0,
        "TEST.EVAL_PERIOD": 0,
        "TEST.PRECISE_BN.ENABLED": False,
        "VIS_PERIOD": 0,
    }
    settings |= get_scoring_settings(cfg) | get_detector_class(cfg).fine_tuning(cfg)
    return settings | get_adamw_settings(images_per_domain) if uses_adamw else settings


def get_adamw_settings(images_per_domain: int = 2) -> Settings:
    """Return the optimiser of the default methods, for a batch of `images_per_domain`."""
    learning_rate = round(_ADAMW_RATE * math.sqrt(images_per_domain / 2), 6)
    return {"DA.OPTIMIZER": "adamw", "SOLVER.BASE_LR": learning_rate}


def should_use_adamw(
    cfg: CfgNode, overridden_keys: Container[str], searched_keys: Container[str] = ()
) -> bool:
    """Return whether a run of `cfg` replaces SGD by AdamW.

    Args:
        cfg: the config of the initial model.
        overridden_keys: the keys that the user has set.
        searched_keys: those whose values a sweep tries.
    """
    if "DA.OPTIMIZER" in overridden_keys:
        return cfg.DA.OPTIMIZER == "adamw"
    if any(key in overridden_keys or key in searched_keys for key in _SGD_KEYS):
        return False
    if "DA.METHODS" in searched_keys:
        return False
    if not all(METHODS[name].supports_adamw for name in cfg.DA.METHODS):
        return False
    is_detectron2_model = cfg.DA.DETECTOR in ("", "lazy_config")
    return is_detectron2_model and not _has_own_learning_rate(cfg) and not is_source_free(cfg)


def _has_own_learning_rate(cfg: CfgNode) -> bool:
    return "SOLVER.BASE_LR" in get_detector_class(cfg).fine_tuning(cfg)


def get_scoring_settings(cfg: CfgNode) -> Settings:
    """Return the settings that fix the images on which the model of `cfg` is scored."""
    return {
        "DA.SELECTION.HOLD_OUT": 0.2,
        # Fixed here, so that trials with other flips are scored by one rule.
        "DA.SELECTION.MIRROR": cfg.INPUT.RANDOM_FLIP == "horizontal",
        "SEED": max(cfg.SEED, 0),
    }


def count_batch_parts(cfg: CfgNode) -> int:
    """Return the most parts, each with the same mix of domains, that the batch of `cfg` has."""
    has_source = not is_source_free(cfg)
    return math.gcd(*split_batch(cfg.SOLVER.IMS_PER_BATCH, cfg.DA.BATCH_RATIO, has_source, True))


def list_batch_options(
    cfg: CfgNode, fixed_keys: Container[str], num_devices: int
) -> list[Settings]:
    """Return changes to the batch, each to be tried if the previous one ran out of memory.

    The first gives each device the batch of `cfg`. The next ones accumulate gradients over more
    steps, or lower the batch if `DA.ACCUMULATE` is fixed. The learning rate follows the batch
    (Goyal et al. 2017), or its square root with AdamW or a detector's own optimiser.

    Args:
        cfg: the config with the batch of one device.
        fixed_keys: the keys that the user has set, which stay as they are.
        num_devices: how many devices share each step.
    """
    num_parts = count_batch_parts(cfg)
    exponent = 0.5 if cfg.DA.OPTIMIZER or _has_own_learning_rate(cfg) else 1

    def scale_batch(parts_per_device: int) -> Settings:
        factor = parts_per_device * num_devices / num_parts
        if factor == 1:
            return {}
        settings = {
            "SOLVER.BASE_LR": round(cfg.SOLVER.BASE_LR * factor**exponent, 12),
            "SOLVER.IMS_PER_BATCH": round(cfg.SOLVER.IMS_PER_BATCH * factor),
        }
        return {key: value for key, value in settings.items() if key not in fixed_keys}

    is_batch_fixed = "SOLVER.IMS_PER_BATCH" in fixed_keys
    max_parts = num_parts // num_devices if is_batch_fixed else num_parts
    divisors = [count for count in range(1, max_parts + 1) if max_parts % count == 0]
    options = [scale_batch(max_parts)]
    if "DA.ACCUMULATE" not in fixed_keys:
        for count in divisors:
            if count > cfg.DA.ACCUMULATE:
                options.append(scale_batch(max_parts) | {"DA.ACCUMULATE": count})
    elif not is_batch_fixed:
        for count in reversed(divisors[:-1]):
            if count % max(cfg.DA.ACCUMULATE, 1) == 0:
                options.append(scale_batch(count))
    return options


def choose_accumulation_steps(cfg: CfgNode, minimum: float, num_devices: int = 1) -> int:
    """Return the smallest `DA.ACCUMULATE`, from `minimum` on, that divides each device's batch."""
    max_parts = count_batch_parts(cfg) // num_devices
    divisors = (count for count in range(math.ceil(minimum), max_parts) if max_parts % count == 0)
    return next(divisors, max_parts)


def build_schedule(steps: int, num_scorings: int = 1) -> Settings:
    """Return a schedule of `steps` in which the model is scored `num_scorings` times."""
    decay_step = int(0.7 * steps)
    return {
        "SOLVER.MAX_ITER": steps,
        "SOLVER.STEPS": [decay_step] if decay_step else [],
        "SOLVER.WARMUP_ITERS": min(max(steps // 50, 20), steps // 5),
        "SOLVER.CHECKPOINT_PERIOD": min(max(steps // 10, 1), 1000),
        "DA.SELECTION.PERIOD": math.ceil(steps / num_scorings),
        "DA.DIVERGENCE.PERIOD": steps,
    }


def build_fold_schedule(steps: int, methods: list[str]) -> Settings:
    """Return the schedule of a fold of `steps` with `methods`, during which nothing is scored."""
    no_scoring = {"DA.SELECTION.PERIOD": 0, "DA.DIVERGENCE.PERIOD": 0, "DA.SELECTION.HOLD_OUT": 0.0}
    return build_schedule(steps) | no_scoring | get_settings_without_burn_in(methods)


def get_settings_without_burn_in(methods: list[str]) -> Settings:
    """Return the settings with which each of `methods` is fully active from the first step."""
    settings: Settings = {}
    for name in methods:
        settings |= METHODS[name].without_burn_in
    return settings


def choose_fold_steps(num_labelled: int, max_total_steps: int, num_devices: int = 1) -> int:
    """Return the steps of each fold, such that all folds take about `max_total_steps` at most.

    A single labelled image cannot both train and score, so `num_labelled` 1 gives 0.
    """
    if num_labelled < 2:
        return 0
    steps = math.ceil(_STEPS_PER_LABELLED_IMAGE * num_labelled / num_devices)
    return min(steps, math.ceil(max_total_steps / NUM_FOLDS))


def choose_default_steps(cfg: CfgNode, num_target_images: int, num_devices: int = 1) -> int:
    """Return enough steps of `cfg` to see each target image about as often as the benchmarks do."""
    source_part, target_part = cfg.DA.BATCH_RATIO
    target_fraction = 1 if is_source_free(cfg) else target_part / (source_part + target_part)
    steps = _TARGET_EPOCHS * num_target_images / (target_fraction * cfg.SOLVER.IMS_PER_BATCH)
    min_steps = max(400 // num_devices, 100)
    return min(max(100 * round(steps / 100), min_steps), 20_000 // num_devices)


def get_new_detector_settings(device: str, source: list[Record]) -> Settings:
    """Return changes to base_r50_fpn.yaml for a detector that is trained on `source`.

    The input size and the anchors fit the source's small boxes: large images are reduced to a
    usual size, or less far if their small objects would vanish. A CPU `device` gets a ResNet-18.
    """
    records = [record for record in source if "height" in record]
    image_sizes = [sorted((record["height"], record["width"])) for record in records]
    short_side, long_side = np.median(image_sizes or [[600, 1200]], axis=0)
    small_box_fraction = _measure_small_box_fraction(records)

    usual_size, max_size = (480, 800) if device == "cpu" else (800, 1333)
    size_for_small_boxes = min(_MIN_OBJECT_SIZE / small_box_fraction, max_size)
    input_size = int(min(max(short_side, 128), max(usual_size, size_for_small_boxes)))
    max_input_size = int(input_size * min(long_side / short_side, 4)) + 1
    anchor_octave = math.floor(math.log2(small_box_fraction * input_size) + 0.5)
    smallest_anchor = 2 ** min(max(anchor_octave, 3), 5)
    settings: Settings = {
        "INPUT.MIN_SIZE_TRAIN": [input_size],
        "INPUT.MIN_SIZE_TEST": input_size,
        "INPUT.MAX_SIZE_TRAIN": max_input_size,
        "INPUT.MAX_SIZE_TEST": max_input_size,
        "MODEL.ANCHOR_GENERATOR.SIZES": [[smallest_anchor * 2**level] for level in range(5)],
    }
    return settings | _CPU_DETECTOR_SETTINGS if device == "cpu" else settings


def _measure_small_box_fraction(records: list[Record]) -> float:
    """Return the lower quartile of the box sizes, as a fraction of the image's shorter side."""
    fractions = []
    for record in records:
        for box in record["annotations"]:
            if not box.get("iscrowd"):
                left, top, right, bottom = get_box_corners(box)
                size = math.sqrt((right - left) * (bottom - top))
                fractions.append(size / min(record["height"], record["width"]))
    return max(np.quantile(fractions or [1], 0.25).item(), 1e-6)
