"""RoI max pooling: a fixed grid of features from a box of any size."""

from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F

from model.ops import cpu, cuda, tracing

THREADS = 128


def roi_pool(features: Tensor, rois: Tensor, size: int, scale: float) -> Tensor:
    """Pool `[B, C, H, W]` under `[B, R, 4]` boxes into `[B * R, C, size, size]`.

    `scale` is the feature map's cells per pixel.
    """
    if cuda.has_kernels(features.device):
        return _KernelRoIPool.apply(features, rois, size, float(scale))
    if torch.jit.is_tracing():
        return tracing.RoIPool.apply(features, F.pad(rois[0], (1, 0)), size, scale)
    # torchvision wants one dtype for both, and 16 bits are too few for the coordinates.
    if cpu.has_kernels(wide := features.float()):
        pooled = _KernelRoIPool.apply(wide, rois, size, float(scale))
    else:
        pooled = torchvision.ops.roi_pool(wide, list(rois.float()), size, scale)
    return pooled.to(features.dtype)


def _launch(kernel: str, bins: Tensor, *arguments: cuda.Argument) -> None:
    """A block for each bin of `[B, R, size, size, C]`."""
    if bins.numel():
        name = f"{kernel}_{str(bins.dtype).removeprefix('torch.')}"
        cuda.launch("roi.cu", name, (bins.shape[1:4].numel(), len(bins)), THREADS, *arguments)


class _KernelRoIPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, rois: Tensor, size: int, scale: float) -> Tensor:
        features, rois = cpu.channels_last(features), rois.float().contiguous()
        _, height, width, channels = ctx.shape = features.shape
        pooled = features.new_empty(*rois.shape[:2], size, size, channels)
        if cuda.has_kernels(features.device):
            winners = torch.empty_like(pooled, dtype=torch.int32)
            geometry = (height, width, channels, size, scale)
            _launch("roi_pool", pooled, features, rois, *geometry, pooled, winners)
        else:
            from model.ops.pooling import pool_rois

            winners = torch.empty_like(pooled if ctx.needs_input_grad[0] else pooled[:0])
            pool_rois(features, rois, scale, pooled, winners)
        ctx.save_for_backward(winners)
        return pooled.flatten(0, 1).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (winners,) = ctx.saved_tensors
        _, height, width, channels = ctx.shape
        grad = grad.permute(0, 2, 3, 1).contiguous().view(winners.shape)
        grad_features = grad.new_zeros(ctx.shape, dtype=torch.float32)
        if cuda.has_kernels(grad.device) and not torch.are_deterministic_algorithms_enabled():
            _launch("roi_unpool", grad, grad, winners, height * width, channels, grad_features)
        else:  # the kernel adds in whatever order its threads come
            cells, shares = winners.clamp(min=0).long(), grad.float().where(winners >= 0, 0)
            grad_features.flatten(1, 2).scatter_add_(1, cells.flatten(1, 3), shares.flatten(1, 3))
        return grad_features.permute(0, 3, 1, 2).to(grad.dtype), None, None, None
