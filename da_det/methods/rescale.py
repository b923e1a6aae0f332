"""Scale jitter of source images towards the target's object sizes."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable

from da_det.data.batches.scale_jitter import rescale_labelled_image, sample_log_uniform
from da_det.domain_shift.types import is_scale_shifted
from da_det.errors import SetupError
from da_det.methods.base import METHODS, Method
from da_det.structures import Batch, DetectorOutputSpec, Record, is_target

_MAX_FACTOR = 4.0  # of enlargement and of reduction


@METHODS.register("rescale")
class Rescale(Method):
    """Resizes each source image, so that ground-truth boxes cover the target's object sizes.

    A detector's boxes are biased towards the sizes that it trained on. The scale factor is sampled
    log-uniformly. If the survey finds the image's classes r times as large in the target, the range
    is 1 to r^2, with a margin at both ends. That centres it on the target's scale, includes the
    source's, and tolerates an underestimated shift. Without a scale shift, the range is the
    margin in both directions.

    The range is clipped so that the image's median object is not smaller than the target's small
    objects, since unrecognisable objects cause false positives.
    """

    reads_target = False
    supports_adamw = True

    @configurable
    def __init__(self, *, layout: DetectorOutputSpec | None = None, margin: float = 1.25) -> None:
        """
        Args:
            layout: unused.
            margin: as `DA.RESCALE.MARGIN`.
        """
        super().__init__()
        if margin < 1:
            raise SetupError(f"DA.RESCALE.MARGIN must be at least 1; got {margin}.")
        self.margin = margin

    @classmethod
    def from_config(cls, cfg: CfgNode, layout: DetectorOutputSpec) -> dict[str, Any]:
        return {"margin": cfg.DA.RESCALE.MARGIN}

    def change_batch(self, batch: Batch) -> Batch:
        return [record if is_target(record) else self._rescale_record(record) for record in batch]

    def _rescale_record(self, record: Record) -> Record:
        factor = sample_log_uniform(*self.sample_factor_range(record))
        return rescale_labelled_image(record, factor)

    def sample_factor_range(self, record: Record) -> tuple[float, float]:
        """Return the range of scale factors of a source `record`, for a randomly chosen target."""
        instances = record["instances"]
        shift = self.survey.shifts[int(torch.randint(len(self.survey.shifts), ()))]
        class_ids = instances.gt_classes.unique().tolist()
        scales = [shift.get_class_scale(class_id) for class_id in class_ids] or [shift.scale]
        min_scale = min(1, *scales)
        max_scale = max(1, *scales)

        min_factor = 1 / self.margin
        max_factor = self.margin
        if is_scale_shifted(min_scale):
            min_factor = max(min_scale**2 / self.margin, 1 / _MAX_FACTOR)
            max_factor = self.margin**0.5
        if is_scale_shifted(max_scale):
            if not is_scale_shifted(min_scale):
                min_factor = self.margin**-0.5
            max_factor = min(max_scale**2 * self.margin, _MAX_FACTOR)
        if len(instances):
            median_size = instances.gt_boxes.area().median().sqrt().item()
            small_object_factor = self.survey.small_object_size * min_scale / median_size
            min_factor = min(max(min_factor, small_object_factor), 1)
        return min_factor, max_factor
