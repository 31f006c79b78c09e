"""Box geometry. Boxes are `[..., 4]` tensors of `x1, y1, x2, y2`; sizes are (height, width)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Keeps exp() finite while a young network predicts nonsense.
MAX_LOG_GROWTH = math.log(1000 / 16)
# Padding has no extent, and must not put a NaN into a target or an overlap.
TINY = 1e-6


def bbox_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def bbox_intersection(a: Tensor, b: Tensor) -> Tensor:
    """The area that each of `[..., N, 4]` shares with each of `[..., M, 4]`, as `[..., N, M]`."""
    ax1, ay1, ax2, ay2 = a[..., :, None, :].unbind(-1)
    bx1, by1, bx2, by2 = b[..., None, :, :].unbind(-1)
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    return width * height


def bbox_iou(a: Tensor, b: Tensor, shared: Tensor | None = None) -> Tensor:
    """Intersection over union, as `[..., N, M]`. `shared` is the intersection, if it is known."""
    shared = bbox_intersection(a, b) if shared is None else shared
    union = bbox_area(a)[..., :, None] + bbox_area(b)[..., None, :] - shared
    return shared / union.clamp(min=TINY)


def generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    """Pairwise IoU, less the share of the hull that neither covers (Rezatofighi et al. 2019)."""
    shared = bbox_intersection(a[..., None, :], b[..., None, :])[..., 0, 0]
    union = (bbox_area(a) + bbox_area(b) - shared).clamp(min=TINY)
    hull = bbox_area(torch.cat([a.minimum(b)[..., :2], a.maximum(b)[..., 2:]], -1))
    return shared / union - 1 + union / hull.clamp(min=TINY)


def centre_and_extent(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """(x, y) and (width, height), each `[..., 2]`."""
    extent = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + extent / 2, extent


def bbox2loc(source: Tensor, target: Tensor) -> Tensor:
    """The offsets `tx, ty, tw, th` that carry `source` onto `target`: the paper's equation 2."""
    source_centre, source_extent = centre_and_extent(source)
    target_centre, target_extent = centre_and_extent(target)
    source_extent = source_extent.clamp(min=TINY)
    shift = (target_centre - source_centre) / source_extent
    growth = torch.log(target_extent.clamp(min=TINY) / source_extent)
    return torch.cat([shift, growth], -1)


def loc2bbox(source: Tensor, loc: Tensor) -> Tensor:
    """Apply offsets to boxes: the inverse of `bbox2loc`."""
    centre, extent = centre_and_extent(source)
    centre = centre + loc[..., :2] * extent
    half = extent * loc[..., 2:].clamp(max=MAX_LOG_GROWTH).exp() / 2
    return torch.cat([centre - half, centre + half], -1)


def clip_bbox(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip `[B, N, 4]` boxes to their pictures, whose sizes are `[B, 2]`."""
    return torch.minimum(boxes.clamp(min=0), sizes.flip(-1).repeat(1, 2)[:, None])


def resize_bbox(boxes: Tensor, in_size: Sequence[int], out_size: Sequence[int]) -> Tensor:
    """Follow a picture's resizing."""
    y_scale, x_scale = out_size[0] / in_size[0], out_size[1] / in_size[1]
    return boxes * boxes.new_tensor([x_scale, y_scale, x_scale, y_scale])


def flip_bbox(
    boxes: Tensor, size: Sequence[int] | Tensor, x_flip: bool = False, y_flip: bool = False
) -> Tensor:
    """Follow a picture's mirroring."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    if x_flip:
        x1, x2 = size[1] - x2, size[1] - x1
    if y_flip:
        y1, y2 = size[0] - y2, size[0] - y1
    return torch.stack([x1, y1, x2, y2], -1)


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Each picture's chosen rows: `[B, N, ...]` at `[B, K]` gives `[B, K, ...]`."""
    trailing = values.shape[2:]
    indices = indices.reshape(*indices.shape, *(1 for _ in trailing))
    return values.gather(1, indices.expand(-1, -1, *trailing))
