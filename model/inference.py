"""Running a detector on users' pictures: tile, resize, detect, and map the boxes back."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from config import DEFAULT_THRESHOLD, ModelConfig, Precision
from model.ops.graphs import detection_replayer
from utils.boxes import bbox_intersection, bbox_iou, clip_bbox, resize_bbox
from utils.hardware import autocast, pick_dtype
from utils.preprocess import Picture, resize, to_tensor
from utils.sizing import scale_between, sizing_of
from utils.structures import Detections, Sample, make_batch
from utils.tiling import Tile, tiles_of

if TYPE_CHECKING:
    from model.detector import Detector


class Sighting(NamedTuple):
    """What a detector makes of one picture, in that picture's pixels."""

    detections: Detections
    proposals: Tensor  # [R, 4], the boxes that its head was shown; none if it has one stage


class Predictor:
    """All that is built on `look`, which a network and an ONNX file each do in their own way."""

    label_names: tuple[str, ...]
    config: ModelConfig
    thresholds: tuple[float, ...] | None = None  # for each class, chosen on validation

    def look(self, image: Tensor, score_thresh: float, precision: Precision) -> Sighting:
        """At the whole of a uint8 `[3, H, W]` picture at once."""
        raise NotImplementedError

    def predict(
        self,
        images: Picture | Iterable[Picture],
        score_thresh: float | None = None,
        precision: Precision = "auto",
    ) -> list[Detections]:
        """Detections for each picture, in its own pixels, on the CPU. The model is left as it was.

        A picture is a path, a PIL image, an array or a tensor, of any size. With no
        `score_thresh`, each class has its own of `thresholds`, or else 0.5.
        """
        is_stack = isinstance(images, np.ndarray | Tensor) and images.ndim == 4
        pictures: Any = [images] if isinstance(images, Picture) and not is_stack else images
        each = self.class_thresholds(score_thresh)
        # One at a time: padding, and the kernels that libraries pick for each batch size, would
        # make a picture's detections depend on its companions.
        found = (self.search(to_tensor(p), min(each), precision).detections for p in pictures)
        return [d.chosen(d.scores > torch.tensor(each)[d.labels]) for d in found]

    def class_thresholds(self, score_thresh: float | None = None) -> tuple[float, ...]:
        if score_thresh is None and self.thresholds:
            return self.thresholds
        return (DEFAULT_THRESHOLD if score_thresh is None else score_thresh,) * len(
            self.label_names
        )

    def search(self, image: Tensor, score_thresh: float, precision: Precision) -> Sighting:
        """`look` at each tile, and merge what they find."""
        tiles = tiles_of(image.shape[1:], self.config.tile)
        if len(tiles) == 1:
            return self.look(image, score_thresh, precision)
        parts, proposals = [], []
        for tile in tiles:
            left, top, right, bottom = tile.window
            found, proposed = self.look(image[:, top:bottom, left:right], score_thresh, precision)
            corner = torch.tensor([left, top] * 2)
            found = found._replace(boxes=found.boxes + corner)
            parts.append(found.chosen(torch.from_numpy(tile.answers_for(found.boxes.numpy()))))
            proposals.append(proposed + corner)
        return Sighting(_merged(parts, tiles, self.config.nms_thresh), torch.cat(proposals))


def _merged(parts: Sequence[Detections], tiles: Sequence[Tile], nms_thresh: float) -> Detections:
    """An object in an overlap is found twice. Only tiles that meet are compared."""
    windows, kept = torch.tensor([tile.window for tile in tiles]), []
    for place, own in enumerate(parts):
        beaten = torch.zeros_like(own.labels, dtype=torch.bool)
        for near in bbox_intersection(windows[place, None], windows)[0].nonzero()[:, 0].tolist():
            boxes, labels, scores = parts[near]
            same = (bbox_iou(own.boxes, boxes) > nms_thresh) & (own.labels[:, None] == labels)
            better = scores >= own.scores[:, None] if near < place else scores > own.scores[:, None]
            beaten |= (same & better).any(1) & (near != place)
        kept.append(own.chosen(~beaten))
    every = Detections(*map(torch.cat, zip(*kept, strict=True)))
    return every.chosen(every.scores.argsort(descending=True, stable=True))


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


def run_network(
    model: "Detector", image: Tensor, score_thresh: float, precision: Precision
) -> Sighting:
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
    dtype = pick_dtype(precision, device)
    with replayer.lock, evaluating(model), autocast(device, dtype):
        detect = partial(model.detect_and_propose, score_thresh=score_thresh)
        padded, proposals = replayer(model, detect, batch.to(device), score_thresh, dtype)
        found = Detections(*(tensor[0].cpu() for tensor in padded))

    def in_original(boxes: Tensor) -> Tensor:
        boxes = resize_bbox(boxes, resized.shape[1:], image.shape[1:])
        boxes = boxes + torch.tensor([left, top] * 2)
        return clip_bbox(boxes[None], torch.tensor([size]))[0]  # scaling can round outward

    found = found.chosen(found.scores > -math.inf)
    return Sighting(found._replace(boxes=in_original(found.boxes)), in_original(proposals[0].cpu()))
