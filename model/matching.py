"""Matching candidate boxes (anchors or proposals) to the truth, and sampling some to train on."""

import torch
from torch import Tensor

from utils.boxes import TINY, bbox_area, bbox_intersection, bbox_iou
from utils.structures import BACKGROUND, IGNORE

# Overlaps held at once, so that a crowded picture needs no more memory: on a CPU, and on a GPU.
MAX_PAIRS = (2**20, 2**25)


def match(
    candidates: Tensor,
    usable: Tensor,
    boxes: Tensor,
    labels: Tensor,
    *,
    pos_iou: float,
    neg_iou: float,
    best_for_each_box: bool = False,
    claim_best: bool = False,
) -> tuple[Tensor, Tensor]:
    """Label `[B, N, 4]` candidates by the true box `[B, G, 4]` that each overlaps most.

    From `pos_iou` up a candidate takes that box's label, below `neg_iou` it is background, and
    in between, or if it is not `usable`, it is ignored. With `best_for_each_box`, an object's
    best candidates are positive however little they overlap it. With `claim_best`, its one best
    candidate is its own, even if that overlaps another object more. What lies on an IGNORE box,
    or half inside one, is never background.
    Returns the labels and the boxes' indices, both `[B, N]`.
    """
    best_iou = torch.zeros_like(usable, dtype=torch.float32)
    best_box = torch.zeros_like(usable, dtype=torch.int64)
    claims = torch.full_like(best_box, -1)
    chosen, shielded = torch.zeros_like(usable), torch.zeros_like(usable)
    # Each coordinate lies in a row of its own, so that a CPU works along it in whole vectors.
    candidates = candidates.mT.contiguous().mT
    half_area = bbox_area(candidates)[:, None] / 2

    chunk = max(MAX_PAIRS[candidates.is_cuda] // usable.numel(), 1)
    for first in range(0, boxes.shape[1], chunk):
        part = slice(first, first + chunk)
        shared = bbox_intersection(boxes[:, part], candidates)  # [B, chunk, N]
        iou, kinds = bbox_iou(boxes[:, part], candidates, shared), labels[:, part, None]
        # Looking first spares a CPU the work, but would make a GPU wait.
        if candidates.is_cuda or (kinds == IGNORE).any():
            shielded |= (((iou >= neg_iou) | (shared > half_area)) & (kinds == IGNORE)).any(1)
        iou = iou * usable[:, None].float() * (kinds > BACKGROUND).float()

        part_iou, part_box = iou.max(1)
        best_box = torch.where(part_iou > best_iou, part_box + first, best_box)
        best_iou = torch.maximum(part_iou, best_iou)
        if best_for_each_box:
            chosen |= (iou - iou.amax(2, keepdim=True).clamp(min=TINY)).amax(1) == 0
        if claim_best:
            overlap, best = iou.max(2)
            places = torch.arange(first, first + iou.shape[1], device=iou.device)
            claims.scatter_reduce_(1, best, places.where(overlap > 0, -1), "amax")

    if claim_best:
        best_box, chosen = claims.where(claims >= 0, best_box), chosen | (claims >= 0)
    otherwise = torch.where(usable & ~shielded & (best_iou < neg_iou), BACKGROUND, IGNORE)
    return labels.gather(1, best_box).where(chosen | (best_iou >= pos_iou), otherwise), best_box


def sample(labels: Tensor, count: int, pos_ratio: float) -> tuple[Tensor, Tensor]:
    """Draw `count` of each row at random: positives up to their share, and background after.

    Returns the indices and their labels. Where too few exist, the rest are labelled IGNORE.
    """
    # The largest k of some random keys are a uniform sample, and always of the same shape.
    keys = torch.rand_like(labels, dtype=torch.float32)
    count = min(count, labels.shape[1])
    most_positive = max(int(count * pos_ratio), 1)
    positive_keys, positives = keys.where(labels > BACKGROUND, -1).topk(most_positive)

    priority = keys.where(labels == BACKGROUND, -1)
    priority.scatter_reduce_(1, positives, torch.where(positive_keys >= 0, 2.0, -1.0), "amax")
    priority, indices = priority.topk(count)
    return indices, labels.gather(1, indices).where(priority >= 0, IGNORE)
