"""The family of `AutoModelForObjectDetection`: configuration, training and saving."""

import inspect
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor, nn
from torchvision.ops import box_convert

from da_det.data.batches.mapper import DomainMapper, Mapper
from da_det.data.class_mapping import index_class_names
from da_det.detectors.attribute_overrides import use_running_statistics
from da_det.detectors.calibration import invert_background_weight, invert_focal_loss
from da_det.detectors.grouping import group_indices
from da_det.detectors.hugging_face.base import TransformersDetector, build_detections
from da_det.detectors.hugging_face.canvas import Tile, fit_into_canvas
from da_det.detectors.hugging_face.loading import (
    build_untrained_model,
    get_label_names,
    is_pretrained_name,
    is_zero_shot,
    load_component,
)
from da_det.detectors.hugging_face.resizing import (
    Size,
    build_test_resize,
    keeps_shortest_edge,
    read_processor_size,
)
from da_det.detectors.hugging_face.zero_shot import ZeroShot
from da_det.detectors.interface import Detector
from da_det.detectors.optimized.precision import Float32Linear, has_fast_bfloat16
from da_det.detectors.registry import DETECTORS
from da_det.detectors.training_settings import build_flip_augmentations, register_gradient_clipping
from da_det.errors import SetupError
from da_det.structures import Batch

_BACKBONE_LEARNING_RATE_FACTOR = 0.1  # as DETR's authors train
# The model types by classification loss. Those of neither set train their scores towards the IoU,
# and have `eos_coefficient` or `focal_alpha` in their configs with no or another meaning.
_WEIGHTED_SOFTMAX_TYPES = {"detr", "table-transformer", "yolos"}
_FOCAL_LOSS_TYPES = {"conditional_detr", "dab-detr", "deformable_detr"}


@DETECTORS.register("hugging_face")
class HuggingFace(TransformersDetector):
    """An `AutoModelForObjectDetection`, named as hf/OWNER/NAME or by its directory.

    `DA.CLASSES` may be a subset of the model's labels. `DA.CLASS_MAP` renames other labels.
    """

    box_loss_words = frozenset({"bbox", "giou", "fgl", "ddf", "box"})
    saved_files = ("config.json", "model.safetensors", "preprocessor_config.json")
    usage = "AutoModelForObjectDetection.from_pretrained loads the directory."

    @classmethod
    def can_open(cls, name: str) -> bool:
        return is_pretrained_name(name)

    @classmethod
    def configure(cls, cfg: CfgNode) -> None:
        super().configure(cfg)
        name = cfg.DA.DEFINITION
        cfg.MODEL.WEIGHTS = name
        cfg.DA.CLASSES = tuple(get_label_names(load_component("AutoConfig", name)))
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(cfg.DA.CLASSES)
        min_size, max_size = read_processor_size(load_component("AutoImageProcessor", name))
        cfg.INPUT.update(MIN_SIZE_TRAIN=(min_size,), MIN_SIZE_TEST=min_size)
        cfg.INPUT.update(MAX_SIZE_TRAIN=max_size, MAX_SIZE_TEST=max_size)
        # The loss trains every query without a pseudo-label as "no object", and a model that misses
        # many objects would unlearn them at the usual thresholds.
        cfg.DA.MEAN_TEACHER.THRESHOLDS = (0.25, 0.5)
        cfg.SOLVER.CLIP_GRADIENTS.ENABLED = True
        for key, value in cls.fine_tuning(cfg).items():
            cfg.merge_from_list([key, value])

    @classmethod
    def fine_tuning(cls, cfg: CfgNode) -> dict[str, Any]:
        """DETR's settings at a lower learning rate. AMP would round these models' boxes."""
        return {
            "SOLVER.BASE_LR": 2e-5,
            "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": 0.1,
            "SOLVER.AMP.ENABLED": False,
        }

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Detector:
        if is_zero_shot(load_component("AutoConfig", cfg.DA.DEFINITION)):
            return ZeroShot.from_config(cfg)
        return super().from_config(cfg)

    @classmethod
    def build(cls, cfg: CfgNode) -> nn.Module:
        config = load_component("AutoConfig", cfg.DA.DEFINITION)
        class_names = list(cfg.DA.CLASSES)
        label_names = get_label_names(config)
        unknown_names = set(class_names) - set(label_names)
        if unknown_names and len(class_names) != len(label_names) and not cfg.DA.RELABELLED:
            raise SetupError(
                f"{cfg.DA.DEFINITION} has no class {min(unknown_names)!r}. Rename it by "
                "DA.CLASS_MAP, or set DA.NEW_CLASS_LAYERS True to train it."
            )
        if unknown_names or cfg.DA.RELABELLED:
            labels = {
                "id2label": dict(enumerate(class_names)),
                "label2id": index_class_names(class_names),
            }
            config = type(config).from_dict(config.to_dict() | labels)
        model = build_untrained_model("AutoModelForObjectDetection", config)
        if "labels" not in inspect.signature(model.forward).parameters:
            raise SetupError(
                f"{cfg.DA.DEFINITION} is a {config.model_type}, which predicts a segmentation map "
                "and no boxes. Name a model that predicts boxes."
            )
        return model

    @classmethod
    def mapper(cls, cfg: CfgNode, is_train: bool) -> Mapper:
        if is_train and keeps_shortest_edge(cfg.DA.DEFINITION):
            return super().mapper(cfg, is_train)
        augmentations = [build_test_resize(cfg)]
        if is_train:
            augmentations += build_flip_augmentations(cfg)
        return DomainMapper(cfg, is_train, augmentations=augmentations)

    @classmethod
    def optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        """Return AdamW. `SOLVER.CLIP_GRADIENTS` applies to the norm of all gradients together."""
        _check_trainable(cfg)
        parameters_by_rate = defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                factor = _BACKBONE_LEARNING_RATE_FACTOR if "backbone" in name else 1
                parameters_by_rate[cfg.SOLVER.BASE_LR * factor].append(parameter)
        groups = [{"params": group, "lr": rate} for rate, group in parameters_by_rate.items()]
        optimizer = torch.optim.AdamW(groups, weight_decay=cfg.SOLVER.WEIGHT_DECAY)
        register_gradient_clipping(optimizer, cfg)
        return optimizer

    def prefers_bfloat16(self) -> bool:
        """Only DETR's accuracy in bfloat16 has been measured."""
        return has_fast_bfloat16() and self.model.config.model_type == "detr"

    def apply_speedups(self) -> None:
        for name, module in self.model.named_modules():
            if type(module) is nn.Linear and ("bbox" in name or self.is_class_layer(name)):
                module.__class__ = Float32Linear

    def is_class_layer(self, key: str) -> bool:
        return (super().is_class_layer(key) and "cls_token" not in key) or "score_head" in key

    def invert_loss(self, scores: Tensor) -> Tensor:
        config = self.model.config
        if config.model_type in _WEIGHTED_SOFTMAX_TYPES:
            return invert_background_weight(scores, config.eos_coefficient)
        if config.model_type in _FOCAL_LOSS_TYPES:
            return invert_focal_loss(scores, config.focal_alpha, gamma=2.0)
        return scores

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the library's own loss, as a classification part and a box part."""
        tiles = []
        for record in batch:
            image = record["image"].to(self.device)
            tiles.append(fit_into_canvas(image, self._choose_canvas_size(image), self._fill))
        totals: dict[str, Any] = {"loss_cls": 0, "loss_box": 0}
        # One call per canvas size, because the families differ in how they treat a batch's padding.
        for indices in group_indices(tile.pixels.shape for tile in tiles):
            loss, box_loss = self._compute_losses(
                [tiles[index] for index in indices],
                [batch[index]["instances"] for index in indices],
            )
            totals["loss_cls"] += (loss - box_loss) * len(indices) / len(batch)
            totals["loss_box"] += box_loss * len(indices) / len(batch)
        return totals

    def save(self, directory: Path) -> dict[str, Any]:
        self.model.save_pretrained(directory)
        build_test_resize(self.cfg).processor.save_pretrained(directory)
        return {"DA.DEFINITION": ".", "DA.RELABELLED": False}

    def _detect_in_canvases(self, canvases: list[Tensor]) -> list[Instances]:
        inputs, size = self._preprocess(canvases)
        results = self.processor.post_process_object_detection(
            self.model(**inputs), threshold=0.0, target_sizes=[size] * len(canvases)
        )
        class_ids = self._get_class_id_by_label()
        return [
            build_detections(size, result["boxes"], result["scores"], class_ids[result["labels"]])
            for result in results
        ]

    def _preprocess(self, canvases: list[Tensor]) -> tuple[dict[str, Tensor], Size]:
        """Return the model's inputs, and their size, to which the model's boxes are relative."""
        inputs = self.processor(
            images=canvases,
            do_resize=False,
            input_data_format="channels_first",
            return_tensors="pt",
        )
        height, width = inputs["pixel_values"].shape[2:]
        parameter_names = inspect.signature(self.model.forward).parameters
        model_inputs = {
            name: inputs[name].to(self.device)
            for name in ("pixel_values", "pixel_mask")
            if name in inputs and name in parameter_names
        }
        return model_inputs, (height, width)

    def _compute_losses(self, tiles: list[Tile], labels: list[Instances]) -> tuple[Tensor, Any]:
        """Return the model's total loss on `tiles` of one size, and the box losses' part of it."""
        inputs, size = self._preprocess([tile.pixels for tile in tiles])
        targets = [
            self._build_target(instances.to(self.device), tile, size)
            for instances, tile in zip(labels, tiles, strict=True)
        ]
        with use_running_statistics(self.model):
            outputs = self.model(**inputs, labels=targets)
        # `loss_dict` is weighted already, unless the config has such a coefficient.
        box_loss = sum(
            loss * getattr(self.model.config, f"{name.split('_')[1]}_loss_coefficient", 1)
            for name, loss in outputs.loss_dict.items()
            if self.is_box_loss(name)
        )
        return outputs.loss, box_loss

    def _build_target(self, labels: Instances, tile: Tile, size: Size) -> dict[str, Tensor]:
        label_ids = index_class_names(get_label_names(self.model.config))
        label_by_class = labels.gt_classes.new_tensor(
            [label_ids[name] for name in self.cfg.DA.CLASSES]
        )
        boxes = tile.to_canvas_boxes(labels.gt_boxes.tensor)
        boxes = boxes / boxes.new_tensor([size[1], size[0]] * 2)
        return {
            "class_labels": label_by_class[labels.gt_classes],
            "boxes": box_convert(boxes, "xyxy", "cxcywh"),
        }

    def _get_class_id_by_label(self) -> Tensor:
        """Return each of the model's labels' index in `DA.CLASSES`, or -1 if it is unused."""
        class_ids = index_class_names(self.cfg.DA.CLASSES)
        class_map = dict(self.cfg.DA.CLASS_MAP)
        names = [
            name if name in class_ids else class_map.get(name, "")
            for name in get_label_names(self.model.config)
        ]
        return torch.tensor([class_ids.get(name, -1) for name in names], device=self.device)


def _check_trainable(cfg: CfgNode) -> None:
    config = load_component("AutoConfig", cfg.DA.DEFINITION)
    if is_zero_shot(config) or config.model_type.startswith("pp_doclayout"):
        raise SetupError(
            f"{cfg.DA.DEFINITION} is a {config.model_type}, which cannot be trained here. Pass it "
            "as --teacher, and another detector as --model."
        )
