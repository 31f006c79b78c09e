"""Anchors: the reference boxes at every cell of the feature map (section 3.1.1)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from utils.boxes import bbox_iou, centre_and_extent


class Anchors(nn.Module):
    """One anchor for each ratio (height over width) and size (root of the area) at each cell."""

    base: Tensor  # [A, 4], centred on the origin

    def __init__(self, sizes: Sequence[float], ratios: Sequence[float], stride: int) -> None:
        super().__init__()
        self.stride = stride
        extents = [(s / math.sqrt(r), s * math.sqrt(r)) for r in ratios for s in sizes]
        half = torch.tensor(extents, device="cpu") / 2
        self.register_buffer("base", torch.cat([-half, half], 1), persistent=False)

    def forward(self, height: int, width: int) -> Tensor:
        """`[height * width * A, 4]`, ordered by row, then column, then shape."""
        ys, xs = (
            (torch.arange(cells, device=self.base.device) + 0.5) * self.stride
            for cells in (height, width)
        )
        y, x = torch.meshgrid(ys, xs, indexing="ij")
        return (torch.stack([x, y, x, y], -1)[:, :, None] + self.base).reshape(-1, 4)

    def best_iou(self, boxes: Tensor) -> Tensor:
        """The most that any anchor overlaps each of `[M, 4]` boxes. It is at the nearest cell."""
        cell = ((centre_and_extent(boxes)[0] / self.stride).floor() + 0.5) * self.stride
        return bbox_iou(boxes - cell.repeat(1, 2), self.base.cpu()).amax(1)
