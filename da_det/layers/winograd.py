"""3x3 convolution with a quarter of the multiplications, for CPUs in float32.

Lavin and Gray 2016, "Fast Algorithms for Convolutional Neural Networks": each 4x4 output tile is
A [(G w G') * (B d B')] A' of its 6x6 input tile d. Summed over channels, the product in the middle
is 36 matrix products, and the backward pass is the same chain transposed.

Shapes: N images, C channels, T tiles.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The number of tiles per matrix product: enough for its speed, and few enough for the CPU cache.
_CHUNK_TILES = 128


def _build_transforms() -> tuple[Tensor, Tensor, Tensor]:
    """Return A (16, 36), G (36, 9) and B (36, 36), for tiles that are flattened to vectors."""
    # These interpolation points have about a third of the rounding error of 0, 1, -1, 2, -2.
    points = torch.tensor([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2], dtype=torch.float64)

    def build_vandermonde(num_columns: int) -> Tensor:
        point_at_infinity = torch.eye(num_columns)[-1:]
        return torch.cat([torch.vander(points, num_columns, increasing=True), point_at_infinity])

    def extend_to_2d(matrix: Tensor) -> Tensor:
        return torch.kron(matrix.contiguous(), matrix.contiguous()).float()

    return (
        extend_to_2d(build_vandermonde(4).T),
        extend_to_2d(build_vandermonde(3)),
        extend_to_2d(build_vandermonde(6).inverse().T),
    )


_A, _G, _B = _build_transforms()


def winograd_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.conv2d(x, weight, bias, padding=1)`, channels-last.

    Args:
        x: (N, C, H, W).
        weight: (C_out, C, 3, 3).
        bias: (C_out,) or None.
    """
    return _Winograd.apply(x, weight, bias)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        kernels = _transform_kernels(_G, weight.permute(0, 2, 3, 1).flatten(1, 2))
        kernels = kernels.transpose(0, 1)  # (36, C_out, C)
        ctx.save_for_backward(x, kernels if ctx.needs_input_grad[0] else None)
        output = torch.empty((len(x), len(weight), *x.shape[2:]), memory_format=torch.channels_last)
        for images, first_row, num_rows in _iter_chunks(x):
            tiles = _transform_tiles(_B, _read_tiles(x[images], first_row, num_rows, halo=1))
            tiles = _transform_tiles(_A, tiles @ kernels.mT)
            if bias is not None:
                tiles.add_(bias)
            _write_tiles(output[images], first_row, num_rows, tiles)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, kernels = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        num_images, channels, height, width = x.shape
        if needs_x:
            padded_size = (4 * _count_tiles(height) + 4, 4 * _count_tiles(width) + 4)
            padded_grad_x = x.new_zeros(num_images, *padded_size, channels)
        grad_x = grad_weight = grad_kernels = None
        for images, first_row, num_rows in _iter_chunks(x):
            grad_tiles = _read_tiles(grad_output[images], first_row, num_rows, halo=0)
            grad_product = _transform_tiles(_A.T, grad_tiles)
            if needs_x:
                grad_tiles = _transform_tiles(_B.T, grad_product @ kernels)
                _add_overlapping_tiles(padded_grad_x[images], first_row, num_rows, grad_tiles)
            if needs_weight:
                tiles = _transform_tiles(_B, _read_tiles(x[images], first_row, num_rows, halo=1))
                if grad_kernels is None:
                    grad_kernels = torch.bmm(grad_product.mT, tiles)
                else:
                    grad_kernels.baddbmm_(grad_product.mT, tiles)
        if needs_x:
            grad_x = padded_grad_x[:, 1 : height + 1, 1 : width + 1].permute(0, 3, 1, 2)
        if grad_kernels is not None:
            grad_weight = _transform_kernels(_G.T, grad_kernels.transpose(0, 1))
            grad_weight = grad_weight.unflatten(1, (3, 3)).permute(0, 3, 1, 2)
        return grad_x, grad_weight, grad_output.sum((0, 2, 3)) if needs_bias else None


def _count_tiles(num_pixels: int) -> int:
    return math.ceil(num_pixels / 4)


def _iter_chunks(x: Tensor) -> Iterator[tuple[slice, int, int]]:
    """Yield (images, first tile row, number of tile rows): several images, or a band of one."""
    num_rows = _count_tiles(x.shape[2])
    tiles_per_image = num_rows * _count_tiles(x.shape[3])
    images_per_chunk = max(_CHUNK_TILES // tiles_per_image, 1)
    rows_per_chunk = math.ceil(num_rows / max(round(tiles_per_image / _CHUNK_TILES), 1))
    for first_image in range(0, len(x), images_per_chunk):
        images = slice(first_image, first_image + images_per_chunk)
        for first_row in range(0, num_rows, rows_per_chunk):
            yield images, first_row, min(rows_per_chunk, num_rows - first_row)


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Apply `matrix` along the first axis of (pixels, T, C) `tiles`."""
    return (matrix @ tiles.flatten(1)).view(-1, *tiles.shape[1:])


def _transform_kernels(matrix: Tensor, kernels: Tensor) -> Tensor:
    """Apply `matrix` along the middle axis of (C_out, pixels, C) `kernels`."""
    return torch.bmm(matrix.expand(len(kernels), -1, -1), kernels)


def _read_tiles(x: Tensor, first_row: int, num_rows: int, halo: int) -> Tensor:
    """Return (pixels, T, C): a band of (N, C, H, W) `x` as 4x4 tiles with a border of `halo`."""
    tile_size = 4 + 2 * halo
    height, width = x.shape[2:]
    top = 4 * first_row - halo
    bottom = 4 * (first_row + num_rows) + halo
    band = x[:, :, max(top, 0) : bottom].permute(0, 2, 3, 1)
    padding = (halo, 4 * _count_tiles(width) - width + halo, max(-top, 0), max(bottom - height, 0))
    if any(padding):
        band = F.pad(band, (0, 0, *padding))
    tiles = band.unfold(1, tile_size, 4).unfold(2, tile_size, 4).permute(4, 5, 0, 1, 2, 3)
    return tiles.reshape(tile_size**2, -1, x.shape[1]).contiguous()


def _write_tiles(output: Tensor, first_row: int, num_rows: int, tiles: Tensor) -> None:
    """Write (16, T, C) `tiles` into a band of (N, C, H, W) `output`, cropped to its size."""
    band = output[:, :, 4 * first_row : 4 * (first_row + num_rows)].permute(0, 2, 3, 1)
    num_images, height, width, channels = band.shape
    pixels = tiles.view(4, 4, num_images, num_rows, -1, channels).permute(2, 3, 0, 4, 1, 5)
    if height % 4 == width % 4 == 0:
        band.view(pixels.shape).copy_(pixels)
    else:
        band.copy_(pixels.reshape(num_images, 4 * num_rows, -1, channels)[:, :height, :width])


def _add_overlapping_tiles(output: Tensor, first_row: int, num_rows: int, tiles: Tensor) -> None:
    """Add (36, T, C) `tiles` to (N, H, W, C) `output`, in four parts without internal overlap."""
    num_images, _, width, channels = output.shape
    grid = output.view(num_images, -1, 4, width // 4, 4, channels)
    grid = grid[:, first_row : first_row + num_rows + 1]
    pixels = tiles.view(6, 6, num_images, num_rows, -1, channels).permute(2, 3, 0, 4, 1, 5)
    grid[:, :-1, :, :-1] += pixels[:, :, :4, :, :4]
    grid[:, :-1, :, 1:, :2] += pixels[:, :, :4, :, 4:]
    grid[:, 1:, :2, :-1] += pixels[:, :, 4:, :, :4]
    grid[:, 1:, :2, 1:, :2] += pixels[:, :, 4:, :, 4:]
