"""Estimating the domain shift with the initial model, without target labels.

Shapes: N images, K classes.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from da_det.data.batches.loader import DomainLoader
from da_det.data.batches.scale_jitter import resize_image
from da_det.detectors import Detector
from da_det.domain_shift.types import Shift, Survey, is_scale_shifted
from da_det.domain_shift.zoom_search import MIN_SAMPLE_SIZE, search_zooms
from da_det.evaluation.inference import run_inference
from da_det.evaluation.matching import CONFIDENT_SCORE_THRESHOLD, count_confident_boxes
from da_det.layers.styles import APPEARANCE_STATISTICS, compute_appearance_statistics
from da_det.structures import SOURCE_DOMAIN, Batch, BoxTable, Record, infer_byte_range

_MIN_SIZE_BOXES = 20  # per domain, for box sizes to correct the scale
_NOISE_FLOOR = 0.5  # in grey levels, added to the standard deviation of an appearance statistic


@dataclass(frozen=True)
class DomainStatistics:
    """What is measured on the images of one domain. Lists are empty for an untrained detector."""

    appearance: Tensor  # (N, len(APPEARANCE_STATISTICS))
    has_byte_range: bool  # if False, `appearance` is not in grey levels
    best_zoom: float  # the zoom factor at which the detector is most confident
    class_zooms: list[float | None]  # the same per class, or None if it is rarely detected
    detections_per_image: list[float]  # per class, at `best_zoom`
    box_counts: Tensor  # (K,) confident boxes near `best_zoom`
    log_size_sums: Tensor  # (K,) the sum of those boxes' log sizes, in unzoomed pixels


def estimate_domain_shift(
    detector: Detector, loader: DomainLoader, num_images: int = 48, is_trained: bool = True
) -> Survey:
    """Estimate how each target differs from the source.

    A detector is most confident on objects of the size that it was trained on. If its confidence
    peaks at zoom 2 on the target and at zoom 1 on the source, the target's objects are half as
    large. Box sizes alone are biased, since it misses small objects and draws the others too
    large, so they only correct that estimate.

    Args:
        detector: in evaluation mode.
        loader: provides the source and target images.
        num_images: the sample size of the source, and of all targets together. A target gets at
            least 24 of them. The detector runs on only 24 if those give a precise estimate.
        is_trained: if False, the detector is not run and only the appearance is compared.
    """
    source_images = loader.sample(SOURCE_DOMAIN, num_images)
    source = measure_domain(detector, source_images, is_trained) if source_images else None
    images_per_target = max(
        math.ceil(num_images / len(loader.targets)), min(num_images, MIN_SAMPLE_SIZE)
    )
    shifts = []
    for domain in loader.targets:
        target = measure_domain(detector, loader.sample(domain, images_per_target), is_trained)
        shifts.append(compute_shift(source, target))
    if source is None:
        return Survey(shifts)

    labels = [image["instances"] for image in source_images]
    sizes = torch.cat([instances.gt_boxes.area().sqrt() for instances in labels])
    # A custom mapper may renumber the classes or create the labels, so its output counts too.
    mapped_classes = torch.cat([instances.gt_classes for instances in labels]).tolist()
    missing_classes = set(range(detector.layout.classes)) - {
        *mapped_classes,
        *loader.source_classes,
    }
    return Survey(
        shifts,
        source_detections_per_image=source.detections_per_image,
        source_labels_per_image=len(sizes) / len(source_images),
        small_object_size=sizes.quantile(0.25).item() if len(sizes) else 0.0,
        missing_classes=sorted(missing_classes) if is_trained else [],
    )


def measure_domain(detector: Detector, images: Batch, is_trained: bool = True) -> DomainStatistics:
    """Measure mapped `images`. `detector` and `is_trained` are as in `estimate_domain_shift`."""
    appearance = torch.stack([compute_appearance_statistics(image["image"]) for image in images])
    is_byte_range = infer_byte_range(image["image"] for image in images)
    if not is_trained:
        empty = torch.zeros(0)
        return DomainStatistics(appearance, is_byte_range, 1.0, [], [], empty, empty)

    num_classes = detector.layout.classes
    detections = search_zooms(detector, images)
    tables = detections.tables
    curves = detections.curves
    counts = count_confident_boxes(tables[round(2 * math.log2(curves.best_zoom))], num_classes)
    size_sums = torch.stack([_sum_box_sizes(x, images, num_classes) for x in tables.values()], 2)
    box_counts, log_size_sums = size_sums @ curves.weights
    return DomainStatistics(
        appearance=appearance,
        has_byte_range=is_byte_range,
        best_zoom=curves.best_zoom,
        class_zooms=curves.class_zooms,
        detections_per_image=(counts / detections.num_images).tolist(),
        box_counts=box_counts,
        log_size_sums=log_size_sums,
    )


def detect_at_source_scale(detector: Detector, images: Iterable[Record], shift: Shift) -> BoxTable:
    """Return the detections in mapped target `images`, resized so as to undo their `shift`."""
    if is_scale_shifted(shift.scale):
        images = (x | {"image": resize_image(x["image"], 1 / shift.scale)} for x in images)
    return run_inference(detector, images)


def compute_shift(source: DomainStatistics | None, target: DomainStatistics) -> Shift:
    """Compare `target` with `source`. Without a source, the reference zoom factor is 1."""
    source_zoom = source.best_zoom if source else 1.0
    zoom_ratio = source_zoom / target.best_zoom if any(target.class_zooms) else 1.0
    scale = _correct_scale(zoom_ratio, source, target) if source else zoom_ratio
    class_scales: list[float | None] = []
    for class_id, target_class_zoom in enumerate(target.class_zooms):
        source_class_zoom = source.class_zooms[class_id] if source else 1.0
        if source_class_zoom and target_class_zoom:
            class_scales.append(source_class_zoom / target_class_zoom * (scale / zoom_ratio))
        else:
            class_scales.append(None)
    z_scores = {}
    if source and source.has_byte_range:
        z_scores = _compute_z_scores(source.appearance, target.appearance)
    return Shift(scale, class_scales, target.detections_per_image, z_scores)


def _sum_box_sizes(detections: BoxTable, images: Batch, num_classes: int) -> Tensor:
    """Return (2, K): the number of confident boxes, and the sum of their log sizes."""
    confident = detections.filter_by_score(CONFIDENT_SCORE_THRESHOLD)
    image_areas = torch.tensor([image["image"][0].numel() for image in images])
    areas = (confident.boxes[:, 2:] - confident.boxes[:, :2]).prod(1) * image_areas[confident.image]
    terms = torch.stack([torch.ones_like(areas), areas.clamp(min=1).log() / 2])
    return torch.zeros(2, num_classes).index_add_(1, confident.label, terms)


def _correct_scale(scale: float, source: DomainStatistics, target: DomainStatistics) -> float:
    """Lower a shifted `scale` to the ratio of the box sizes, without reversing its direction.

    Both estimates are biased upwards: noise and blur raise the confidence on a downscaled image,
    and the missed objects are the small ones. So the lower estimate is the better one.
    """
    class_weights = source.box_counts.minimum(target.box_counts)
    if not is_scale_shifted(scale) or class_weights.sum() < _MIN_SIZE_BOXES:
        return scale
    log_ratios = target.log_size_sums / target.box_counts - source.log_size_sums / source.box_counts
    size_ratio = ((log_ratios * class_weights).nansum() / class_weights.sum()).exp().item()
    if scale > 1:
        size_ratio = max(size_ratio, 1.0)
    return min(scale, size_ratio)


def _compute_z_scores(source: Tensor, target: Tensor) -> dict[str, float]:
    variance = (source.var(0, correction=0) + target.var(0, correction=0)) / 2
    z_scores = (target.mean(0) - source.mean(0)) / (variance + _NOISE_FLOOR**2).sqrt()
    return dict(zip(APPEARANCE_STATISTICS, z_scores.tolist(), strict=True))
