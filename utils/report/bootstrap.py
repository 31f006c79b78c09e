"""How much the mAP owes to the choice of pictures: its values on resamplings of them."""

import numpy as np

from utils.metrics import (
    MAX_DETECTIONS,
    MIN_IOU,
    NEITHER,
    RIGHT,
    WRONG,
    Found,
    Truth,
    area_under,
    best_matches,
    judge,
    ranked,
)
from utils.report.errors import by_picture

RESAMPLINGS = 1000
AT_ONCE = 2**22  # weights in memory


def coco_outcomes(found: Found, truth: Truth, n_classes: int) -> np.ndarray:
    """`[10, D]`, at each IoU. In COCO's rule a detection takes the best box that is still free."""
    keys = found.pictures * n_classes + found.labels
    order = np.lexsort((-found.scores, keys))
    counted = order[
        np.arange(len(order)) - np.searchsorted(keys[order], keys[order]) < MAX_DETECTIONS
    ]

    pairs: list[tuple] = []
    for rows, objects, iou, inside in by_picture(found, truth, counted):
        iou = np.where(truth.difficult[objects], inside, iou)
        iou *= found.labels[rows, None] == truth.labels[objects]
        i, j = np.nonzero(iou >= MIN_IOU)
        columns = (
            -found.scores[rows[i]],
            rows[i],
            truth.difficult[objects[j]],
            -iou[i, j],
            objects[j],
        )
        pairs += zip(*(column.tolist() for column in columns), strict=True)
    pairs.sort()

    outcomes = np.full((10, len(keys)), NEITHER, np.int8)
    outcomes[:, counted] = WRONG
    for own, least in zip(outcomes, np.linspace(MIN_IOU, 0.95, 10), strict=True):
        taken = set()
        for _, row, crowd, negated_iou, box in pairs:
            if -negated_iou >= least and (crowd or box not in taken) and own[row] == WRONG:
                own[row] = NEITHER if crowd else RIGHT
                taken.add(box)
    return outcomes


class Resampler:
    """The mAP of a split in which each picture counts some whole number of times."""

    def __init__(self, found: Found, truth: Truth, n_classes: int, metric: str) -> None:
        if metric == "coco":
            outcomes = coco_outcomes(found, truth, n_classes)
        else:
            outcomes = judge(best_matches(found, truth, n_classes), found, truth)[None]
        self.metric, self.classes = metric, []
        for label in np.unique(truth.labels[~truth.difficult]):
            rows = ranked(found, found.labels == label)
            rows = rows[: np.flatnonzero((outcomes[:, rows] == RIGHT).any(0)).max(initial=-1) + 1]
            owners = truth.pictures[~truth.difficult & (truth.labels == label)]
            self.classes.append((found.pictures[rows], outcomes[:, rows], owners))

    def maps(self, weights: np.ndarray) -> np.ndarray:
        """For each row of `[resamplings, pictures]`. NaN where no picture has an object."""
        total, n_classes = np.zeros(len(weights)), np.zeros(len(weights))
        for pictures, outcomes, owners in self.classes:
            n_objects, own = weights[:, owners].sum(1), weights[:, pictures]
            n_seen = own.cumsum(1)
            n_classes += n_objects > 0
            for at_iou in outcomes:
                hits, idle = np.flatnonzero(at_iou == RIGHT), np.flatnonzero(at_iou == NEITHER)
                n_idle = np.pad(own[:, idle].cumsum(1), ((0, 0), (1, 0)))[
                    :, idle.searchsorted(hits)
                ]
                counts = own[:, hits].cumsum(1), n_seen[:, hits] - n_idle
                total += area_under(*counts, n_objects, self.metric) / len(outcomes)
        return total / np.where(n_classes, n_classes, np.nan)

    def resampled(self, order: np.ndarray) -> np.ndarray:
        """Two runs draw the same pictures if each lists them in the same `order`."""
        rng, count = np.random.RandomState(0), len(order)  # its stream never changes
        widest = max(count, *(max(len(p), len(o)) for p, _, o in self.classes))
        maps = []
        for part in np.array_split(
            np.arange(RESAMPLINGS), min(RESAMPLINGS * widest // AT_ONCE + 1, RESAMPLINGS)
        ):
            draws = [
                np.bincount(order[rng.randint(count, size=count)], minlength=count) for _ in part
            ]
            maps.append(self.maps(np.array(draws)))
        every = np.concatenate(maps)
        return every[~np.isnan(every)]


def interval(values: np.ndarray) -> list[float]:
    """The middle 95%."""
    return np.percentile(values, [2.5, 97.5]).tolist()
