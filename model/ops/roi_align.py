"""RoIAlign (He et al. 2017) over a pyramid: each RoI reads the level that suits its size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from model.ops import cuda, tracing
from utils.allocator import make_room
from utils.boxes import bbox_area

# All three as in roi.cu.
MAX_LEVELS = 4
SAMPLES = 2  # along each side of a bin
LEVEL_CELLS = 14  # a RoI reads the coarsest level on which it is this large (FPN's equation 1)
THREADS = 64


def roi_align(
    features: Sequence[Tensor], rois: Tensor, size: int, scale: float, aligned: bool = True
) -> Tensor:
    """Sample `[B, C, H, W]` maps under `[B, R, 4]` boxes into `[B * R, C, size, size]`.

    `scale` is the first map's cells per pixel, and each later map has half as many. Without
    `aligned`, samples lie half a cell further on and a RoI is at least one cell large.
    """
    if torch.jit.is_tracing():
        levels = roi_levels(rois[0], scale, len(features))
        return tracing.roi_align(features, rois[0], levels, size, scale, SAMPLES, aligned)
    # The kernel's gradient is summed in whatever order its threads come.
    if cuda.has_kernels(rois.device) and not torch.are_deterministic_algorithms_enabled():
        return _KernelRoIAlign.apply(rois.float().contiguous(), size, scale, aligned, *features)

    # A bin is a weighted sum of 16 cells, and PyTorch has a quick way to add up rows of a table.
    cells, weights = _cells_and_weights(features, rois.float(), size, scale, aligned)
    tables = [x.permute(0, 2, 3, 1).flatten(0, 2) for x in features]
    if tables[0].requires_grad and rois.is_cpu:  # a training step's memory peaks from here on
        make_room(torch.float32.itemsize * sum(x.numel() for x in tables))
    table = (torch.cat(tables) if len(tables) > 1 else tables[0]).float()
    pooled = F.embedding_bag(cells, table, per_sample_weights=weights, mode="sum")
    return pooled.view(-1, size, size, table.shape[1]).permute(0, 3, 1, 2).to(features[0].dtype)


def roi_levels(rois: Tensor, scale: float, count: int) -> Tensor:
    cells = bbox_area(rois) * (scale * scale)
    first = torch.zeros_like(cells, dtype=torch.int64)
    return sum((cells >= (LEVEL_CELLS << level) ** 2 for level in range(1, count)), first)


def _cells_and_weights(
    features: Sequence[Tensor], rois: Tensor, size: int, scale: float, aligned: bool
) -> tuple[Tensor, Tensor]:
    """For each bin, its rows in the table of all the maps' cells, and their weights."""
    level = roi_levels(rois, scale, len(features))
    shapes = torch.tensor([x.shape[2:] for x in features], device=rois.device)
    areas = shapes.prod(1)
    pictures = torch.arange(len(rois), device=rois.device)[:, None]
    first = (areas.cumsum(0) - areas)[level] * len(rois) + pictures * areas[level]

    corners = rois * (scale * 0.5**level)[..., None] - 0.5 * aligned
    start, extent = corners[..., :2], corners[..., 2:] - corners[..., :2]
    extent = extent if aligned else extent.clamp(min=1)
    steps = (torch.arange(size * SAMPLES, device=rois.device) + 0.5) / (size * SAMPLES)
    at = start[..., None] + steps * extent[..., None]  # [B, R, x and y, samples]

    limit = shapes.flip(1)[level][..., None]
    on_map = (at >= -1) & (at <= limit)
    at = at.nan_to_num().clamp(min=0).minimum(limit - 1)
    low = at.long()
    near = torch.stack([low, (low + 1).minimum(limit - 1)], -1)
    shares = torch.stack([1 - (at - low), at - low], -1) * on_map[..., None] / SAMPLES

    xs, ys = near.view(-1, 2, size, 2 * SAMPLES).unbind(1)
    x_shares, y_shares = shares.view(-1, 2, size, 2 * SAMPLES).unbind(1)
    rows = first.view(-1, 1, 1) + ys * limit[:, :, 0].reshape(-1, 1, 1)
    cells = rows[:, :, None, :, None] + xs[:, None, :, None, :]
    weights = y_shares[:, :, None, :, None] * x_shares[:, None, :, None, :]
    return cells.flatten(3).flatten(0, 2), weights.flatten(3).flatten(0, 2)


def _launch(kernel: str, bins: Tensor, maps: Sequence[Tensor], *geometry: cuda.Argument) -> None:
    """A block for each bin of `[B, R, size, size, C]`. `maps` are `[B, H, W, C]`."""
    slots = [*maps, *[maps[-1]] * (MAX_LEVELS - len(maps))]
    levels = [value for x in slots for value in (x, x.shape[1], x.shape[2])]
    if bins.numel():
        name = f"{kernel}_{str(bins.dtype).removeprefix('torch.')}"
        grid = (bins.shape[1:4].numel(), len(bins))
        counts = (len(maps), bins.shape[4], bins.shape[3])
        cuda.launch("roi.cu", name, grid, THREADS, *levels, *counts, *geometry, bins)


class _KernelRoIAlign(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rois: Tensor, size: int, scale: float, aligned: bool, *features: Tensor
    ) -> Tensor:
        maps = [x.permute(0, 2, 3, 1).to(features[0].dtype).contiguous() for x in features]
        pooled = maps[0].new_empty(*rois.shape[:2], size, size, maps[0].shape[3])
        ctx.shapes, ctx.geometry = [x.shape for x in maps], (rois, float(scale), int(aligned))
        _launch("roi_align", pooled, maps, *ctx.geometry)
        return pooled.flatten(0, 1).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        bins = grad.permute(0, 2, 3, 1).contiguous().unflatten(0, ctx.geometry[0].shape[:2])
        counts = [shape.numel() for shape in ctx.shapes]
        sums = grad.new_zeros(sum(counts), dtype=torch.float32)

        def as_maps(flat: Tensor) -> list[Tensor]:
            return [x.view(shape) for x, shape in zip(flat.split(counts), ctx.shapes, strict=True)]

        _launch("roi_unalign", bins, as_maps(sums), *ctx.geometry)
        return (
            None,
            None,
            None,
            None,
            *(x.permute(0, 3, 1, 2) for x in as_maps(sums.to(grad.dtype))),
        )
