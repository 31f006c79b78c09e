"""What each stage should have predicted (sections 3.1.2 and 3.1.3)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from model.matching import match, sample
from model.rpn import Proposals
from utils.boxes import bbox2loc, centre_and_extent, take
from utils.structures import BACKGROUND, Batch


class Targets(NamedTuple):
    """A sample of S candidates from each picture."""

    indices: Tensor  # int64 [B, S]
    boxes: Tensor  # [B, S, 4], the candidates themselves
    labels: Tensor  # int64 [B, S]
    locs: Tensor  # [B, S, 4], offsets to the true box; zero unless the label is a class


def target_locs(candidates: Tensor, labels: Tensor, best_box: Tensor, truth: Tensor) -> Tensor:
    """Each positive candidate's offsets to its true box, and zeros for the others."""
    return bbox2loc(candidates, take(truth, best_box)).where(labels[..., None] > BACKGROUND, 0)


def _sample_targets(
    candidates: Tensor, matches: tuple[Tensor, Tensor], truth: Tensor, count: int, pos_ratio: float
) -> Targets:
    labels, best_box = matches
    indices, labels = sample(labels, count, pos_ratio)
    boxes = take(candidates, indices)
    return Targets(
        indices, boxes, labels, target_locs(boxes, labels, take(best_box, indices), truth)
    )


@dataclass(frozen=True)
class AnchorTargetCreator:
    """The RPN's targets: object (1) or background for some anchors, and the objects' offsets."""

    n_sample: int = 256
    pos_iou_thresh: float = 0.7
    neg_iou_thresh: float = 0.3
    pos_ratio: float = 0.5
    border_anchors: bool = False

    def __call__(self, anchors: Tensor, batch: Batch) -> Targets:
        # Anchors that cross the picture's edge do not train (section 3.3). Where that leaves
        # none, as in a long thin picture, those centred inside it stand in.
        corner = batch.sizes.flip(-1)[:, None]
        inside = ((anchors[:, :2] >= 0) & (anchors[:, 2:] <= corner)).all(-1)
        centred = (centre_and_extent(anchors)[0] < corner).all(-1)
        usable = torch.where(inside.any(1, keepdim=True), inside, centred)
        usable = (anchors[:, :2] < corner).all(-1) if self.border_anchors else usable

        anchors = anchors.expand(len(usable), -1, -1)
        matches = match(
            anchors,
            usable,
            batch.boxes,
            batch.labels.clamp(max=1),
            pos_iou=self.pos_iou_thresh,
            neg_iou=self.neg_iou_thresh,
            best_for_each_box=True,
        )
        return _sample_targets(anchors, matches, batch.boxes, self.n_sample, self.pos_ratio)


@dataclass(frozen=True)
class ProposalTargetCreator:
    """The head's targets: a class or background for some proposals, and the objects' offsets."""

    n_sample: int = 128
    pos_iou_thresh: float = 0.5
    pos_ratio: float = 0.25

    def __call__(self, proposals: Proposals, batch: Batch) -> Targets:
        # The true boxes join in, so that there are positives before the RPN finds any.
        rois = torch.cat([proposals.boxes, batch.boxes], 1)
        usable = torch.cat([proposals.valid, batch.labels > BACKGROUND], 1)
        iou = self.pos_iou_thresh
        matches = match(rois, usable, batch.boxes, batch.labels, pos_iou=iou, neg_iou=iou)
        return _sample_targets(rois, matches, batch.boxes, self.n_sample, self.pos_ratio)
