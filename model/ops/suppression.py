"""Non-maximum suppression on a CPU, which stops at the count that is needed."""

from typing import Any

import numpy as np
from numba import prange

from model.ops.simd import kernel, step

STRETCH = 64  # survivors that a box meets at once, before the loop asks whether it may stop


@step
def _suppress(boxes: Any, threshold: float, kept: Any) -> None:
    survivors, count, zero = np.empty((5, len(kept)), np.float32), 0, np.float32(0)
    for i in range(len(boxes)):
        x1, y1, x2, y2 = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        area, covered, first = (x2 - x1) * (y2 - y1), False, 0
        while first < count and not covered:
            # Unsigned, as numba's check for negative indices would keep LLVM from vectorising.
            for k in range(np.uint64(first), np.uint64(min(first + STRETCH, count))):
                width = max(min(x2, survivors[2, k]) - max(x1, survivors[0, k]), zero)
                shared = width * max(min(y2, survivors[3, k]) - max(y1, survivors[1, k]), zero)
                covered |= shared / (survivors[4, k] + area - shared) > threshold
            first += STRETCH
        if not covered:
            for row, value in enumerate((x1, y1, x2, y2, area)):
                survivors[row, count] = value
            kept[count] = i
            count += 1
            if count == len(kept):
                return


@kernel
def suppress(ranked: Any, counts: Any, threshold: float, kept: Any) -> None:
    for group in prange(len(ranked)):
        _suppress(ranked[group, : counts[group]], threshold, kept[group])
