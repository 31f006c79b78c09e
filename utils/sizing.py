"""The size at which a model sees a picture."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from config import ModelConfig, Resize


class Sizing(NamedTuple):
    min_size: int = 600
    max_size: int = 1000
    mode: Resize = "keep"

    def shape(self, size: Sequence[float]) -> tuple[int, int]:
        """What a picture of this height and width is resized to, before any padding or cropping."""
        if self.mode == "warp":
            return self.min_size, self.min_size
        longest = {"keep": self.max_size, "pad": self.min_size, "crop": math.inf}[self.mode]
        scale = min(self.min_size / min(size), longest / max(size))
        return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)

    def for_training(self) -> "Sizing":
        return self if self.mode == "keep" else self._replace(mode="warp")


def sizing_of(config: ModelConfig) -> Sizing:
    return Sizing(config.min_size, config.max_size, config.resize)


def scale_between(original: Sequence[int], resized: Sequence[int]) -> float:
    """Resized pixels per original pixel, along the longer side, where rounding matters least."""
    return max(resized) / max(original)
