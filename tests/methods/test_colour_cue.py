import pytest
import torch
from torch.testing import assert_close

from da_det.layers.styles import transfer_style
from da_det.methods.colour_cue import preserve_colour_cue

BOXES = torch.tensor([[16.0, 16, 48, 48]])
RED = (200, 40, 40)
GREEN = (60, 140, 60)


def make_image(background, foreground, noise=8.0):
    pixels = torch.tensor(background).float().view(-1, 1, 1).repeat(1, 64, 96)
    pixels[:, 16:48, 16:48] = torch.tensor(foreground).float().view(-1, 1, 1)
    return pixels + noise * torch.randn(1, 64, 96)


def measure_redness_contrast(pixels):
    redness = pixels[0] - pixels[1]
    return (redness[24:40, 24:40].mean() - redness[:, 64:].mean()).item()


def test_object_keeps_its_colour_contrast_and_takes_reference_brightness():
    pixels = make_image(GREEN, RED)
    reference = make_image((70, 110, 70), (70, 110, 70), noise=2.0)
    restyled = transfer_style(pixels, reference)
    actual = preserve_colour_cue(pixels, restyled, BOXES)
    expected = measure_redness_contrast(pixels)
    assert measure_redness_contrast(restyled) < expected / 4
    assert measure_redness_contrast(actual) == pytest.approx(expected, rel=0.05)
    cue = (torch.tensor(RED) - torch.tensor(GREEN)).float()
    cue = (cue - cue.mean()) / cue.norm()
    assert ((actual - pixels).permute(1, 2, 0) @ cue).abs().max() < 1
    assert_close(actual.mean(0), restyled.mean(0), atol=0.5, rtol=0)


@pytest.mark.parametrize(
    ("background", "foreground", "boxes"),
    [
        (GREEN, (100, 180, 100), BOXES),
        ((60,), (200,), BOXES),
        (GREEN, RED, BOXES[:0]),
        (GREEN, RED, torch.tensor([[0.0, 0, 96, 64]])),
    ],
    ids=["brightness cue", "one channel", "no object", "no background"],
)
def test_style_transfer_is_unchanged_without_colour_cue(background, foreground, boxes):
    pixels = make_image(background, foreground)
    reference = 255 * torch.rand_like(pixels)
    restyled = transfer_style(pixels, reference)
    assert_close(preserve_colour_cue(pixels, restyled, boxes), restyled)
