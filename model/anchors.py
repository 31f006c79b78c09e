"""Anchors: the reference boxes at every cell of the feature maps (section 3.1.1)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from config import ModelConfig
from utils.boxes import bbox_iou, centre_and_extent

Extent = tuple[float, float]  # width and height


class Anchors(nn.Module):
    """Each map has its own stride and its own extents, which repeat at the centre of each cell.

    With `on_corners` they are as torchvision has them: whole pixels, centred on the cells'
    corners, and as many whole pixels apart as the canvas has for each cell.
    """

    base: Tensor  # [sum(per_cell), 4], centred on the origin

    def __init__(
        self,
        extents: Sequence[Sequence[Extent]],
        strides: Sequence[float],
        on_corners: bool = False,
    ) -> None:
        super().__init__()
        self.per_cell, self.strides = tuple(map(len, extents)), tuple(strides)
        self.on_corners = on_corners
        half = torch.tensor([extent for level in extents for extent in level], device="cpu") / 2
        half = half.round() if on_corners else half
        self.register_buffer("base", torch.cat([-half, half], 1), persistent=False)

    def forward(self, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """For each map's height and width, `[H * W * A, 4]`: by row, then column, then extent."""
        levels = []
        for shape, stride, base in zip(shapes, self.strides, self._bases(), strict=True):
            ys, xs = (torch.arange(cells, device=base.device) for cells in shape)
            if self.on_corners:
                height, width = (cells * int(self.strides[0]) for cells in shapes[0])
                ys, xs = ys * (height // shape[0]), xs * (width // shape[1])
            else:
                ys, xs = (ys + 0.5) * stride, (xs + 0.5) * stride
            y, x = torch.meshgrid(ys, xs, indexing="ij")
            levels.append((torch.stack([x, y, x, y], -1)[:, :, None] + base).reshape(-1, 4))
        return levels

    def _bases(self) -> Sequence[Tensor]:
        return self.base.split(self.per_cell)

    def best_iou(self, boxes: Tensor) -> Tensor:
        """The most that any anchor overlaps each of `[M, 4]` boxes. It is at a nearest cell."""
        best, offset = torch.zeros(len(boxes)), 0 if self.on_corners else 0.5
        for stride, base in zip(self.strides, self._bases(), strict=True):
            cell = ((centre_and_extent(boxes)[0] / stride - offset).round() + offset) * stride
            best = best.maximum(bbox_iou(boxes - cell.repeat(1, 2), base.cpu()).amax(1))
        return best


def extent_of(size: float, ratio: float) -> Extent:
    """`size` is the root of the area, and `ratio` is height over width."""
    return size / math.sqrt(ratio), size * math.sqrt(ratio)


def pyramid_anchors(config: ModelConfig, strides: Sequence[float]) -> Anchors:
    """Every ratio at every size. The finest map takes the first of the sizes."""
    count = len(config.anchor_sizes) // len(strides)
    sizes = [config.anchor_sizes[level * count :][:count] for level in range(len(strides))]
    extents = [[extent_of(s, r) for r in config.anchor_ratios for s in own] for own in sizes]
    return Anchors(extents, strides, config.corner_anchors)


def per_anchor(maps: Sequence[Tensor], values: int) -> Tensor:
    """Convolutions' outputs `[B, A * values, H, W]` as `[B, N, values]`, in the anchors' order."""
    rows = [x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, values) for x in maps]
    return torch.cat(rows, 1).float()
