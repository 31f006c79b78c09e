"""A 3x3 convolution for CPUs that picks its algorithm for each call, forward and backward.

Only a few hundred anchors and RoIs are trained in each picture, so the gradient that reaches the
RPN's layer, and often a pyramid's, is zero at nearly every cell. Those cells are skipped.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from model.ops import cpu

SPARSE = 0.2  # share of cells with a gradient, below which gathering them is quicker
PROBE = 61  # every so many cells are looked at first; a prime, so that they spread over the map
LEAST_CHANNELS = 32  # with fewer, transforming the tiles costs more than it saves
LEAST_CELLS = 150  # and with fewer of these, transforming the weights does
MANY_CHANNELS, MANY_CELLS = 128, 1000  # the same two limits, against 16-bit products


def _cells(x: Tensor) -> int:
    return len(x) * x.shape[2:].numel()


def suits_winograd(x: Tensor) -> bool:
    return x.shape[1] >= LEAST_CHANNELS and _cells(x) >= LEAST_CELLS and cpu.has_kernels(x)


def quickest_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Under autocast. Winograd's algorithm needs fp32, and still wins unless the CPU has AMX."""
    wins = min(weight.shape[:2]) >= MANY_CHANNELS
    if weight.requires_grad and torch.is_grad_enabled():
        # Casts then cost twice as much, and the gradient has to suit the kernels too.
        wins &= _cells(x) >= LEAST_CELLS and len(weight) % cpu.LANES == 0
    else:
        wins &= _cells(x) >= MANY_CELLS
    wins = wins and not torch.cpu._is_amx_tile_supported() and cpu.has_kernels(x[:0].float())
    return torch.float32 if wins else torch.get_autocast_dtype("cpu")


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    # The kernels check no bounds, so a mismatch is left for PyTorch to name.
    if not (suits_winograd(x) and (weight.shape[1], weight.dtype) == (x.shape[1], x.dtype)):
        y = F.conv2d(x, weight, bias, padding=1)
        return y.relu_() if relu else y
    from model.ops.winograd import convolve

    y = convolve(cpu.channels_last(x), cpu.channels_last(weight), bias, relu)
    # Detached, it is no view in autograd's eyes, and the next layer may work on it in place.
    return y[..., : len(weight)].contiguous().permute(0, 3, 1, 2).detach()


class Convolution3x3(torch.autograd.Function):
    """Stride 1 and padding 1, and perhaps a ReLU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        y = _convolve(x, weight, bias, relu)
        ctx.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    @torch.autocast("cpu", enabled=False)  # the types are as the forward pass chose them
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rectified = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = wants = ctx.needs_input_grad[:3]
        if rectified is not None:
            grad = torch.ops.aten.threshold_backward(grad, rectified, 0)
        if (cells := _few_cells(grad)) is not None:
            return *_sparse_gradients(x, weight, grad, cells, wants_x, wants_bias), None
        if not (suits_winograd(x) and suits_winograd(grad)):
            geometry = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1, wants)
            sizes = [len(weight)]
            return *torch.ops.aten.convolution_backward(grad, x, weight, sizes, *geometry), None
        from model.ops.winograd import convolve, weight_gradient

        x, grad, weight = map(cpu.channels_last, (x, grad, weight))
        return (
            convolve(grad, weight, backward=True).permute(0, 3, 1, 2) if wants_x else None,
            weight_gradient(x, grad).permute(0, 3, 1, 2) if wants_weight else None,
            grad.sum((0, 1, 2)) if wants_bias else None,
            None,
        )


def dilated(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, step: int) -> Tensor:
    """Cells that lie `step` apart form a small map of their own, on which nothing is dilated."""
    batch, _, height, width = x.shape
    cells = F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, -width % step, 0, -height % step))
    maps = cells.unflatten(2, (-1, step)).unflatten(1, (-1, step)).permute(0, 2, 4, 1, 3, 5)
    y = Convolution3x3.apply(maps.flatten(0, 2).permute(0, 3, 1, 2), weight, bias, relu)
    y = y.unflatten(0, (batch, step, step)).permute(0, 4, 1, 5, 2, 3).reshape(*cells.shape[:3], -1)
    return y[:, :height, :width].permute(0, 3, 1, 2).clone(memory_format=torch.channels_last)


def _few_cells(grad: Tensor) -> Tensor | None:
    """The picture, row and column `[3, N]` of each cell with a gradient, unless they are many."""
    if grad.flatten(2)[:, :, ::PROBE].any(1).float().mean() > SPARSE:
        return None
    touched = (grad.amax(1) != 0) | (grad.amin(1) != 0)
    return touched.nonzero().T if touched.float().mean() <= SPARSE else None


def _sparse_gradients(
    x: Tensor, weight: Tensor, grad: Tensor, cells: Tensor, wants_x: bool, wants_bias: bool
) -> tuple[Tensor | None, ...]:
    batch, channels, height, width = x.shape
    picture, row, column = cells
    rows = grad[picture, :, row, column]  # [N, outputs]

    around = torch.arange(-1, 2)
    ys, xs = row[:, None, None] + around[:, None], column[:, None, None] + around
    on_map = ((ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)).view(-1, 9, 1)
    places = (ys.clamp(0, height - 1) * width + xs.clamp(0, width - 1)).view(-1, 9)
    windows = x.flatten(2)[picture[:, None], :, places].mul_(on_map)  # [N, 9, channels]
    grad_weight = (rows.T @ windows.flatten(1)).view(-1, 3, 3, channels).permute(0, 3, 1, 2)

    grad_x = None
    if wants_x:
        shares = (rows @ weight.permute(0, 2, 3, 1).flatten(1)).view_as(windows).mul_(on_map)
        table = x.new_zeros(batch * height * width, channels)
        places = places + picture[:, None] * height * width
        table.index_add_(0, places.flatten(), shares.flatten(0, 1))
        grad_x = table.view(batch, height, width, channels).permute(0, 3, 1, 2)
    return grad_x, grad_weight, rows.sum(0) if wants_bias else None
