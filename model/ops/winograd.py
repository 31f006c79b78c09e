"""Faster fp32 3x3 convolutions on CPUs, by Winograd's minimal filtering (Lavin and Gray 2016).

Direct convolution already runs near a CPU's peak, so only fewer multiplications help. NNPACK,
which ships inside PyTorch, convolves large maps. Small maps, and the weight's gradient, are done
here with matrix products.
"""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

# F(4x4, 3x3): a 4x4 tile of output is A' [(G' w G) * (B x B')] A, for a 6x6 tile x of input.
_B = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_A = torch.tensor(
    [[1.0, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]]
)
_G = torch.tensor([[6.0, -4, -4, 1, 1, 0], [0, -4, 4, 2, -2, 0], [0, -4, -4, 4, 4, 24]]) / 24
_GG = torch.kron(_G, _G)  # along both axes of a flattened filter at once

TILES_AT_ONCE = 512  # keeps the transformed tiles in the cache
CELLS_PER_CHANNEL = 2  # on fewer, transforming the weights costs more than it saves
NNPACK_CELLS = 5000  # its larger tiles win on maps from this size; it redoes the weights for each


@cache
def min_channels() -> float:
    """The narrowest layer on which Winograd beats direct convolution on this CPU."""
    if not torch.backends.nnpack.is_available():  # this call also initialises NNPACK
        return math.inf
    return {"AVX2": 64, "AVX512": 128}.get(torch.backends.cpu.get_cpu_capability(), math.inf)


def suits_winograd(x: Tensor, channels: int) -> bool:
    """`channels` is the fewer of the layer's inputs and outputs."""
    large = len(x) * x.shape[2:].numel() >= CELLS_PER_CHANNEL * channels
    return large and channels >= min_channels() and x.dtype == torch.float32


def suits_nnpack(x: Tensor) -> bool:
    return x.shape[2:].numel() >= NNPACK_CELLS


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not suits_nnpack(x):
        return _convolve_tiles(x, weight, bias)
    # NNPACK's algorithm for batches is slow for small ones, so pictures go one at a time.
    weight = weight.contiguous()
    outputs = [
        torch._nnpack_spatial_convolution(image.contiguous(), weight, bias, [1, 1])
        for image in x.split(1)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _tiles(x: Tensor, border: int) -> Tensor:
    """`[B, C, H, W]` as `[side, side, B, rows, columns, C]`: 4x4 tiles with a border around."""
    batch, channels, height, width = x.shape
    shape = [math.ceil(side / 4) * 4 + 2 * border for side in (height, width)]
    padded = x.new_empty(batch, *shape, channels)
    padded[:, border : border + height, border : border + width] = x.permute(0, 2, 3, 1)
    padded[:, :border], padded[:, border + height :] = 0, 0
    padded[:, :, :border], padded[:, :, border + width :] = 0, 0
    side = 4 + 2 * border
    return padded.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)


def _parts(tiles: Tensor) -> Iterator[Tensor]:
    """Views of some pictures, or of some rows of one, with few enough tiles in each."""
    rows, columns = tiles.shape[3:5]
    for pictures in tiles.split(max(TILES_AT_ONCE // (rows * columns), 1), 2):
        yield from pictures.split(max(TILES_AT_ONCE // columns, 1), 3)


def _transform(matrix: Tensor, tiles: Tensor) -> Tensor:
    """The matrix along both of the first two axes. The result is `[side * side, tiles, C]`."""
    side, channels = matrix.shape[1], tiles.shape[-1]
    down = (matrix @ tiles.reshape(side, -1)).view(len(matrix), side, -1)
    return (matrix @ down).view(len(matrix) ** 2, -1, channels)


def _convolve_tiles(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    batch, inputs, height, width = x.shape
    outputs, tiles = len(weight), _tiles(x, border=1)
    filters = (_GG.T @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, outputs, inputs).mT
    y = x.new_empty(batch, tiles.shape[3], 4, tiles.shape[4], 4, outputs)
    for part, result in zip(_parts(tiles), _parts(y.permute(2, 4, 0, 1, 3, 5)), strict=True):
        products = torch.bmm(_transform(_B, part), filters)
        if bias is not None:
            products[7] += bias  # A carries this one product to all 16 outputs unchanged
        result.copy_(_transform(_A.T, products).view(result.shape))
    y = y.view(batch, 4 * tiles.shape[3], -1, outputs)[:, :height, :width]
    return y.permute(0, 3, 1, 2).clone(memory_format=torch.channels_last)


def weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    inputs, outputs = x.shape[1], grad.shape[1]
    total, keep = x.new_empty(36, outputs, inputs), 0  # the first product overwrites it
    for xs, grads in zip(_parts(_tiles(x, border=1)), _parts(_tiles(grad, border=0)), strict=True):
        total, keep = total.baddbmm_(_transform(_A, grads).mT, _transform(_B, xs), beta=keep), 1
    return (_GG @ total.view(36, -1)).view(3, 3, outputs, inputs).permute(2, 3, 0, 1)
