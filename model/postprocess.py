"""From a box and a probability for every class of every candidate to a list of detections."""

import math

from torch import Tensor

from model.ops.nms import batched_nms
from utils.boxes import centre_and_extent, clip_bbox, take
from utils.structures import Detections


def select_detections(
    boxes: Tensor, probs: Tensor, sizes: Tensor, score_thresh: float, nms_thresh: float, limit: int
) -> Detections:
    """Threshold, suppress within each class, and keep the best `limit` of each picture.

    `boxes` are `[B, R, K, 4]` and `probs` `[B, R, K]`, for the K classes without background.
    """
    batch, n_rois, n_classes = probs.shape
    # Each class of each picture is a group of its own.
    boxes = clip_bbox(boxes.transpose(1, 2).flatten(1, 2), sizes).view(-1, n_rois, 4)
    scores = probs.transpose(1, 2).flatten(0, 1)
    has_area = centre_and_extent(boxes)[1].amin(-1) > 0
    scores = scores.where((scores > score_thresh) & has_area, -math.inf)

    kept, valid = batched_nms(boxes, scores, nms_thresh, limit)
    boxes = take(boxes, kept).view(batch, -1, 4)
    scores = take(scores, kept).where(valid, -math.inf).view(batch, -1)

    scores, best = (t[:, :limit] for t in scores.sort(descending=True, stable=True))
    return Detections(take(boxes, best), best // (boxes.shape[1] // n_classes), scores)
