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
from utils.structures import Detections, Sample, make_batch

if TYPE_CHECKING:
    from model.faster_rcnn import FasterRCNN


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
    model: "FasterRCNN", images: Picture | Iterable[Picture], score_thresh: float, precision: str
) -> list[Detections]:
    is_stack = isinstance(images, np.ndarray | Tensor) and images.ndim == 4
    pictures: Any = [images] if isinstance(images, Picture) and not is_stack else images
    # One at a time: padding, and the kernels that libraries pick for each batch size, would make
    # a picture's detections depend on its companions.
    dtype = pick_dtype(precision, model.loc_std.device)
    with evaluating(model):
        return [_predict(model, to_tensor(p), score_thresh, dtype) for p in pictures]


def _predict(
    model: "FasterRCNN", image: Tensor, score_thresh: float, dtype: torch.dtype
) -> Detections:
    resized, scale = resize(image, model.config.min_size, model.config.max_size)
    batch = make_batch([Sample(resized, torch.empty(0, 4), torch.empty(0), scale)])
    device, replayer = model.loc_std.device, detection_replayer(model)
    with replayer.lock, autocast(device, dtype):
        detect = partial(model.detect, score_thresh=score_thresh)
        padded = replayer(model, detect, batch.to(device), score_thresh, dtype)
        boxes, labels, scores = (tensor[0].cpu() for tensor in padded)

    real = scores > -math.inf
    boxes = resize_bbox(boxes[real], resized.shape[1:], image.shape[1:])
    boxes = clip_bbox(boxes[None], torch.tensor([image.shape[1:]]))[0]  # scaling can round outward
    return Detections(boxes, labels[real], scores[real])
