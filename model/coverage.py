"""Whether a model's anchors suit a data set's boxes."""

import numpy as np
import torch

from config import ModelConfig
from model.anchors import Anchors
from model.backbones import STRIDE
from model.targets import AnchorTargetCreator
from utils.boxes import bbox_area
from utils.preprocess import resize_scale


def anchor_coverage(config: ModelConfig, boxes: np.ndarray, sizes: np.ndarray) -> tuple[float, str]:
    """The share of boxes that every anchor would take for background, and sizes that suit them.

    `sizes` are `[M, 2]`, those of the boxes' pictures.
    """
    if not len(boxes):
        return 0.0, ""
    scales = [resize_scale(size, config.min_size, config.max_size) for size in sizes.tolist()]
    resized = torch.tensor(boxes) * torch.tensor(scales)[:, None]
    best = Anchors(config.anchor_sizes, config.anchor_ratios, STRIDE).best_iou(resized)
    unmatched = (best < AnchorTargetCreator.neg_iou_thresh).float().mean().item()

    small, large = np.percentile(bbox_area(resized).sqrt().numpy(), [3, 97]).clip(STRIDE)
    return unmatched, ",".join(f"{size:.0f}" for size in np.geomspace(small, large, 3))
