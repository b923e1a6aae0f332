"""A detector's outputs in two views of one domain's images, from which a target is assessed.

Shapes: N images, D detections, F features.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from da_det.data.batches.scale_jitter import resize_image
from da_det.detectors import Detector
from da_det.evaluation.disagreement import find_best_matches
from da_det.evaluation.inference import extract_detections, iter_forward_passes, run_inference
from da_det.layers.styles import compute_appearance_statistics
from da_det.structures import BoxTable, ForwardPass, Record

_SECOND_VIEW_ZOOM = 0.8
_MIN_IOU = 0.5


@dataclass(frozen=True, eq=False)
class DomainOutputs:
    """The outputs for a sample of images. Scores are probabilities.

    Attributes:
        detections: the boxes in the unmodified images.
        second_view_detections: the boxes in their second view, mapped back onto them.
        early_features: (N, F) statistics of the first backbone stage, which responds to light and
            texture and hardly to the number of objects. For a detector that exposes no stage,
            the appearance statistics of the pixels.
        deep_features: (N, F) statistics of the last backbone stage. F is 0 without one.
    """

    detections: BoxTable
    second_view_detections: BoxTable
    early_features: Tensor
    deep_features: Tensor

    @property
    def num_images(self) -> int:
        return len(self.early_features)

    @cached_property
    def matched_scores(self) -> Tensor:
        """(D,) the second view's score for each of `detections`, or 0 if it lacks that box."""
        scores = torch.zeros(len(self.detections))
        row_counts = self.detections.image.bincount(minlength=self.num_images).tolist()
        image_rows = self.detections.image.argsort(stable=True).split(row_counts)
        second_views = self.second_view_detections.split_by_image(self.num_images)
        for rows, second_view in zip(image_rows, second_views, strict=True):
            matches = find_best_matches(self.detections[rows], second_view, _MIN_IOU, by="score")
            scores[rows] = F.pad(second_view.score, (0, 1))[matches]  # -1 selects the padding
        return scores


def compute_domain_outputs(
    detector: Detector, images: Iterable[Record], allows_flip: bool = True
) -> DomainOutputs | None:
    """Run `detector` on each image and on its downscaled view. Return None without any.

    Args:
        detector: in evaluation mode.
        images: mapped images. The result's tables number them from 0.
        allows_flip: whether the second view is also flipped horizontally.
    """
    numbered = (image | {"image_index": index} for index, image in enumerate(images))
    tables = []
    second_view_tables = []
    features = []
    for forward_pass in iter_forward_passes(detector, numbered):
        tables.append(extract_detections(detector, forward_pass))
        features.append(_pool_features(forward_pass))
        second_view_tables.append(_detect_second_view(detector, forward_pass.batch, allows_flip))
    if not tables:
        return None
    return DomainOutputs(
        detections=BoxTable.cat(tables),
        second_view_detections=BoxTable.cat(second_view_tables),
        early_features=torch.cat([early for early, _ in features]),
        deep_features=torch.cat([deep for _, deep in features]),
    )


def _detect_second_view(detector: Detector, images: list[Record], allows_flip: bool) -> BoxTable:
    views = []
    for image in images:
        pixels = resize_image(image["image"], _SECOND_VIEW_ZOOM)
        views.append(image | {"image": pixels.flip(-1) if allows_flip else pixels})
    detections = run_inference(detector, views)
    if not allows_flip:
        return detections
    left, top, right, bottom = detections.boxes.unbind(1)
    return replace(detections, boxes=torch.stack([1 - right, top, 1 - left, bottom], 1))


def _pool_features(forward_pass: ForwardPass) -> tuple[Tensor, Tensor]:
    """Return the `early_features` and the `deep_features` of a batch of equally sized images."""
    stages = [name for name in forward_pass.layout.stages if name in forward_pass.features]
    if stages:
        return _pool_stage(forward_pass, stages[0]), _pool_stage(forward_pass, stages[-1])
    images = [image["image"] for image in forward_pass.batch]
    statistics = torch.stack([compute_appearance_statistics(image) for image in images]).cpu()
    return statistics, statistics[:, :0]


def _pool_stage(forward_pass: ForwardPass, name: str) -> Tensor:
    """Return (N, 2 C): each channel's mean and standard deviation, without the padding."""
    values = forward_pass.features[name][:, :, forward_pass.valid(name)[0]].float()
    return torch.cat([values.mean(2), values.std(2, correction=0)], 1).cpu()
