"""Faster fp32 3x3 convolutions on CPUs, by Winograd's minimal filtering (Lavin and Gray 2016).

Direct convolution already runs near a CPU's peak, so only fewer multiplications help. NNPACK,
which ships inside PyTorch, gives the output and the input's gradient. The weight's gradient is
computed here. Everywhere else (GPU, bf16, narrow layers, small maps) the layers are PyTorch's.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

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
def _min_channels() -> float:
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
    total = x.new_zeros(36, outputs, inputs)
    for image, image_grad in zip(x, grad, strict=True):
        x_tiles, grad_tiles = _tiles(image, border=1), _tiles(image_grad, border=0)
        rows = max(TILES_AT_ONCE // x_tiles.shape[3], 1)
        for xs, grads in zip(x_tiles.split(rows, 2), grad_tiles.split(rows, 2), strict=True):
            xs = (_B @ xs.reshape(36, -1)).view(36, -1, inputs)
            grads = (_A @ grads.reshape(16, -1)).view(36, -1, outputs)
            total.baddbmm_(grads.mT, xs)
    return (_G @ total.view(36, -1)).view(3, 3, outputs, inputs).permute(2, 3, 0, 1)


class _Winograd(torch.autograd.Function):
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


def _is_cpu_fp32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class WinogradConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if _is_cpu_fp32(x) and x.shape[2:].numel() >= MIN_CELLS:
            if self.in_channels >= _min_channels():
                return _Winograd.apply(x, self.weight, self.bias)
            if self.out_channels >= _min_channels():
                # The next layer is NNPACK's. Changing layout is cheapest on this narrow side.
                return self._conv_forward(x.contiguous(), self.weight.contiguous(), self.bias)
        return super().forward(x)


class IndexFreeMaxPool2d(nn.MaxPool2d):
    """PyTorch's pooling is slow in NNPACK's layout, and finds indices even when none are needed."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or not x.is_cpu:
            return super().forward(x)
        rows = torch.maximum(x[..., :-1:2, :], x[..., 1::2, :])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


def use_winograd(network: nn.Module) -> None:
    """Switch the layers that qualify, in place. Parameters and their names stay as they are."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d:
            shape = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
            if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and layer.padding_mode == "zeros":
                layer.__class__ = WinogradConv2d
        elif type(layer) is nn.MaxPool2d:
            window = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
            if window == (2, 2, 0, 1) and not (layer.ceil_mode or layer.return_indices):
                layer.__class__ = IndexFreeMaxPool2d
