"""The region proposal network (section 3.1): where might there be an object?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from model.anchors import Anchors, per_anchor
from model.ops.tracing import smaller
from model.postprocess import best_survivors
from utils.boxes import centre_and_extent, clip_bbox, loc2bbox, take


class RPNOutput(NamedTuple):
    """For all the maps' anchors, one map after another."""

    anchors: Tensor  # [N, 4]
    locs: Tensor  # [B, N, 4], offsets from the anchors
    scores: Tensor  # [B, N, 2], logits of background and object
    counts: Sequence[int]  # how many of the N each map has


class Proposals(NamedTuple):
    boxes: Tensor  # [B, R, 4]
    valid: Tensor  # bool [B, R]; the rest is padding


class RegionProposalNetwork(nn.Module):
    """A 3x3 window slid over the features, with a score and offsets for each anchor under it."""

    def __init__(self, channels: int, anchors: Anchors) -> None:
        super().__init__()
        self.anchors = anchors
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.score = nn.Conv2d(channels, anchors.per_cell[0] * 2, 1)
        self.loc = nn.Conv2d(channels, anchors.per_cell[0] * 4, 1)
        for layer in (self.conv1, self.score, self.loc):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, features: Sequence[Tensor]) -> RPNOutput:
        hidden = [self.conv1(x).relu_() for x in features]
        locs = per_anchor([self.loc(x) for x in hidden], 4)
        scores = per_anchor([self.score(x) for x in hidden], 2)
        anchors = self.anchors([x.shape[2:] for x in features])
        return RPNOutput(torch.cat(anchors), locs, scores, [a.shape[0] for a in anchors])


@dataclass(frozen=True)
class ProposalCreator:
    """Turns the RPN's output into a short list of distinct boxes (section 3.3)."""

    n_pre_nms: int = 6000  # of each map
    n_post_nms: int = 300
    min_size: float = 16  # in the original picture's pixels
    nms_thresh: float = 0.7

    @torch.no_grad()
    def __call__(self, rpn: RPNOutput, sizes: Tensor, scales: Tensor) -> Proposals:
        def decode(anchors: Tensor, locs: Tensor) -> tuple[Tensor, Tensor]:
            boxes = clip_bbox(loc2bbox(anchors, locs), sizes)
            return boxes, centre_and_extent(boxes)[1].amin(-1)

        # Ranks as the softmax does, but does not saturate into ties.
        objectness = rpn.scores[..., 1] - rpn.scores[..., 0]
        if self.min_size:
            large_enough = decode(rpn.anchors, rpn.locs)[1] >= self.min_size * scales[:, None]
            objectness = objectness.where(large_enough, -math.inf)

        objectness, best = self._best_of_each_map(objectness, rpn.counts)
        boxes, short_side = decode(rpn.anchors[best], take(rpn.locs, best))
        objectness = objectness.where(short_side > 0, -math.inf)

        groups = (len(rpn.counts), -1)  # each map is suppressed on its own
        boxes, objectness, _ = best_survivors(
            boxes.unflatten(1, groups),
            objectness.unflatten(1, groups),
            self.nms_thresh,
            self.n_post_nms,
        )
        valid = objectness > -math.inf
        return Proposals(boxes.where(valid[..., None], 0), valid)

    def _best_of_each_map(self, objectness: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Scores and indices, `[B, maps * K]`. A map with under K anchors is padded with -inf."""
        scores, indices, first = [], [], 0
        width = smaller(self.n_pre_nms, counts[0])
        for count in counts:
            kept = smaller(width, count)
            score, index = objectness[:, first : first + count].topk(kept)
            scores.append(F.pad(score, (0, width - kept), value=-math.inf))
            indices.append(F.pad(index + first, (0, width - kept)))
            first = first + count
        return torch.cat(scores, 1), torch.cat(indices, 1)
