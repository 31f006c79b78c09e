"""What the detection code needs in order to be traced into ONNX for pictures of any size."""

from typing import Any

import torch
import torchvision
from torch import Tensor


def smaller(a: Any, b: Any) -> Any:
    """Of two sizes. Under tracing they may be tensors, and `min` would fix its answer for ever."""
    return torch.as_tensor(a).minimum(torch.as_tensor(b)) if torch.jit.is_tracing() else min(a, b)


def _constant(graph: Any, value: float) -> Any:
    return graph.op("Constant", value_t=torch.tensor([value]))


class Survivors(torch.autograd.Function):
    """Rows of a group, 0 and an index, for the boxes that NMS keeps."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, threshold: float, limit: int) -> Tensor:
        return torch.zeros(1, 3, dtype=torch.int64)  # a trace needs only the rank

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, threshold: float, limit: int) -> Any:
        limits = (_constant(graph, x) for x in (limit, threshold, torch.finfo(torch.float32).min))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


def nms(boxes: Tensor, scores: Tensor, threshold: float, limit: int) -> tuple[Tensor, Tensor]:
    """As `batched_nms`."""
    rows = Survivors.apply(boxes, scores[:, None], float(threshold), limit)
    groups, places = rows[:, 0], rows[:, 2]
    kept = torch.full_like(scores, -torch.inf).index_put((groups, places), scores[groups, places])
    best, indices = kept.topk(smaller(limit, scores.shape[1]))
    return indices, best > -torch.inf


def roi_align(
    maps: Any, rois: Tensor, levels: Tensor, size: int, scale: float, *rest: Any
) -> Tensor:
    """For one picture's `[R, 4]` RoIs: each level's are pooled, and then put back in order."""
    places = [(levels == level).nonzero()[:, 0] for level in range(len(maps))]
    parts = [
        _RoIAlign.apply(x, rois[own], torch.zeros_like(own), size, scale / 2**level, *rest)
        for level, (x, own) in enumerate(zip(maps, places, strict=True))
    ]
    return torch.cat(parts)[torch.cat(places).argsort()] if len(maps) > 1 else parts[0]


class _RoIAlign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rois: Tensor, pictures: Tensor, *settings: Any) -> Tensor:
        return torchvision.ops.roi_align(x, [rois], *settings)

    @staticmethod
    def symbolic(graph: Any, x: Any, rois: Any, pictures: Any, *settings: Any) -> Any:
        size, scale, samples, aligned = settings
        return graph.op(
            "RoiAlign",
            *(x, rois, pictures),
            output_height_i=size,
            output_width_i=size,
            spatial_scale_f=scale,
            sampling_ratio_i=samples,
            coordinate_transformation_mode_s="half_pixel" if aligned else "output_half_pixel",
        )


class RoIPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rois: Tensor, size: int, scale: float) -> Tensor:
        return torchvision.ops.roi_pool(x, rois, size, scale)

    @staticmethod
    def symbolic(graph: Any, x: Any, rois: Any, size: int, scale: float) -> Any:
        return graph.op("MaxRoiPool", x, rois, pooled_shape_i=(size, size), spatial_scale_f=scale)
