"""Whether a model's anchors suit a data set's boxes."""

import torch

from config import ModelConfig
from model.anchors import pyramid_anchors
from model.ssd import default_boxes, extra_maps
from model.targets import AnchorTargetCreator
from utils.fitting import Objects, box_sizes, resized_boxes, spread_sizes
from utils.flags import show_flag


def anchor_coverage(config: ModelConfig, objects: Objects) -> tuple[float, str]:
    """The share of boxes that all anchors take for background, and a flag that would help."""
    if not len(objects.boxes):
        return 0.0, ""
    resized = resized_boxes(objects, config)
    if config.detector == "ssd":
        anchors = default_boxes(config, [8, 16, *(step for step, _ in extra_maps(config, 16))])
        advice = "--model=fast" if config.min_size >= 512 else "--model=ssd512 or --model=fast"
    else:
        anchors = pyramid_anchors(config, config.strides)
        better = spread_sizes(box_sizes(resized), len(config.anchor_sizes), config.strides[0])
        larger = "a larger --min-size and --max-size"
        advice = larger if better == config.anchor_sizes else show_flag("anchor_sizes", better)
    best = anchors.best_iou(torch.from_numpy(resized))
    return (best < AnchorTargetCreator.neg_iou_thresh).float().mean().item(), advice
