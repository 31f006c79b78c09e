"""Whether a model's anchors suit a data set's boxes."""

import numpy as np
import torch

from config import ModelConfig
from model.anchors import pyramid_anchors
from model.ssd import FIRST_STRIDES, default_boxes, extra_maps
from model.targets import AnchorTargetCreator
from utils.fitting import Objects, box_sizes, resized_boxes, spread_sizes
from utils.flags import show_flag


def unanchored(config: ModelConfig, objects: Objects) -> np.ndarray:
    """Which boxes all anchors take for background."""
    if config.detector == "ssd":
        more = (step for step, _ in extra_maps(config, FIRST_STRIDES[-1]))
        anchors = default_boxes(config, [*FIRST_STRIDES, *more])
    else:
        anchors = pyramid_anchors(config, config.strides)
    best = anchors.best_iou(torch.from_numpy(resized_boxes(objects, config)))
    return best.numpy() < AnchorTargetCreator.neg_iou_thresh


def anchor_coverage(config: ModelConfig, objects: Objects) -> tuple[float, str]:
    """The share of such boxes, and a flag that would help."""
    if not len(objects.boxes):
        return 0.0, ""
    if config.detector == "ssd":
        advice = "--model=fast" if config.min_size >= 512 else "--model=ssd512 or --model=fast"
    else:
        sizes = box_sizes(resized_boxes(objects, config))
        better = spread_sizes(sizes, len(config.anchor_sizes), config.strides[0])
        larger = "a larger --min-size and --max-size, or --tile"
        advice = larger if better == config.anchor_sizes else show_flag("anchor_sizes", better)
    return float(unanchored(config, objects).mean()), advice
