"""Detectors that are prompted with class names, such as OWLv2 and Grounding DINO."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor, nn
from torchvision.ops import box_convert

from da_det.detectors.hugging_face.base import TransformersDetector, apply_nms, build_detections
from da_det.detectors.hugging_face.loading import build_untrained_model, load_component
from da_det.detectors.hugging_face.resizing import Size
from da_det.detectors.interface import MIN_SCORE_THRESHOLD
from da_det.errors import SetupError
from da_det.structures import Batch

# These model types take all class names as one caption, and output a logit for each of its tokens.
_CAPTION_TYPES = {"grounding-dino", "mm-grounding-dino"}


class ZeroShot(TransformersDetector):
    """An `AutoModelForZeroShotObjectDetection`. It runs inference only, as a teacher does."""

    def __init__(self, model: nn.Module, cfg: CfgNode) -> None:
        super().__init__(model, cfg)
        self._joint_processor = copy.copy(load_component("AutoProcessor", cfg.DA.DEFINITION))
        self._joint_processor.image_processor = self.processor

    @classmethod
    def build(cls, cfg: CfgNode) -> nn.Module:
        config = load_component("AutoConfig", cfg.DA.DEFINITION)
        return build_untrained_model("AutoModelForZeroShotObjectDetection", config)

    def set_class_prompts(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        raise SetupError(
            f"{self.cfg.DA.DEFINITION} is a zero-shot detector, which does not train. Pass it as "
            "--teacher, and another detector as --model."
        )

    def _detect_in_canvases(self, canvases: list[Tensor]) -> list[Instances]:
        prompts = [name.lower().replace("_", " ") for name in self.classes]
        takes_caption = self.model.config.model_type in _CAPTION_TYPES
        detect = self._detect_caption if takes_caption else self._detect_queries
        return [apply_nms(detect(canvas, prompts)) for canvas in canvases]

    def _run_model(self, canvas: Tensor, text: Any) -> tuple[Any, Size]:
        """Return the model's outputs, and the input size to which their boxes are relative."""
        # OWLv2's processor fails with do_resize=False. Its resize leaves a padded canvas unchanged.
        do_resize = self.model.config.model_type == "owlv2"
        inputs = self._joint_processor(
            images=canvas,
            text=text,
            images_kwargs={"do_resize": do_resize, "input_data_format": "channels_first"},
            return_tensors="pt",
        )
        height, width = inputs["pixel_values"].shape[2:]
        return self.model(**inputs.to(self.device)), (height, width)

    def _detect_queries(self, canvas: Tensor, prompts: list[str]) -> Instances:
        """Detect with one text query per class."""
        outputs, size = self._run_model(canvas, [prompts])
        (result,) = self._joint_processor.post_process_grounded_object_detection(
            outputs, threshold=MIN_SCORE_THRESHOLD, target_sizes=[size]
        )
        return build_detections(size, result["boxes"], result["scores"], result["labels"])

    def _detect_caption(self, canvas: Tensor, prompts: list[str]) -> Instances:
        """Detect with one caption. A box has the class to which its best token belongs."""
        caption, token_classes = self._build_caption(prompts)
        outputs, size = self._run_model(canvas, caption)
        class_tokens = (token_classes >= 0).nonzero()[:, 0]
        scores, best_tokens = outputs.logits[0][:, class_tokens].sigmoid().max(1)
        boxes = box_convert(outputs.pred_boxes[0], "cxcywh", "xyxy")
        boxes = boxes * boxes.new_tensor([size[1], size[0]] * 2)
        detections = build_detections(size, boxes, scores, token_classes[class_tokens[best_tokens]])
        return detections[detections.scores > MIN_SCORE_THRESHOLD]

    def _build_caption(self, prompts: list[str]) -> tuple[str, Tensor]:
        """Return the caption, and each of its tokens' index in `prompts`, or -1 for a separator."""
        caption = ". ".join(prompts) + "."
        encoding = self._joint_processor.tokenizer(caption, return_offsets_mapping=True)
        token_spans = torch.tensor(encoding["offset_mapping"], device=self.device)
        max_tokens = self.model.config.max_text_len
        if len(token_spans) > max_tokens:
            raise SetupError(
                f"The {len(prompts)} class names take {len(token_spans)} tokens, and "
                f"{self.cfg.DA.DEFINITION} reads at most {max_tokens}. Use fewer or shorter names."
            )
        token_starts, token_ends = token_spans.T
        token_classes = torch.full_like(token_starts, -1)
        start = 0
        for class_id, prompt in enumerate(prompts):
            end = start + len(prompt)
            token_classes[(token_ends > start) & (token_starts < end)] = class_id
            start = end + len(". ")
        return caption, token_classes
