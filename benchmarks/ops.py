"""RoI pooling, RoIAlign and NMS beside torchvision.ops, at the sizes of a 600x800 picture."""

import torch
import torchvision
from torch import Tensor

from benchmarks.timing import compare, describe
from config import ModelConfig
from model.anchors import pyramid_anchors
from model.ops.nms import batched_nms
from model.ops.roi import roi_pool
from model.ops.roi_align import roi_align
from utils.boxes import clip_bbox, loc2bbox
from utils.hardware import pick_device

ROUNDS = 9


def proposals(count: int, device: torch.device) -> Tensor:
    """`[1, count, 4]` jittered anchors, which overlap as an RPN's boxes do."""
    anchors = pyramid_anchors(ModelConfig(), [16])([(37, 50)])[0]
    anchors = anchors[torch.randperm(len(anchors))[:count]]
    boxes = loc2bbox(anchors, 0.1 * torch.randn(count, 4))
    return clip_bbox(boxes[None], torch.tensor([[600.0, 800]])).to(device)


def time_nms(count: int, limit: int, device: torch.device) -> None:
    boxes, scores = proposals(count, device), torch.rand(1, count, device=device)
    contenders = {
        "frcnn": lambda: batched_nms(boxes, scores, 0.7, limit),
        "torchvision": lambda: torchvision.ops.nms(boxes[0], scores[0], 0.7)[:limit],
    }
    compare(f"NMS, {count} to {limit}", contenders, device, ROUNDS)


def time_roi_pool(batch: int, count: int, device: torch.device) -> None:
    plain = torch.randn(batch, 512, 37, 50, device=device, requires_grad=True)
    channels_last = plain.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    rois = torch.cat([proposals(count, device) for _ in range(batch)])

    def both_ways(pooled: Tensor, features: Tensor) -> object:
        return torch.autograd.grad(pooled, features, pooled.detach())

    contenders = {
        "frcnn": lambda: both_ways(roi_pool(channels_last, rois, 7, 1 / 16), channels_last),
        "torchvision": lambda: both_ways(
            torchvision.ops.roi_pool(plain, list(rois), 7, 1 / 16), plain
        ),
    }
    compare(f"RoI pooling and its gradient, {batch} x {count}", contenders, device, ROUNDS)


def time_roi_align(batch: int, count: int, device: torch.device) -> None:
    shapes = [(batch, 256, 152 >> level, 200 >> level) for level in range(4)]
    plain = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    channels_last = [
        x.detach().to(memory_format=torch.channels_last).requires_grad_() for x in plain
    ]
    rois = torch.cat([proposals(count, device) for _ in range(batch)])
    pooler, named = (
        torchvision.ops.MultiScaleRoIAlign(list("abcd"), 7, 2),
        dict(zip("abcd", plain, strict=True)),
    )

    def both_ways(pooled: Tensor, features: list[Tensor]) -> object:
        return torch.autograd.grad(pooled, features, pooled.detach())

    contenders = {
        "frcnn": lambda: both_ways(roi_align(channels_last, rois, 7, 1 / 4, False), channels_last),
        "torchvision": lambda: both_ways(pooler(named, list(rois), [(608, 800)] * batch), plain),
    }
    compare(f"RoIAlign on 4 levels and its gradient, {batch} x {count}", contenders, device, ROUNDS)


if __name__ == "__main__":
    torch.manual_seed(0)
    device = pick_device()
    print(describe(device))
    time_nms(12000, 2000, device)
    time_nms(6000, 300, device)
    time_roi_pool(1, 128, device)
    time_roi_pool(8, 128, device)
    time_roi_align(2, 512, device)
