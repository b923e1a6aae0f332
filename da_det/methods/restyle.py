"""Pixel-level adaptation from source to target."""

from collections.abc import Iterator
from itertools import cycle

import torch
from torch import Tensor

from da_det.data.batches.strong_augmentation import blur_image, sample_uniform
from da_det.layers.styles import transfer_style
from da_det.methods.base import METHODS, Method
from da_det.methods.colour_cue import preserve_colour_cue
from da_det.structures import Batch, Record, get_original_pixels, is_target, replace_pixels


@METHODS.register("restyle")
class Restyle(Method):
    """Transfers the local colour and contrast of a target image to each source image of a batch.

    The geometry is unchanged, so the boxes stay valid. The strength varies from 0 to 1, so that the
    detector covers the source, the target and intermediate styles. An image is restyled with a
    probability equal to the appearance-shift score, since without a shift the transfer would only
    perturb cues that both domains share.
    """

    reads_target = False
    supports_adamw = True

    def change_batch(self, batch: Batch) -> Batch:
        references = iter_style_references(batch)
        return [
            record if is_target(record) else self._restyle_record(record, next(references))
            for record in batch
        ]

    def _restyle_record(self, record: Record, reference: Record) -> Record:
        if sample_uniform() >= self.survey.get_shift(reference["domain"]).appearance_shift:
            return record
        boxes = record["instances"].gt_boxes.tensor
        pixels = transfer_style_randomly(record["image"], get_original_pixels(reference), boxes)
        return replace_pixels(record, pixels)


def iter_style_references(batch: Batch) -> Iterator[Record]:
    """Cycle through the target records of `batch`, shuffled if they outnumber the source's."""
    targets = [record for record in batch if is_target(record)]
    if 2 * len(targets) > len(batch):
        targets = [targets[index] for index in torch.randperm(len(targets))]
    return cycle(targets)


def transfer_style_randomly(pixels: Tensor, reference: Tensor, boxes: Tensor) -> Tensor:
    """Apply `transfer_style` with a random strength: 1 for 50% of images, and 0 for 10%.

    Contrast does not distinguish a low-contrast edge from a blurred one, so a random blur follows.

    Args:
        pixels: (C, H, W), the image to restyle.
        reference: (C, H', W'), the image whose style is transferred.
        boxes: (D, 4) XYXY, the objects in `pixels`, whose colour cue is preserved.
    """
    strength = min(max(sample_uniform(-0.25, 2.25), 0), 1)
    restyled = preserve_colour_cue(pixels, transfer_style(pixels, reference), boxes)
    restyled = blur_image(restyled, sample_uniform(0.2, 2.8))
    return pixels.float().lerp(restyled, strength)
