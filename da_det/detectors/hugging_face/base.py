"""Inference that closed-set and zero-shot models share: from images to canvases and back."""

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torchvision.ops import batched_nms

from da_det.detectors.grouping import group_indices
from da_det.detectors.hugging_face.canvas import choose_canvas_size, split_into_tiles
from da_det.detectors.hugging_face.loading import is_pretrained_name, load_pretrained
from da_det.detectors.hugging_face.resizing import (
    Size,
    build_test_resize,
    build_training_resizes,
)
from da_det.detectors.interface import Detector
from da_det.errors import SetupError
from da_det.structures import Batch

_NMS_IOU_THRESHOLD = 0.5
# The canvases of one inference call have at most this many pixels, unless a single one has more.
_MAX_BATCH_PIXELS = 1_000_000


class TransformersDetector(Detector):
    """A model of `transformers`, which gets only inputs that its image processor would produce.

    Attributes:
        processor: the model's image processor, at the test size of the config.
    """

    def __init__(self, model: nn.Module, cfg: CfgNode) -> None:
        super().__init__(model, cfg)
        test_resize = build_test_resize(cfg)
        self.processor = test_resize.processor
        self._resizes = [test_resize, *build_training_resizes(cfg)]
        # The colour that the processor's own padding has, which is 0 after normalisation.
        self._fill = [0.0] * 3
        if self.processor.do_normalize:
            mean = torch.tensor(self.processor.image_mean).expand(3)
            self._fill = (255 * mean).tolist()

    def detect(self, batch: Batch) -> list[Instances]:
        image_tiles = []
        for record in batch:
            image = record["image"].to(self.device)
            image_tiles.append(split_into_tiles(image, self._choose_canvas_size(image), self._fill))
        canvases = [tile.pixels for tiles in image_tiles for tile in tiles]
        canvas_detections = iter(self._detect_in_batches(canvases))

        results = []
        for record, tiles in zip(batch, image_tiles, strict=True):
            image_size = tuple(record["image"].shape[1:])
            parts = [
                tile.to_image_detections(next(canvas_detections), image_size) for tile in tiles
            ]
            results.append(parts[0] if len(parts) == 1 else apply_nms(Instances.cat(parts)))
        return results

    def published_weights(self, name: str) -> dict[str, Tensor] | None:
        if not is_pretrained_name(name):
            return None
        model, report = load_pretrained(type(self.model), name, output_loading_info=True)
        weights = model.state_dict().items()
        return {key: value for key, value in weights if key not in report["missing_keys"]}

    def trace_detections(self, image: Tensor) -> Instances:
        raise SetupError(
            "da_det does not export a Hugging Face model as ONNX. Export it to a directory, and "
            "convert that with Hugging Face's exporter: optimum-cli export onnx --model DIRECTORY"
        )

    def _detect_in_canvases(self, canvases: list[Tensor]) -> list[Instances]:
        """Return the detections in the pixels of `canvases`, which are (3, H, W) of one size."""
        raise NotImplementedError

    def _choose_canvas_size(self, image: Tensor) -> Size:
        return choose_canvas_size((image.shape[1], image.shape[2]), self._resizes)

    def _detect_in_batches(self, canvases: list[Tensor]) -> list[Instances]:
        detections: dict[int, Instances] = {}
        for indices in group_indices(canvas.shape for canvas in canvases):
            batch_size = max(_MAX_BATCH_PIXELS // canvases[indices[0]][0].numel(), 1)
            for start in range(0, len(indices), batch_size):
                batch_indices = indices[start : start + batch_size]
                results = self._detect_in_canvases([canvases[index] for index in batch_indices])
                detections.update(zip(batch_indices, results, strict=True))
        return [detections[index] for index in range(len(canvases))]


def build_detections(size: Size, boxes: Tensor, scores: Tensor, classes: Tensor) -> Instances:
    """Return (D, 4) `boxes` in an image of `size`, without those whose entry in `classes` is -1."""
    detections = Instances(
        size, pred_boxes=Boxes(boxes.view(-1, 4)), scores=scores.float(), pred_classes=classes
    )
    return detections[classes >= 0]


def apply_nms(detections: Instances) -> Instances:
    """Return `detections` after per-class non-maximum suppression, best first."""
    boxes = detections.pred_boxes.tensor
    keep = batched_nms(boxes, detections.scores, detections.pred_classes, _NMS_IOU_THRESHOLD)
    return detections[keep]
