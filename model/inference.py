"""Running a detector on users' pictures: resize, detect, and map the boxes back."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from model.ops.graphs import detection_replayer
from utils.boxes import clip_bbox, resize_bbox
from utils.hardware import autocast, pick_dtype
from utils.preprocess import Picture, resize, to_tensor
from utils.sizing import scale_between, sizing_of
from utils.structures import Detections, Sample, make_batch

if TYPE_CHECKING:
    from model.detector import Detector


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode with no gradients. Afterwards every layer is in the mode it had."""
    training = [layer for layer in model.modules() if layer.training]
    try:
        for layer in training:
            layer.training = False
        with torch.no_grad():
            yield
    finally:
        for layer in training:
            layer.training = True


def predict_pictures(
    model: "Detector", images: Picture | Iterable[Picture], score_thresh: float, precision: str
) -> list[Detections]:
    is_stack = isinstance(images, np.ndarray | Tensor) and images.ndim == 4
    pictures: Any = [images] if isinstance(images, Picture) and not is_stack else images
    # One at a time: padding, and the kernels that libraries pick for each batch size, would make
    # a picture's detections depend on its companions.
    dtype = pick_dtype(precision, model.loc_std.device)
    with evaluating(model):
        return [_predict(model, to_tensor(p), score_thresh, dtype) for p in pictures]


def _predict(
    model: "Detector", image: Tensor, score_thresh: float, dtype: torch.dtype
) -> Detections:
    sizing, size = sizing_of(model.config), image.shape[1:]
    top = left = 0
    if sizing.mode == "crop":
        side = min(size)
        top, left = ((length - side) // 2 for length in size)
        image = image[:, top : top + side, left : left + side]
    resized = resize(image, sizing.shape(image.shape[1:]))
    scale = scale_between(image.shape[1:], resized.shape[1:])

    batch = make_batch([Sample(resized, torch.empty(0, 4), torch.empty(0), scale)])
    device, replayer = model.loc_std.device, detection_replayer(model)
    with replayer.lock, autocast(device, dtype):
        detect = partial(model.detect, score_thresh=score_thresh)
        padded = replayer(model, detect, batch.to(device), score_thresh, dtype)
        boxes, labels, scores = (tensor[0].cpu() for tensor in padded)

    real = scores > -math.inf
    boxes = resize_bbox(boxes[real], resized.shape[1:], image.shape[1:])
    boxes = boxes + torch.tensor([left, top] * 2)
    boxes = clip_bbox(boxes[None], torch.tensor([size]))[0]  # scaling can round outward
    return Detections(boxes, labels[real], scores[real])
