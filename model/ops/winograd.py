"""Faster fp32 3x3 convolutions on CPUs, by Winograd's minimal filtering (Lavin and Gray 2016).

Direct convolution already runs near a CPU's peak, so only fewer multiplications help. NNPACK,
which ships inside PyTorch, gives the output and the input's gradient. The weight's gradient is
computed here.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

# F(4x4, 3x3): a 4x4 tile of output is A' [(G w G') * (B' x B)] A, for a 6x6 tile x of input.
# Each matrix's Kronecker square applies it along both axes of a flattened tile at once.
_B, _G, _A = (
    torch.kron(matrix, matrix)
    for matrix in (
        torch.tensor(
            [
                [4.0, 0, -5, 0, 1, 0],
                [0, -4, -4, 1, 1, 0],
                [0, 4, -4, -1, 1, 0],
                [0, -2, -1, 2, 1, 0],
                [0, 2, -1, -2, 1, 0],
                [0, 4, 0, -5, 0, 1],
            ]
        ),
        torch.tensor([[6.0, -4, -4, 1, 1, 0], [0, -4, 4, 2, -2, 0], [0, -4, -4, 4, 4, 24]]) / 24,
        torch.tensor(
            [
                [1.0, 0, 0, 0],
                [1, 1, 1, 1],
                [1, -1, 1, -1],
                [1, 2, 4, 8],
                [1, -2, 4, -8],
                [0, 0, 0, 1],
            ]
        ),
    )
)

TILES_AT_ONCE = 512  # keeps the transformed tiles in the cache
MIN_CELLS = 1000  # on smaller maps, transforming the weights costs more than it saves


@cache
def min_channels() -> float:
    """The narrowest input on which Winograd beats direct convolution on this CPU."""
    if not torch.backends.nnpack.is_available():  # this call also initialises NNPACK
        return math.inf
    return {"AVX2": 64, "AVX512": 128}.get(torch.backends.cpu.get_cpu_capability(), math.inf)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # NNPACK's algorithm for batches is slow for small ones, so pictures go one at a time.
    weight = weight.contiguous()
    outputs = [
        torch._nnpack_spatial_convolution(image.contiguous(), weight, bias, [1, 1])
        for image in x.split(1)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _tiles(image: Tensor, border: int) -> Tensor:
    """`[C, H, W]` as `[side, side, rows, columns, C]`: 4x4 tiles, each with a border around it."""
    channels, height, width = image.shape
    shape = (math.ceil(side / 4) * 4 + 2 * border for side in (height, width))
    padded = image.new_zeros(*shape, channels)
    padded[border : border + height, border : border + width] = image.permute(1, 2, 0)
    side = 4 + 2 * border
    return padded.unfold(0, side, 4).unfold(1, side, 4).permute(3, 4, 0, 1, 2)


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    inputs, outputs = x.shape[1], grad.shape[1]
    total, keep = x.new_empty(36, outputs, inputs), 0  # the first product overwrites it
    for image, image_grad in zip(x, grad, strict=True):
        x_tiles, grad_tiles = _tiles(image, border=1), _tiles(image_grad, border=0)
        rows = max(TILES_AT_ONCE // x_tiles.shape[3], 1)
        for xs, grads in zip(x_tiles.split(rows, 2), grad_tiles.split(rows, 2), strict=True):
            xs = (_B @ xs.reshape(36, -1)).view(36, -1, inputs)
            grads = (_A @ grads.reshape(16, -1)).view(36, -1, outputs)
            total, keep = total.baddbmm_(grads.mT, xs, beta=keep), 1
    return (_G @ total.view(36, -1)).view(3, 3, outputs, inputs).permute(2, 3, 0, 1)


class WinogradConvolution(torch.autograd.Function):
    """A 3x3 convolution with stride 1 and padding 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            _convolve(grad, weight.transpose(0, 1).flip(2, 3), None) if wants_x else None,
            _weight_gradient(x, grad) if wants_weight else None,
            grad.sum((0, 2, 3)) if wants_bias else None,
        )
