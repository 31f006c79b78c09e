"""The region proposal network (section 3.1): where might there be an object?"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from model.anchors import Anchors
from model.ops.nms import batched_nms
from utils.boxes import centre_and_extent, clip_bbox, loc2bbox, take


class RPNOutput(NamedTuple):
    anchors: Tensor  # [N, 4]
    locs: Tensor  # [B, N, 4], offsets from the anchors
    scores: Tensor  # [B, N, 2], logits of background and object


class Proposals(NamedTuple):
    boxes: Tensor  # [B, R, 4]
    valid: Tensor  # bool [B, R]; the rest is padding


class RegionProposalNetwork(nn.Module):
    """A 3x3 window slid over the features, with a score and offsets for each anchor under it."""

    def __init__(self, channels: int, anchors: Anchors) -> None:
        super().__init__()
        self.anchors = anchors
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.score = nn.Conv2d(channels, len(anchors.base) * 2, 1)
        self.loc = nn.Conv2d(channels, len(anchors.base) * 4, 1)
        for layer in (self.conv1, self.score, self.loc):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, features: Tensor) -> RPNOutput:
        batch, _, height, width = features.shape
        hidden = self.conv1(features).relu()
        locs = self.loc(hidden).permute(0, 2, 3, 1).reshape(batch, -1, 4)
        scores = self.score(hidden).permute(0, 2, 3, 1).reshape(batch, -1, 2)
        return RPNOutput(self.anchors(height, width), locs.float(), scores.float())


@dataclass(frozen=True)
class ProposalCreator:
    """Turns the RPN's output into a short list of distinct boxes (section 3.3)."""

    n_pre_nms: int = 6000
    n_post_nms: int = 300
    min_size: float = 16  # in the original picture's pixels
    nms_thresh: float = 0.7

    @torch.no_grad()
    def __call__(self, rpn: RPNOutput, sizes: Tensor, scales: Tensor) -> Proposals:
        boxes = clip_bbox(loc2bbox(rpn.anchors, rpn.locs), sizes)
        short_side = centre_and_extent(boxes)[1].amin(-1)
        large_enough = (short_side >= self.min_size * scales[:, None]) & (short_side > 0)
        # Ranks as the softmax does, but does not saturate into ties.
        objectness = rpn.scores[..., 1] - rpn.scores[..., 0]
        objectness = objectness.where(large_enough, -math.inf)

        kept, valid = batched_nms(
            boxes, objectness, self.nms_thresh, self.n_post_nms, self.n_pre_nms
        )
        return Proposals(take(boxes, kept).where(valid[..., None], 0), valid)
