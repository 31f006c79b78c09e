"""Settings that suit a data set: how large to see its pictures, which anchors, and how long."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from config import ModelConfig
from utils.sizing import sizing_of

SMALL_PERCENTILE = 10  # of a class's boxes
SMALL_PIXELS = 24  # what such a box should measure in the resized picture
LONG_SIDES = (320, 1024)
# Pixels of such a box: under the first, the map's stride is 4, and from the second it is 16.
FINE_BELOW, COARSE_FROM = 12, 64
PICTURES_SEEN = 2400  # in a whole run, within the limits on epochs
EPOCHS = (6, 100)


class Objects(NamedTuple):
    """The boxes of a split that must be found."""

    boxes: np.ndarray  # [M, 4]
    labels: np.ndarray  # [M]
    sizes: np.ndarray  # [M, 2], the height and width of each one's picture


def resized_boxes(objects: Objects, config: ModelConfig) -> np.ndarray:
    """The boxes as training sees them."""
    boxes, _, sizes = objects
    sizing = sizing_of(config).for_training()
    distinct, which = np.unique(sizes, axis=0, return_inverse=True)
    scales = np.array([sizing.shape(size) for size in distinct.tolist()]) / distinct
    return (boxes * np.tile(scales[which, ::-1], 2)).astype(np.float32)


def box_sizes(boxes: np.ndarray) -> np.ndarray:
    """The roots of their areas."""
    return np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))


def spread_sizes(sizes: np.ndarray, count: int, stride: int) -> tuple[int, ...]:
    """Anchor sizes in equal ratios, from the smallest boxes to the largest."""
    small, large = np.percentile(sizes, [2, 98]).clip(stride)
    return tuple(round(size) for size in np.geomspace(small, max(large, 1.5 * small), count))


def fit_model(config: ModelConfig, objects: Objects, fixed: Collection[str]) -> dict[str, Any]:
    """Changes to a Faster R-CNN's settings, other than to the `fixed` ones."""
    boxes, labels, sizes = objects
    changes: dict[str, Any] = {}

    def settle(**values: Any) -> ModelConfig:
        changes.update({name: value for name, value in values.items() if name not in fixed})
        return replace(config, **changes)

    # By class, as each counts alike in mAP, however rare it is.
    shares = box_sizes(boxes) / sizes.max(1)
    small = min(np.percentile(shares[labels == c], SMALL_PERCENTILE) for c in np.unique(labels))
    if "min_size" in fixed:
        settle(max_size=max(2 * config.min_size, LONG_SIDES[0]))
    else:
        wanted = np.clip(SMALL_PIXELS / small, *LONG_SIDES)
        side = config.max_size if "max_size" in fixed else 32 * round(wanted / 32)
        settle(min_size=side, max_size=side)

    resized = resized_boxes(objects, settle())
    pixels = small * np.median(box_sizes(resized) / shares)
    if config.pyramid_width and len(config.strides) == 1:
        settle(strides=(4 if pixels < FINE_BELOW else 8 if pixels < COARSE_FROM else 16,))

    extents = resized[:, 2:] - resized[:, :2]
    flat, tall = np.percentile(extents[:, 1] / extents[:, 0], [5, 95]).clip(1 / 16, 16)
    ratios = np.geomspace(flat, tall, len(config.anchor_ratios))
    strides = settle().strides
    settle(
        anchor_sizes=spread_sizes(box_sizes(resized), len(config.anchor_sizes), strides[0]),
        anchor_ratios=tuple(round(float(ratio), 2) for ratio in ratios),
    )
    return changes


def fit_epochs(pictures: int) -> int:
    return min(max(math.ceil(PICTURES_SEEN / pictures), EPOCHS[0]), EPOCHS[1])
