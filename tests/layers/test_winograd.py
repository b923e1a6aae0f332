import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from da_det.layers.winograd import winograd_conv2d


@given(st.integers(1, 3), st.integers(1, 70), st.integers(1, 70), st.booleans(), st.booleans())
@example(2, 64, 64, True, True)  # whole tiles, in several bands
@example(40, 7, 7, True, False)  # several images to a chunk, in several chunks
def test_values_and_gradients_are_those_of_a_convolution(
    num_images, height, width, has_bias, is_channels_last
):
    x = torch.randn(num_images, 5, height, width)
    x = x.contiguous(memory_format=torch.channels_last) if is_channels_last else x
    inputs = [x, torch.randn(6, 5, 3, 3), *([torch.randn(6)] if has_bias else [])]
    grad_output = torch.randn(num_images, 6, height, width)

    def compute_output_and_gradients(convolve, dtype):
        leaves = [value.to(dtype).requires_grad_() for value in inputs]
        y = convolve(*leaves)
        return y, *torch.autograd.grad(y, leaves, grad_output.to(dtype))

    references = compute_output_and_gradients(
        lambda *leaves: F.conv2d(*leaves, padding=1), torch.float64
    )
    results = compute_output_and_gradients(winograd_conv2d, torch.float32)
    for actual, expected in zip(results, references, strict=True):
        assert (actual - expected).abs().max() < 2e-5 * expected.abs().max().clamp(min=1)


@pytest.mark.parametrize("trainable_index", [0, 1])
def test_either_input_may_be_frozen(trainable_index):
    inputs = [torch.randn(1, 4, 9, 9), torch.randn(4, 4, 3, 3)]
    leaf = inputs[trainable_index].requires_grad_()
    actual = torch.autograd.grad(winograd_conv2d(*inputs).square().sum(), leaf)
    expected = torch.autograd.grad(F.conv2d(*inputs, padding=1).square().sum(), leaf)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-4)
