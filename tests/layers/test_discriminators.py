import pytest
import torch
from helpers import compute_r1_penalty, randomize_weights
from torch.testing import assert_close

from da_det.layers.discriminators import ImageDiscriminator, InstanceDiscriminator


def get_weight_shapes(module):
    return [tuple(value.shape[:2]) for name, value in module.named_parameters() if "weight" in name]


def test_on_vgg16_the_layers_have_the_papers_sizes_and_deviations():
    assert get_weight_shapes(ImageDiscriminator(512)) == [(512, 512), (1, 512)]
    assert get_weight_shapes(ImageDiscriminator(256, scale=4)) == [(512, 1024), (1, 512), (64, 256)]
    assert get_weight_shapes(ImageDiscriminator(512, scale=2)) == [
        (512, 1024),
        (1, 512),
        (256, 512),
    ]
    instance = InstanceDiscriminator(4096, paper=True)
    assert get_weight_shapes(instance) == [(1024, 4096), (1024, 1024), (1, 1024)]
    parameters = [*ImageDiscriminator(512, 2, paper=True).parameters(), *instance.parameters()]
    deviations = [value.std().item() for value in parameters if value.dim() > 1]
    assert deviations == pytest.approx([0.001, 0.001, 0.001, 0.01, 0.01, 0.05], rel=0.1)


def test_scale_reduction_turns_cells_into_channels_and_crops_the_rest():
    layer = ImageDiscriminator(3, scale=2, paper=True)
    x = torch.randn(2, 3, 5, 7)
    is_valid = torch.ones(2, 5, 7, dtype=torch.bool)
    is_valid[1, :, 3:] = False
    features, image_indices = layer.extract_locations(x, is_valid)
    assert image_indices.tolist() == [0] * 6 + [1] * 2
    assert_close(features[5], layer.reduction(x).relu()[0, :, 2:4, 4:6].flatten())


def test_the_default_discriminator_is_invariant_to_shifting_and_scaling_all_features():
    discriminator = InstanceDiscriminator(8).eval()
    features = torch.randn(20, 8)
    assert_close(
        discriminator.prepare_inputs(1000 * features + torch.randn(8)),
        discriminator.prepare_inputs(features),
    )


def test_the_penalty_is_half_the_squared_gradient_norm_and_does_not_train_the_features():
    discriminator = randomize_weights(InstanceDiscriminator(8))
    features = torch.randn(20, 8, requires_grad=True)
    penalty = discriminator.compute_penalty(discriminator.prepare_inputs(features))
    assert_close(penalty, compute_r1_penalty(discriminator, features))
    penalty.backward()
    assert features.grad is None


def test_the_instance_discriminator_has_dropout_in_training():
    discriminator = InstanceDiscriminator(8)
    features = torch.randn(20, 8)
    assert not torch.equal(discriminator(features), discriminator(features))
    assert torch.equal(discriminator(features, dropout=False), discriminator.eval()(features))
