"""The records that pass between the data, the model and the trainer.

Boxes are float32 `x1, y1, x2, y2` in continuous pixels. A label is its class's place in
`label_names`. In a Batch, and so inside the model, it is 1 more, which leaves 0 for BACKGROUND.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

IGNORE = -1
BACKGROUND = 0

# The smallest side that still leaves one cell of a stride-16 feature map.
MIN_CANVAS = 16


class Sample(NamedTuple):
    """One resized picture."""

    image: Tensor  # uint8 [3, H, W], RGB
    boxes: Tensor  # [G, 4]
    labels: Tensor  # int64 [G], places in `label_names`, or IGNORE for a region not to learn from
    scale: float  # resized pixels per original pixel


class Batch(NamedTuple):
    """Pictures in the top left corner of one canvas, with their boxes padded to one count."""

    images: Tensor  # uint8 [B, 3, H, W], channels-last
    sizes: Tensor  # [B, 2], each picture's own height and width
    scales: Tensor  # [B]
    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # int64 [B, G]; classes count from 1, and padding is BACKGROUND

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


class Detections(NamedTuple):
    """Best first. A batch's have a leading B, and are padded with a score of -inf."""

    boxes: Tensor  # [D, 4]
    labels: Tensor  # int64 [D], places in `label_names`
    scores: Tensor  # [D]

    def chosen(self, rows: Tensor) -> "Detections":
        return Detections(*(column[rows] for column in self))


class LossReport(NamedTuple):
    """What a detector says of a training batch."""

    losses: dict[str, Tensor]  # named scalars
    confusion: dict[str, Tensor]  # for each stage, [true label, predicted label] counts


def make_batch(samples: Sequence[Sample], multiple: int = 1) -> Batch:
    """Pad samples into a batch. A `multiple` rounds its shapes up, so that few of them occur."""
    sizes = torch.tensor([sample.image.shape[1:] for sample in samples])
    needed = (*sizes.amax(0).clamp(min=MIN_CANVAS).tolist(), max(len(s.boxes) for s in samples))
    height, width, count = (max(-(-n // multiple), 1) * multiple for n in needed)

    images = torch.zeros(len(samples), height, width, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    boxes = torch.zeros(len(samples), count, 4)
    labels = torch.full((len(samples), count), BACKGROUND)
    for i, sample in enumerate(samples):
        images[i, :, : sample.image.shape[1], : sample.image.shape[2]] = sample.image
        boxes[i, : len(sample.boxes)] = sample.boxes
        labels[i, : len(sample.labels)] = sample.labels + (sample.labels != IGNORE)
    return Batch(images, sizes.float(), torch.tensor([s.scale for s in samples]), boxes, labels)
