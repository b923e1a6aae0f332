"""The trainable part of the foundation teacher: a small centre-based detection head.

Shapes: N images, K classes, C feature channels, and a grid of h x w patches. The head predicts on
a grid of 2h x 2w cells, and box coordinates are in cells.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import batched_nms, generalized_box_iou_loss

from da_det.methods.foundation_teacher.backbone import DETAIL_PIXELS_PER_PATCH
from da_det.structures import BoxTable

CELLS_PER_PATCH = 2

_WIDTH = 128
_FEATURE_DROPOUT = 0.1
_INITIAL_LOGIT = -4.0
_INITIAL_BOX_SIZE = 4.0  # cells
_BOX_LOSS_WEIGHT = 2.0
# A cell belongs to an object if the object's Gaussian exceeds this value there.
_FOREGROUND_THRESHOLD = 0.1
# The cells of an object share this much classification weight, whatever its size.
_CELLS_PER_OBJECT = 4.0
# In cells. Every object gets a peak that the grid resolves, and none gets a plateau.
_DEVIATION_RANGE = (0.5, 1.5)
_MIN_SCORE = 0.03
_MAX_DETECTIONS = 300  # per image
_NMS_IOU = 0.5


class DetectionHead(nn.Module):
    """Predicts a class heat map and a box for each cell (Liu et al. 2020, TTFNet).

    A strided, dilated branch gives it the receptive field for large objects. A branch on the
    pixels, at a finer resolution than the patches, locates small ones.
    """

    def __init__(self, num_channels: int, num_classes: int) -> None:
        """
        Args:
            num_channels: C.
            num_classes: K.
        """
        super().__init__()
        cell_width = _WIDTH // 2
        pixels_per_cell = DETAIL_PIXELS_PER_PATCH // CELLS_PER_PATCH
        self.projection = nn.Sequential(
            nn.Dropout2d(_FEATURE_DROPOUT), _build_conv(num_channels, _WIDTH, kernel_size=1)
        )
        self.local_branch = _build_conv(_WIDTH, _WIDTH)
        self.context_branch = nn.Sequential(
            _build_conv(_WIDTH, _WIDTH, stride=2), _build_conv(_WIDTH, _WIDTH, dilation=2)
        )
        self.upsampling = nn.Sequential(
            _build_conv(_WIDTH, cell_width * CELLS_PER_PATCH**2, kernel_size=1),
            nn.PixelShuffle(CELLS_PER_PATCH),
        )
        self.detail_branch = nn.Sequential(
            nn.PixelUnshuffle(pixels_per_cell),
            _build_conv(pixels_per_cell**2, cell_width // 2),
            _build_conv(cell_width // 2, cell_width, kernel_size=1),
        )
        self.tower = nn.Sequential(
            _build_conv(cell_width, cell_width), _build_conv(cell_width, cell_width)
        )
        self.class_layer = nn.Conv2d(cell_width, num_classes, 1)
        self.box_layer = nn.Conv2d(cell_width, 4, 1, bias=False)
        self.class_layer.bias = nn.Parameter(torch.full((num_classes,), _INITIAL_LOGIT))
        nn.init.normal_(self.box_layer.weight, std=0.01)

    def forward(self, patches: Tensor, detail: Tensor) -> tuple[Tensor, Tensor]:
        """
        Args:
            patches: (N, h, w, C), as in `ImageFeatures`.
            detail: (N, 8h, 8w), as in `ImageFeatures`.

        Returns:
            (N, K, 2h, 2w) class logits and (N, 2h, 2w, 4) XYXY boxes, in float32.
        """
        features = self.projection(patches.permute(0, 3, 1, 2))
        features = features + self.local_branch(features)
        features = features + F.interpolate(self.context_branch(features), features.shape[2:])
        features = self.upsampling(features) + self.detail_branch(detail[:, None])
        features = self.tower(features.contiguous(memory_format=torch.channels_last))

        offsets, log_sizes = self.box_layer(features).float().permute(0, 2, 3, 1).chunk(2, -1)
        half_sizes = (log_sizes + math.log(_INITIAL_BOX_SIZE)).clamp(-3, 6).exp() / 2
        cell_centres = _get_cell_centres(features.shape[2], features.shape[3], features.device)
        centres = cell_centres + offsets * half_sizes.detach()
        boxes = torch.cat([centres - half_sizes, centres + half_sizes], -1)
        return self.class_layer(features).float(), boxes


@dataclass(frozen=True)
class HeadTargets:
    """The regression targets of an image of H x W cells. A batch has a leading dimension N."""

    heat_map: Tensor  # (H, W, K), a Gaussian with a peak of 1 for each object
    boxes: Tensor  # (H, W, 4), of the object that a cell belongs to
    box_weights: Tensor  # (H, W), which sum to 1 for each object
    class_weights: Tensor  # (H, W)


def build_targets(
    boxes: Tensor, class_ids: Tensor, num_classes: int, grid_size: tuple[int, int]
) -> HeadTargets:
    """Return the targets of one image. Even an object smaller than a cell gets a peak of 1.

    Args:
        boxes: (D, 4) XYXY in cells.
        class_ids: (D,).
        num_classes: K.
        grid_size: H and W.
    """
    heat_map = boxes.new_zeros(*grid_size, num_classes)
    if not len(boxes):
        zeros = boxes.new_zeros(grid_size)
        return HeadTargets(heat_map, boxes.new_zeros(*grid_size, 4), zeros, zeros + 1)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    deviations = ((boxes[:, 2:] - boxes[:, :2]) / 6).clamp(*_DEVIATION_RANGE)
    offsets = _get_cell_centres(*grid_size, boxes.device)[:, :, None] - centres  # (H, W, D, 2)
    distances = (offsets / deviations).square().sum(-1)
    gaussians = torch.exp((distances.amin((0, 1)) - distances) / 2)
    heat_map.scatter_reduce_(2, class_ids.expand_as(gaussians), gaussians, "amax")

    gaussians = gaussians * (gaussians > _FOREGROUND_THRESHOLD)
    peak_values, object_index = gaussians.max(2)
    object_areas = gaussians.sum((0, 1))[object_index]
    class_weights = torch.where(peak_values > 0, (_CELLS_PER_OBJECT / object_areas).clamp(max=1), 1)
    return HeadTargets(heat_map, boxes[object_index], peak_values / object_areas, class_weights)


def compute_loss(logits: Tensor, boxes: Tensor, targets: HeadTargets) -> Tensor:
    """Return the quality focal loss (Li et al. 2020) plus the GIoU loss, per object.

    Args:
        logits, boxes: the outputs of `DetectionHead`.
        targets: those of the same N images.
    """
    logits = logits.permute(0, 2, 3, 1)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets.heat_map, reduction="none")
    focal_loss = cross_entropy * (logits.sigmoid() - targets.heat_map).square()
    class_loss = (focal_loss.sum(-1) * targets.class_weights).sum()
    is_foreground = targets.box_weights > 0
    giou_loss = generalized_box_iou_loss(boxes[is_foreground], targets.boxes[is_foreground])
    box_loss = (giou_loss * targets.box_weights[is_foreground]).sum()
    return (class_loss + _BOX_LOSS_WEIGHT * box_loss) / targets.box_weights.sum().clamp(min=1)


def decode_detections(logits: Tensor, boxes: Tensor, image_index: int) -> BoxTable:
    """Return a detection for each local maximum of the heat map of one image.

    Args:
        logits: (K, H, W).
        boxes: (H, W, 4). Those of the 3 x 3 cells around a maximum are averaged by score.
        image_index: the value of the table's `image` column.
    """
    heat_map = logits.sigmoid()
    height, width = heat_map.shape[1:]
    peaks = heat_map * (F.max_pool2d(heat_map, 3, 1, 1) == heat_map)
    scores, indices = peaks.flatten().topk(min(_MAX_DETECTIONS, peaks.numel()))
    weights = heat_map.amax(0, keepdim=True).square().clamp(min=1e-12)
    boxes = F.avg_pool2d(boxes.permute(2, 0, 1) * weights, 3, 1, 1) / F.avg_pool2d(weights, 3, 1, 1)
    boxes = boxes.flatten(1).T[indices % (height * width)].cpu()
    boxes = (boxes / torch.tensor([width, height, width, height])).clamp(0, 1)
    class_ids = indices.cpu() // (height * width)
    image_column = torch.full_like(class_ids, image_index)
    table = BoxTable(image_column, class_ids, scores.cpu(), boxes, crowd=class_ids < 0)
    table = table.filter_by_score(_MIN_SCORE)
    return table[batched_nms(table.boxes, table.score, table.label, _NMS_IOU)]


def _build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Module:
    padding = dilation * (kernel_size // 2)
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def _get_cell_centres(height: int, width: int, device: torch.device) -> Tensor:
    """Return (height, width, 2) x and y coordinates."""
    columns = torch.arange(width, device=device)
    rows = torch.arange(height, device=device)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1) + 0.5
