"""A linear layer with a huge weight, such as fc6, on a CPU."""

from typing import Any

import torch
from torch import Tensor

from model.ops import cpu

ROWS = 512  # of the weight's gradient, at once in 16 bits


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """For `[N, inputs]` and fp32 weights. The products are of `x`'s type."""
    if x.dtype != torch.float32:
        return _In16Bits.apply(x, weight) + bias.to(x.dtype)
    if cpu.AVX512 and torch.backends.mkldnn.is_available() and len(x):
        return _ByOneDNN.apply(x, weight) + bias
    # With few rows, BLAS is up to a third faster with the weight on the left.
    return torch.addmm(bias[:, None], weight, x.T).T


def _times_transposed(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")


class _ByOneDNN(torch.autograd.Function):
    """PyTorch's BLAS leaves AVX-512 unused on AMD's CPUs, and runs at half the speed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _times_transposed(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_x, wants_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _times_transposed(grad, weight.T) if wants_x else None,
            _times_transposed(grad.T, x.T) if wants_weight else None,
        )


class _In16Bits(torch.autograd.Function):
    """As autocast does it, but no whole 16-bit copy is alive beside the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.copies = [weight.to(x.dtype)]
        return x @ ctx.copies[0].T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = grad @ (ctx.copies.pop() if ctx.copies else weight.to(x.dtype))
        if not ctx.needs_input_grad[1]:
            return grad_x, None
        grad_weight = torch.empty_like(weight)
        for rows, own in zip(grad_weight.split(ROWS), grad.T.split(ROWS), strict=True):
            rows.copy_(own @ x)
        return grad_x, grad_weight
