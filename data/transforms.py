"""What happens to a training picture, and to its boxes, before the model sees it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from utils.boxes import flip_bbox, resize_bbox
from utils.preprocess import resize
from utils.structures import Sample


@dataclass(frozen=True)
class Transform:
    """Resize, and mirror at random. Pixels stay uint8: the model normalises on its own device."""

    min_size: int = 600
    max_size: int = 1000
    x_flip: bool = True
    y_flip: bool = False

    def __call__(self, example: Sequence[Tensor], rng: random.Random | None = None) -> Sample:
        """`example` is an image, its boxes and their labels, as `get_example` gives them."""
        original, boxes, labels = example[:3]
        image, scale = resize(original, self.min_size, self.max_size)
        boxes = resize_bbox(boxes, original.shape[1:], image.shape[1:])

        draw = rng.random if rng else random.random
        x_flip, y_flip = self.x_flip and draw() < 0.5, self.y_flip and draw() < 0.5
        if axes := [axis for axis, flip in ((2, x_flip), (1, y_flip)) if flip]:
            image = image.flip(axes)
            boxes = flip_bbox(boxes, image.shape[1:], x_flip, y_flip)
        return Sample(image, boxes, labels, scale)
