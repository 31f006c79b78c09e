"""The gradients of a depthwise convolution on a CPU, where oneDNN's are slow, above all in bf16."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional as F

from model.ops import cpu
from model.ops.simd import kernel, step


@step
def _add_row(x: Any, w: Any, grad: Any, stride: int, pad: int, grad_x: Any, grad_w: Any) -> None:
    """What one row of the filters did to one row of the map. All are `[columns, C]`."""
    for j in range(len(w)):
        for column in range(len(grad)):
            at = column * stride + j - pad
            if 0 <= at < len(x):
                for c in range(x.shape[1]):
                    grad_x[at, c] += grad[column, c] * w[j, c]
                    grad_w[j, c] += grad[column, c] * x[at, c]


@kernel
def _gradients(x: Any, w: Any, grad: Any, stride: int, pad: int, grad_x: Any, grad_w: Any) -> None:
    """Each thread takes some rows of the input, and sums the filters' gradient for itself."""
    threads, lines = len(grad_w), len(x) * x.shape[1]
    for thread in prange(threads):
        end = np.int64(thread + 1) * lines // threads
        for line in range(np.int64(thread) * lines // threads, end):
            b, y = divmod(line, x.shape[1])
            for i in range(len(w)):
                row, rest = divmod(y + pad - i, stride)
                if rest == 0 and 0 <= row < grad.shape[1]:
                    sums = grad_x[b, y], grad_w[thread, i]
                    _add_row(x[b, y], w[i], grad[b, row], stride, pad, *sums)


class Depthwise(torch.autograd.Function):
    """With the same stride and padding along both sides."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, pad: int
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, pad
        return F.conv2d(x, weight, bias, stride, pad, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x, grad = cpu.channels_last(x.float()), cpu.channels_last(grad.float())
        w = weight[:, 0].permute(1, 2, 0).float().contiguous()
        grad_x, grad_w = torch.zeros_like(x), w.new_zeros(torch.get_num_threads(), *w.shape)
        _gradients(x, w, grad, *ctx.geometry, grad_x, grad_w)
        grad_bias = grad.sum((0, 1, 2)) if ctx.needs_input_grad[2] else None
        grad_weight = grad_w.sum(0).permute(2, 0, 1)[:, None]
        return grad_x.permute(0, 3, 1, 2), grad_weight, grad_bias, None, None
