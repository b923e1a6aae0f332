"""Pixel-level adaptation from target to source."""

from typing import Any

import torch
from torch import Tensor

from da_det.layers.reversal import scale_gradient
from da_det.layers.styles import Translator, transfer_style
from da_det.methods.base import METHODS, Method
from da_det.methods.restyle import iter_style_references
from da_det.structures import ForwardPass, get_original_pixels, is_target

# The learning rate suits fine-tuning a detector, but the translator is trained from scratch.
_GRADIENT_SCALE = 10.0


@METHODS.register("translator")
class TargetToSource(Method):
    """A small network T before the detector that gives target images the source's appearance.

    With x a source image and x' the same image in the style of a target image:

        L = mean |T(x') - x| + mean |T(x) - x|

    T processes every image, in training and inference, so no domain label is needed.
    """

    needs = ("preprocessing",)
    reads_target = False
    training_only = False

    def attach(self, model: Any) -> None:
        model.translator = Translator(len(model.pixel_mean))

    def losses(self, forward_pass: ForwardPass) -> dict[str, Tensor]:
        source_images = [
            get_original_pixels(record) for record in forward_pass.batch if not is_target(record)
        ]
        if not source_images:  # a source-free run does not train the translator
            return {}
        translator = self.detector.model.translator
        references = iter_style_references(forward_pass.full_batch)
        errors = []
        for pixels, reference in zip(source_images, references, strict=False):
            restyled = transfer_style(pixels, get_original_pixels(reference))
            for inputs in (pixels, restyled):
                errors.append((translator(inputs) - pixels).abs().mean() / 255)
        loss = 2 * torch.stack(errors).mean()
        return {"loss_translator": scale_gradient(loss, _GRADIENT_SCALE)}
