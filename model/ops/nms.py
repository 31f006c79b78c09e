"""Non-maximum suppression of many groups of boxes at once, with a result of fixed shape."""

import math

import torch
import torchvision
from torch import Tensor

from model.ops import cpu, cuda, tracing
from utils.boxes import take

WORD = 64  # as in nms.cu
SCAN_THREADS = 512


def batched_nms(
    boxes: Tensor, scores: Tensor, threshold: float, limit: int
) -> tuple[Tensor, Tensor]:
    """Keep each box that no better kept box of its group overlaps by an IoU above `threshold`.

    `boxes` are `[groups, N, 4]` and `scores` `[groups, N]`; a score of -inf marks padding.
    Of equal scores the earlier one wins. Returns the survivors' indices, best first, and which of
    them are real, both `[groups, min(limit, N)]`.
    """
    if torch.jit.is_tracing():
        return tracing.nms(boxes, scores, threshold, limit)
    scores = scores.nan_to_num(nan=-math.inf, neginf=-math.inf)
    scores, order = scores.sort(descending=True, stable=True)
    ranked = take(boxes.float(), order)
    counts = (scores > -math.inf).sum(1, dtype=torch.int32)

    kept = counts.new_full((len(order), min(limit, order.shape[1])), -1)
    if kept.numel():
        _suppress(ranked.contiguous(), counts, float(threshold), kept)
    return order.gather(1, kept.clamp(min=0).long()), kept >= 0


def _suppress(ranked: Tensor, counts: Tensor, threshold: float, kept: Tensor) -> None:
    if cuda.has_kernels(ranked.device):
        _with_kernels(ranked, counts, threshold, kept)
    elif ranked.is_cpu and cpu.available():
        from model.ops.suppression import suppress

        suppress(ranked, counts, threshold, kept)
    else:
        _with_torchvision(ranked, counts, threshold, kept)


def _with_kernels(ranked: Tensor, counts: Tensor, threshold: float, kept: Tensor) -> None:
    groups, n, _ = ranked.shape
    words, limit = math.ceil(n / WORD), kept.shape[1]
    masks = ranked.new_empty((groups, n, words), dtype=torch.int64)
    grid = (groups, words, words)
    cuda.launch("nms.cu", "nms_masks", grid, WORD, ranked, counts, n, threshold, masks)
    cuda.launch("nms.cu", "nms_scan", (groups,), SCAN_THREADS, masks, counts, n, words, limit, kept)


def _with_torchvision(ranked: Tensor, counts: Tensor, threshold: float, kept: Tensor) -> None:
    limit = kept.shape[1]
    # Ranks stand in for the scores, because torchvision does not promise how it breaks ties.
    ranks = torch.arange(ranked.shape[1], 0, -1, dtype=torch.float32, device=ranked.device)
    for group, count in enumerate(counts.tolist()):
        survivors = torchvision.ops.nms(ranked[group, :count], ranks[:count], threshold)[:limit]
        kept[group, : len(survivors)] = survivors
