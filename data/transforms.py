"""What happens to a training picture, and to its boxes, before the model sees it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from config import Resize
from data.augment import AUGMENTATIONS, VIEWS, View
from utils.messages import UserError
from utils.sizing import Sizing, scale_between
from utils.structures import Sample

Example = Sequence[Tensor]  # an image, its boxes and their labels, as `get_example` gives them


@dataclass(frozen=True)
class Transform:
    """Augment and resize. Pixels stay uint8: the model normalises on its own device."""

    min_size: int = 600
    max_size: int = 1000
    resize: Resize = "keep"
    augment: Sequence[str] = ("flip",)

    def __post_init__(self) -> None:
        if isinstance(self.augment, str):
            object.__setattr__(self, "augment", self.augment.split(","))
        if unknown := [name for name in self.augment if name not in AUGMENTATIONS]:
            raise UserError(f"--augment takes {', '.join(AUGMENTATIONS)}; not {unknown[0]!r}")
        if "multi-scale" in self.augment and self.resize != "keep":
            raise UserError(
                "a square has one size, so --augment=multi-scale cannot work; try jitter"
            )

    @property
    def partners(self) -> int:
        """How many other examples it mixes into each one."""
        return 3 * ("mosaic" in self.augment)

    @property
    def views(self) -> int | None:
        """How many different pictures it can make of one, or None if there is no end to them."""
        return math.prod(VIEWS.get(name, 0) for name in set(self.augment)) or None

    def __call__(self, example: Example, *others: Example) -> Sample:
        sizing = Sizing(self.min_size, self.max_size, self.resize).for_training()
        view, *more = (View(e[0], e[1], e[2], sizing) for e in (example, *others))
        original, view = view.size, view._replace(others=more or [view] * self.partners)
        for name, augment in AUGMENTATIONS.items():
            if name in self.augment:
                view = augment(view)
        view = view.resized()
        return Sample(view.image, view.boxes, view.labels, scale_between(original, view.size))
