"""From a box and a probability for every class of every candidate to a list of detections."""

import math

import torch
from torch import Tensor

from config import ModelConfig
from model.ops.nms import batched_nms
from model.ops.tracing import smaller
from utils.boxes import bbox_iou, centre_and_extent, clip_bbox, take
from utils.structures import Detections

SOFT_NMS_SIGMA = 0.5


def select_detections(
    boxes: Tensor, probs: Tensor, sizes: Tensor, score_thresh: float, config: ModelConfig
) -> Detections:
    """Threshold, clip, suppress within each class, and keep the best of each picture.

    `boxes` are `[B, R, K or 1, 4]` and `probs` `[B, R, K]`, for the K classes without background.
    """
    boxes, scores = boxes.expand(*probs.shape, 4).transpose(1, 2), probs.transpose(1, 2)
    if config.detector == "ssd":
        scores, best = scores.topk(smaller(config.test_candidates, scores.shape[2]))
        boxes = boxes.gather(2, best[..., None].expand(-1, -1, -1, 4))
    boxes = clip_bbox(boxes.flatten(1, 2), sizes).view(boxes.shape)
    has_area = centre_and_extent(boxes)[1].amin(-1) > 0
    probs = scores.where(has_area, 0)
    scores = scores.where(probs > score_thresh, -math.inf)

    nms_thresh = config.nms_thresh
    if config.soft_nms:
        scores, nms_thresh = soften(boxes, scores, config.detections), 1.0
        scores = scores.where(scores > score_thresh, -math.inf)
    kept, scores, labels = best_survivors(boxes, scores, nms_thresh, config.detections)
    if config.box_voting:
        kept = vote(kept, take(boxes, labels), take(probs, labels), config.box_voting)
    return Detections(kept, labels, scores)


def best_survivors(
    boxes: Tensor, scores: Tensor, threshold: float, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    """NMS within each group of `[B, groups, N, 4]`, then each picture's best `limit` of all groups.

    Returns their boxes, their scores, which are -inf for padding, and their groups.
    """
    batch, groups = scores.shape[:2]
    boxes, scores = boxes.flatten(0, 1), scores.flatten(0, 1)
    kept, valid = batched_nms(boxes, scores, threshold, limit)
    boxes = take(boxes, kept).view(batch, -1, 4)
    scores = take(scores, kept).where(valid, -math.inf).view(batch, -1)
    if groups == 1:
        return boxes, scores, torch.zeros_like(kept)
    scores, best = scores.topk(smaller(limit, scores.shape[1]))
    return take(boxes, best), scores, best // kept.shape[1]


def soften(boxes: Tensor, scores: Tensor, rounds: int) -> Tensor:
    """Soft-NMS (Bodla et al. 2017): each group's best box in turn lowers the others' scores."""
    settled = torch.full_like(scores, -math.inf)
    places = torch.arange(scores.shape[-1], device=scores.device)
    for _ in range(min(rounds, scores.shape[-1])):
        best = scores.argmax(2, keepdim=True)
        settled = settled.maximum(scores.where(places == best, -math.inf))
        iou = bbox_iou(boxes.gather(2, best[..., None].expand(-1, -1, -1, 4)), boxes)[:, :, 0]
        scores = (scores * torch.exp(-iou.square() / SOFT_NMS_SIGMA)).where(
            places != best, -math.inf
        )
    return settled


def vote(kept: Tensor, voters: Tensor, probs: Tensor, least_iou: float) -> Tensor:
    """Box voting (Gidaris and Komodakis 2015): the mean of the boxes near each, by their scores.

    Each of `[B, D, 4]` has its own class's candidates, `[B, D, R, 4]` and `[B, D, R]`.
    """
    weights = probs.where(bbox_iou(kept[:, :, None], voters)[:, :, 0] >= least_iou, 0)[..., None]
    total = weights.sum(2)
    return ((weights * voters).sum(2) / total).where(total > 0, kept)
