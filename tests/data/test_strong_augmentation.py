import torch
from torch.testing import assert_close

from da_det.data.batches.strong_augmentation import distort_image, erase_rectangles, mask_patches


def test_distort_image_preserves_uniformity_and_hue():
    image = torch.tensor([120, 90, 60], dtype=torch.uint8).view(3, 1, 1).expand(3, 40, 40)
    distorted = torch.stack([distort_image(image) for _ in range(50)])
    assert distorted.std((2, 3)).max() < 1e-3
    red, green, blue = distorted[:, :, 0, 0].T
    assert_close(red - green, green - blue, atol=1e-3, rtol=0)
    assert (red - green).max() > 30  # Some samples are more saturated than the input.
    assert (red - green).min() < 1e-3  # Some are grayscale.


def test_erase_rectangles_copies_its_input_and_erases_a_bounded_fraction():
    image = torch.full((3, 50, 80), 300.0)
    fractions = torch.stack([(erase_rectangles(image) != 300).float().mean() for _ in range(200)])
    assert (image == 300).all()
    assert fractions.max() <= 0.6
    assert 0.1 < fractions.mean() < 0.2


def test_mask_patches_zeroes_half_of_the_patches():
    masked = mask_patches(torch.ones(3, 640, 650))[:, :, :640]
    patch_means = masked.view(3, 20, 32, 20, 32).mean((0, 2, 4))
    assert set(patch_means.flatten().tolist()) == {0, 1}
    assert 0.4 < patch_means.mean() < 0.6
