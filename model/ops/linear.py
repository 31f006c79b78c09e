"""An fp32 linear layer with a huge weight, such as fc6, on a CPU."""

from typing import Any

import torch
from torch import Tensor

from model.ops import cpu


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """For `[N, inputs]`."""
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
