"""Max pooling of `[B, H, W, C]` maps on a CPU."""

import math
from typing import Any

import numpy as np
from numba import prange

from model.ops.cpu import LANES
from model.ops.simd import if_greater, inline, kernel, load, splat, store


@inline
def _larger(a: Any, b: Any) -> Any:
    return if_greater(a, b, a, b)


@kernel
def halve(x: Any, y: Any) -> None:
    """2x2 windows. The last may hang over the edge."""
    for line in prange(len(y) * y.shape[1]):
        b, row = divmod(np.int64(line), y.shape[1])
        above, below = x[b, 2 * row], x[b, min(2 * row + 1, x.shape[1] - 1)]
        for column in range(y.shape[2]):
            left, right = 2 * column, min(2 * column + 1, x.shape[2] - 1)
            for c in range(0, x.shape[3], LANES):
                top = _larger(load(above, (left, c)), load(above, (right, c)))
                bottom = _larger(load(below, (left, c)), load(below, (right, c)))
                store(y, (b, row, column, c), _larger(top, bottom))


@inline
def _span(low: Any, high: Any, scale: Any, place: int, size: int, cells: int) -> Any:
    """As `bin_span` in roi.cu, in the same precision. C rounds halves away from zero."""
    first = int(math.copysign(math.floor(abs(low * scale) + 0.5), low))
    last = int(math.copysign(math.floor(abs(high * scale) + 0.5), high))
    step = np.float32(max(last - first + 1, 1)) / np.float32(size)
    begin = first + math.floor(np.float32(place) * step)
    end = first + math.ceil(np.float32(place + 1) * step)
    return min(max(begin, 0), cells), min(max(end, 0), cells)


@kernel
def pool_rois(x: Any, rois: Any, scale: float, pooled: Any, winners: Any) -> None:
    """As `pool` in roi.cu. `winners` are floats, and are not wanted if there are none."""
    size, width = pooled.shape[2], x.shape[2]
    for number in prange(len(rois) * rois.shape[1]):
        b, r = divmod(np.int64(number), rois.shape[1])
        x1, y1, x2, y2 = rois[b, r, 0], rois[b, r, 1], rois[b, r, 2], rois[b, r, 3]
        for i in range(size):
            top, bottom = _span(y1, y2, np.float32(scale), i, size, x.shape[1])
            for j in range(size):
                left, right = _span(x1, x2, np.float32(scale), j, size, width)
                empty = top >= bottom or left >= right
                for c in range(0, x.shape[3], LANES):
                    best, winner = splat(0 if empty else -math.inf), splat(-1)
                    for row in range(top, bottom):
                        for column in range(left, right):
                            value, cell = load(x, (b, row, column, c)), splat(row * width + column)
                            winner = if_greater(value, best, cell, winner)
                            best = _larger(value, best)
                    store(pooled, (b, r, i, j, c), best)
                    if len(winners):
                        store(winners, (b, r, i, j, c), winner)
