"""The config keys of da_det, with the meaning of each and the reason for its default."""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import yaml
from detectron2.config import CfgNode

from da_det.migrations import REMOVED_CONFIG_KEYS


def add_da_config(cfg: CfgNode) -> None:
    """Add `DATASETS.TARGET` and the `DA` keys to a Detectron2 config.

    Args:
        cfg: the config to modify in place.
    """
    # Unlabelled datasets, one per domain: registered names, annotation files or image directories.
    cfg.DATASETS.TARGET = ()
    cfg.DA = CfgNode()
    _add_model_keys(cfg.DA)
    _add_data_keys(cfg.DA)
    _add_training_keys(cfg.DA)
    _add_augmentation_keys(cfg.DA)
    _add_adversarial_keys(cfg.DA)
    _add_teacher_keys(cfg.DA)
    _add_evaluation_keys(cfg.DA)
    # yacs ignores a deprecated key when it merges a file or a list, so older configs still load.
    vars(cfg)[CfgNode.DEPRECATED_KEYS].update(REMOVED_CONFIG_KEYS)


def _add_model_keys(da: CfgNode) -> None:
    # The detector family in da_det.DETECTORS. If empty, MODEL.META_ARCHITECTURE is built.
    da.DETECTOR = ""
    # The model definition that this family reads, such as a LazyConfig or a Hugging Face model.
    da.DEFINITION = ""
    # The model's class names, in the order of its outputs. If empty, those of DATASETS.TRAIN.
    da.CLASSES = ()
    # Re-initialise the class-specific layers, as when starting from a COCO model. If False, weights
    # for other classes raise an error, since they usually indicate a wrong file or class count.
    da.NEW_CLASS_LAYERS = False
    # Internal. Set when DA.NEW_CLASS_LAYERS is True, and kept after that key is reset. If True, the
    # classification head is sized for DA.CLASSES instead of the labels in DA.DEFINITION.
    da.RELABELLED = False
    # Replace Detectron2's modules by faster ones that are equal within rounding error. None
    # enables them on a CPU and disables them on a GPU.
    da.SPEEDUPS = None
    # Run the layers in bfloat16 on a CPU; boxes, scores and losses stay float32. None enables it if
    # the CPU has bfloat16 instructions and the model has no custom module.
    da.BFLOAT16 = None

    da.TIMM = CfgNode()
    # The timm model under the FPN, if MODEL.BACKBONE.NAME is build_timm_fpn_backbone.
    da.TIMM.NAME = ""
    # Keyword arguments of timm.create_model, such as `strict_img_size: false` for a Swin.
    da.TIMM.ARGUMENTS = CfgNode(new_allowed=True)


def _add_data_keys(da: CfgNode) -> None:
    # Pairs of a class name in any labelled dataset and its new name, such as ("Van", "car").
    # The new name "" drops the class, and "<ignore>" turns its boxes into ignore regions.
    # Classes without a pair are matched by name.
    da.CLASS_MAP = ()
    # Treat all of DATASETS.TRAIN as one domain and all of DATASETS.TARGET as another. If False,
    # each dataset is a separate domain, and a small labelled dataset is oversampled.
    da.POOL_DOMAINS = False
    # Keep source images without objects, regardless of DATALOADER.FILTER_EMPTY_ANNOTATIONS. They
    # are negatives that reduce false positives.
    da.KEEP_EMPTY_IMAGES = True
    # Oversample images with rare classes: source images, and target images that a teacher labelled
    # before training. None enables it under self-training, which favours the frequent classes.
    da.REPEAT_RARE_CLASSES = None
    # Train on each crowd region as one object, as the VGG16 papers do with Cityscapes' groups.
    # Detectron2 drops crowd regions.
    da.TRAIN_ON_CROWDS = False
    # The intensity range of high-bit-depth images: the two values that map to 0 and 255. None fits
    # it to each dataset. An empty list means (0, 65535), or (0, 1) for floats.
    da.WINDOW = None
    # The intensity range that `adapt` fitted to its target. A dataset uses it instead of a range of
    # its own, unless its values do not fit that range.
    da.FITTED_WINDOW = ()
    # The side length in pixels of the overlapping tiles into which larger images are split, for
    # training and inference. 0 disables tiling. With None, the commands choose.
    da.TILE = None

    da.LABELLED = CfgNode()
    # Labelled target images to train on. Every method treats them as target images, and they
    # supervise boxes only.
    da.LABELLED.SET = ""
    # The fraction of a batch's target images that are labelled. The folds of `adapt` use 1.0 if
    # there is a source and every target has labels.
    da.LABELLED.SHARE = 0.5


def _add_training_keys(da: CfgNode) -> None:
    # The names of the adaptation methods, whose losses are summed. An empty list trains on the
    # source only. `adapt` adds foundation_teacher to the default, if it can get its backbone.
    da.METHODS = get_default_methods()
    # "adamw", or "" for the detector's own optimiser, which for Detectron2's models is SGD. `adapt`
    # chooses AdamW for the default methods, since it gains much more in a short run.
    da.OPTIMIZER = ""
    # The ratio of source to target images in a batch. SOLVER.IMS_PER_BATCH counts both.
    da.BATCH_RATIO = (1, 1)
    # The number of micro-batches per step, whose gradients are averaged. Each has the same mix of
    # source and target images. More micro-batches need less memory, and 1 is the fastest.
    da.ACCUMULATE = 1
    # The number of top proposals per image that the methods receive as RoIs. They pass the box head
    # a second time, and 64 cover most objects of a street scene.
    da.ROIS_PER_IMAGE = 64

    da.SURVEY = CfgNode()
    # The most source images, and target images, from which the domain shift is estimated before
    # training. Each pair costs about half a training step. 0 disables the survey.
    da.SURVEY.IMAGES = 48


def _add_augmentation_keys(da: CfgNode) -> None:
    da.RESCALE = CfgNode()
    # The factor by which scale jitter exceeds the range that the survey estimates, at both ends.
    # It covers the variation between images, and a scale shift that the survey misses.
    da.RESCALE.MARGIN = 1.25

    da.COPY_PASTE = CfgNode()
    # Copies are pasted if the source has fewer objects per image than this. They gained much on a
    # source with 2, and lost a little on sources with 8 or more.
    da.COPY_PASTE.OBJECTS = 8


def _add_adversarial_keys(da: CfgNode) -> None:
    # Build the discriminators as in the papers' code. The default ones converge faster and more
    # stably, without which short runs gain less or diverge (docs/methods.md).
    da.PAPER_DISCRIMINATORS = False

    da.DA_FASTER = CfgNode()
    # The weight of the three losses in the detector's gradient. The paper's value.
    da.DA_FASTER.LAMBDA = 0.1
    # Enable each of the three losses. The consistency loss requires the other two.
    da.DA_FASTER.IMAGE = True
    da.DA_FASTER.INSTANCE = True
    da.DA_FASTER.CONSISTENCY = True
    # The feature maps that get an image-level discriminator. None means the RPN's inputs.
    da.DA_FASTER.FEATURES = None

    da.MAF = CfgNode()
    # The weight of each block's loss in the detector's gradient. The authors' value.
    da.MAF.LAMBDA = 0.1
    # The backbone blocks that get a discriminator. None means the last three trainable ones.
    da.MAF.BLOCKS = None
    # The instance-level discriminator, with the authors' reversal factor and loss weight.
    da.MAF.INSTANCE = True
    da.MAF.INSTANCE_LAMBDA = 0.3
    da.MAF.INSTANCE_WEIGHT = 0.1
    # Concatenate the class probabilities and box deltas to that discriminator's RoI features.
    da.MAF.AGGREGATE = True
    # Weight each RoI's reversed gradient by the probability of its true domain (WGRL).
    da.MAF.WEIGHTED = True


def _add_teacher_keys(da: CfgNode) -> None:
    da.MEAN_TEACHER = CfgNode()
    # The fraction of the run that trains on the source only, before pseudo-labelling starts.
    da.MEAN_TEACHER.BURN_IN = 0.05
    # The EMA horizon as a fraction of the run: the decay is 1 - 1 / (MEMORY * SOLVER.MAX_ITER).
    da.MEAN_TEACHER.MEMORY = 0.25
    # The EMA horizon without a source, where only a slow teacher prevents drift.
    da.MEAN_TEACHER.SOURCE_FREE_MEMORY = 1.0
    # Copy the teacher's weights to the student at the end of the burn-in, as ALDI++ does.
    da.MEAN_TEACHER.RESTART = False
    # The weight of the pseudo-label losses. Pseudo-labels are noisier than annotations.
    da.MEAN_TEACHER.WEIGHT = 0.5
    # Multiply that weight by the survey's appearance-shift score, from 0 to 1.
    da.MEAN_TEACHER.WEIGHT_BY_SURVEY = True
    # The lower and upper bound of each class's adaptive score threshold. Below 0.5, a box is more
    # likely wrong than right. Two equal values give a fixed threshold.
    da.MEAN_TEACHER.THRESHOLDS = (0.5, 0.8)
    # Distil the teacher's scores and box deltas, as ALDI++ does, instead of using hard labels.
    da.MEAN_TEACHER.SOFT = False
    # Train box regression on pseudo-labels. None does so only without a source. The teacher's
    # size errors feed back and grow, even under a scale shift too small for the survey to detect.
    da.MEAN_TEACHER.REGRESS = None
    # Average the teacher's boxes over a horizontal flip, if INPUT.RANDOM_FLIP is "horizontal".
    da.MEAN_TEACHER.FLIP = True
    # The maximum enlargement of a target image for the student. With a source, a range of the
    # same width is centred on 1, since enlarging alone makes the boxes grow.
    da.MEAN_TEACHER.ZOOM = 1.5
    # The maximum enlargement of a source image. By default, the method rescale does that instead.
    da.MEAN_TEACHER.SOURCE_ZOOM = 1.0
    # The student's target images get a gamma correction between 1 / GAMMA and GAMMA.
    da.MEAN_TEACHER.GAMMA = 2.0
    # Mask half of a target image's patches, as ALDI++ does, instead of erasing a few rectangles.
    da.MEAN_TEACHER.MASK_PATCHES = False
    # Apply strong augmentation to source images too, as ALDI++ and Adaptive Teacher do. It costs
    # source accuracy, so None enables it only with a discriminator, which would detect it.
    da.MEAN_TEACHER.DISTORT_SOURCE = None

    da.FOUNDATION_TEACHER = CfgNode()
    # The timm name of its frozen backbone, or local-dir:DIRECTORY. The default has 88 MB, and is
    # the largest that a CPU runs in less time than the student takes.
    da.FOUNDATION_TEACHER.BACKBONE = "vit_small_patch14_reg4_dinov2.lvd142m"
    # The most patches into which it divides an image. More help with tiny objects in large images,
    # at a cost that grows faster than linearly.
    da.FOUNDATION_TEACHER.MAX_PATCHES = 1200
    # The most memory, on MODEL.DEVICE, for the features of its training crops.
    da.FOUNDATION_TEACHER.CACHE_MB = 2048
    # The training steps of its head, and the images that it labels in each target. The student
    # trains on those images only. 0 scales each with the length of the run.
    da.FOUNDATION_TEACHER.STEPS = 0
    da.FOUNDATION_TEACHER.TARGET_IMAGES = 0
    # The weight of the losses on the fused pseudo-labels.
    da.FOUNDATION_TEACHER.WEIGHT = 1.0

    da.OUTSIDE_TEACHER = CfgNode()
    # A run directory, a config that names weights, hf/OWNER/NAME, or a COCO file of predictions.
    da.OUTSIDE_TEACHER.MODEL = ""
    # The weight of the losses on its pseudo-labels, which are about as good as annotations.
    da.OUTSIDE_TEACHER.WEIGHT = 1.0


def _add_evaluation_keys(da: CfgNode) -> None:
    # The AP protocols for DATASETS.TEST: any of "coco", "coco_no_crowd" and "voc07".
    da.PROTOCOLS = ("coco",)

    da.SELECTION = CfgNode()
    # Score the model at this interval in steps, and after the last step. 0 disables selection.
    # At 500, scoring takes a few percent of a run.
    da.SELECTION.PERIOD = 500
    # The number of target images in the fixed validation sample.
    da.SELECTION.IMAGES = 100
    # A labelled source dataset that the detector has not trained on, for the validators that read
    # source labels. If empty, a sample of DATASETS.TRAIN is used.
    da.SELECTION.SOURCE = ""
    # Hold that sample out of training if it is at most this fraction of the source. Otherwise
    # memorisation inflates its scores. `adapt` sets 0.2.
    da.SELECTION.HOLD_OUT = 0.0
    # Whether a horizontal flip preserves an object's class. None follows INPUT.RANDOM_FLIP.
    da.SELECTION.MIRROR = None
    # The number of RoIs that SND uses, by descending foreground probability. Over all RoIs, SND
    # prefers a detector that predicts only background.
    da.SELECTION.ROIS = 2000
    # The validator that selects model_best.pth. The default is the best in docs/selection.md.
    # "snd" is the published one, which a collapsed model maximises.
    da.SELECTION.VALIDATOR = "agreement"
    # A few labelled target images whose AP50 decides the verdict. This run never trains on them;
    # `adapt` does so afterwards, with cross-validation.
    da.SELECTION.LABELLED = ""

    da.DIVERGENCE = CfgNode()
    # Estimate the H-divergence at this interval in steps, and after the first and the last step.
    # 0 disables it.
    da.DIVERGENCE.PERIOD = 1000
    # The number of images per domain. Half fit the probe and half evaluate it.
    da.DIVERGENCE.IMAGES = 50


def get_default_methods() -> list[str]:
    """Return the default of `DA.METHODS`, which downloads nothing."""
    return ["keep_classes", "rescale", "copy_paste", "restyle", "mean_teacher"]


def get_default_options(node_name: str) -> dict[str, Any]:
    """Return the default values under `DA.<node_name>`, with lower-case keys."""
    cfg = CfgNode({"DATASETS": {}})
    add_da_config(cfg)
    return {key.lower(): value for key, value in cfg.DA[node_name].items()}


def is_source_free(cfg: CfgNode) -> bool:
    """Return whether `cfg` adapts a trained detector on target images only."""
    return bool(cfg.DATASETS.TARGET) and not cfg.DATASETS.TRAIN


def get_head_key(cfg: CfgNode, key: str) -> str:
    """Return the dotted config key of a setting of the detection head.

    Args:
        cfg: a one-stage detector has such settings in a node with its name, such as
            `MODEL.RETINANET`. Other detectors have them in `MODEL.ROI_HEADS`.
        key: "NUM_CLASSES" or "SCORE_THRESH_TEST".
    """
    node_name = cfg.MODEL.META_ARCHITECTURE.upper()
    if key not in cfg.MODEL.get(node_name, ()):
        node_name = "ROI_HEADS"
    return f"MODEL.{node_name}.{key}"


def get_config_value(cfg: CfgNode, key: str) -> Any:
    """Return the value of a dotted `key` in `cfg`."""
    return reduce(CfgNode.get, key.split("."), cfg)


def get_num_classes(cfg: CfgNode) -> int:
    """Return the number of foreground classes of the detector in `cfg`."""
    return get_config_value(cfg, get_head_key(cfg, "NUM_CLASSES"))


def get_score_threshold(cfg: CfgNode) -> float:
    """Return the inference score threshold of the detector in `cfg`."""
    return get_config_value(cfg, get_head_key(cfg, "SCORE_THRESH_TEST"))


def flatten_config(cfg: CfgNode) -> dict[str, Any]:
    """Return `cfg` as a dict from dotted keys to JSON-compatible values."""
    return _flatten_dict(json.loads(json.dumps(cfg)), prefix="")


def _flatten_dict(node: dict[str, Any], prefix: str) -> dict[str, Any]:
    values = {}
    for key, value in node.items():
        if isinstance(value, dict):
            values.update(_flatten_dict(value, f"{prefix}{key}."))
        else:
            values[f"{prefix}{key}"] = value
    return values


def override_config(cfg: CfgNode, overrides: Mapping[str, Any]) -> CfgNode:
    """Return a modified copy of a config.

    Args:
        cfg: the config to copy.
        overrides: the new values, by dotted key.
    """
    cfg = cfg.clone()
    merge_overrides(cfg, [token for pair in overrides.items() for token in pair])
    return cfg


def merge_overrides(cfg: CfgNode, tokens: Sequence[Any]) -> None:
    """Call `merge_from_list`, and also accept lists in YAML syntax, such as `[maf]`.

    Args:
        cfg: the config to modify in place.
        tokens: KEY, VALUE, KEY, VALUE, ...
    """
    cfg.merge_from_list([_parse_list(token) for token in tokens])


def _parse_list(token: Any) -> Any:
    if isinstance(token, str) and token.startswith("["):
        for parse in (ast.literal_eval, yaml.safe_load):
            with suppress(ValueError, SyntaxError, yaml.YAMLError):
                return parse(token)
    return token
