"""A 3x3 convolution for CPUs that picks its algorithm for each call, forward and backward.

Only a few hundred anchors and RoIs are trained in each picture, so the gradient that reaches the
RPN's layer, and often a pyramid's, is zero at nearly every cell. Those cells are skipped.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from model.ops import winograd

SPARSE = 0.2  # share of cells with a gradient, below which gathering them is quicker
PROBE = 61  # every so many cells are looked at first; a prime, so that they spread over the map


class Convolution3x3(torch.autograd.Function):
    """Stride 1 and padding 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if winograd.suits_winograd(x, min(weight.shape[:2])):
            return winograd.convolve(x, weight, bias)
        return F.conv2d(x, weight, bias, padding=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        if (cells := _few_cells(grad)) is not None:
            return _sparse_gradients(x, weight, grad, cells, wants_x, wants_bias)
        if not winograd.suits_winograd(x, min(weight.shape[:2])):
            geometry = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1, ctx.needs_input_grad)
            return torch.ops.aten.convolution_backward(grad, x, weight, [len(weight)], *geometry)
        return (
            winograd.convolve(grad, weight.transpose(0, 1).flip(2, 3), None) if wants_x else None,
            winograd.weight_gradient(x, grad) if wants_weight else None,
            grad.sum((0, 2, 3)) if wants_bias else None,
        )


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
