"""Where the tiles of a large picture lie, and which objects each of them answers for.

Tiles overlap, so an object smaller than the overlap lies whole in one. Larger objects are left to
larger tiles, and the largest is the picture itself.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from utils.messages import UserError

LEAST_SIDE = 64
OVERLAP = 0.25  # these three are shares of a tile's side
EDGE = 0.02  # a box this near a seam may have been cut by it
SURELY_WHOLE = 0.15  # a box this small is whole in some tile, and clear of its edges
GROWTH = 4  # from one size of tile to the next


class Tile(NamedTuple):
    window: tuple[int, int, int, int]  # x1, y1, x2, y2
    seams: tuple[bool, ...]  # which of those four edges lie inside the picture
    side: int
    least: float  # the smallest box that it answers for; smaller tiles have the rest

    def too_small(self, boxes: np.ndarray) -> np.ndarray:
        return (boxes[:, 2:] - boxes[:, :2]).max(1) < self.least

    def answers_for(self, boxes: np.ndarray) -> np.ndarray:
        """For `[N, 4]` boxes that were found in it, in the picture's pixels."""
        inwards, window = np.array([1, 1, -1, -1]), np.array(self.window)
        centres = np.tile(boxes[:, :2] + boxes[:, 2:], 2) / 2
        cut = (boxes - window) * inwards < EDGE * self.side
        # A neighbour sees this strip with more around it.
        marginal = (centres - window) * inwards < OVERLAP / 4 * self.side
        return ~((cut | marginal) & self.seams).any(1) & ~self.too_small(boxes)


def check_tile(side: int) -> None:
    if 0 < side < LEAST_SIDE:
        raise UserError(f"--tile is a side in pixels, of at least {LEAST_SIDE}, or 0 for none")


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    spare = max(length - side, 0)
    starts = np.linspace(0, spare, math.ceil(spare / (side * (1 - OVERLAP))) + 1)
    return [(round(start), min(round(start) + side, length)) for start in starts]


def tiles_of(size: Sequence[int], side: int) -> list[Tile]:
    """A `side` of 0, or a picture that fits in one, gives the picture alone."""
    height, width = size
    tiles, least, side = [], 0.0, side or max(size)
    while True:
        for top, bottom in _spans(height, side):
            for left, right in _spans(width, side):
                seams = (left > 0, top > 0, right < width, bottom < height)
                tiles.append(Tile((left, top, right, bottom), seams, side, least))
        if side >= max(size):
            return tiles
        least, side = SURELY_WHOLE * side, GROWTH * side
