"""PASCAL VOC's average precision (Everingham et al. 2010), by the devkit's rules."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from utils.images import ImageFile

MIN_IOU = 0.5
MAX_DETECTIONS = 100  # that COCO's metric counts, of one class in one picture
RIGHT, WRONG, NEITHER = 1, 0, -1
RECALL_STEPS = {"voc07": 10, "coco": 100}  # voc12 takes the whole curve


class Truth(NamedTuple):
    """Every true box of a split."""

    pictures: np.ndarray  # int [M]
    labels: np.ndarray  # int [M]
    boxes: np.ndarray  # [M, 4]
    difficult: np.ndarray  # bool [M], crowds included
    crowd: np.ndarray  # bool [M]


class Found(NamedTuple):
    """Every detection on a split, numbered as its Truth is."""

    pictures: np.ndarray  # int [D]
    labels: np.ndarray  # int [D]
    boxes: np.ndarray  # [D, 4]
    scores: np.ndarray  # [D]


class Scores(NamedTuple):
    map: float
    metric: str
    ap: dict[str, float]  # classes with no box to find have no AP
    summary: dict[str, float | None] | None = None  # COCO's twelve figures

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value is not None}

    def table(self) -> str:
        rows = [*self.ap.items(), ("mAP", self.map), *list((self.summary or {}).items())[1:]]
        width = max(len(name) for name in ("class", *(name for name, _ in rows))) + 2
        lines = [
            f"{name:<{width}}{'-' if value is None else f'{value:.4f}'}" for name, value in rows
        ]
        iou = "0.5 to 0.95" if self.metric == "coco" else MIN_IOU
        return "\n".join([f"{'class':<{width}}AP ({self.metric}, IoU {iou})", *lines])


class Evaluation(NamedTuple):
    """A scored split. `found` is numbered as `truth` is."""

    split: str
    scores: Scores
    found: Found
    truth: Truth
    label_names: Sequence[str]
    files: Sequence[ImageFile]
    stages: np.ndarray | None = None  # [M], which stage would have lost each object
    saved_thresholds: Mapping[str, float] | None = None


def voc_scores(found: Found, truth: Truth, label_names: Sequence[str], metric: str) -> Scores:
    outcomes = judge(best_matches(found, truth, len(label_names)), found, truth)
    n_objects = np.bincount(truth.labels[~truth.difficult], minlength=len(label_names)).tolist()
    ap = {}
    for label in np.flatnonzero(n_objects).tolist():
        rows = ranked(found, (outcomes != NEITHER) & (found.labels == label))
        ap[label_names[label]] = average_precision(
            outcomes[rows] == RIGHT, n_objects[label], metric
        )
    return Scores(float(np.mean(list(ap.values()))), metric, ap)


def ranked(found: Found, wanted: np.ndarray) -> np.ndarray:
    """The rows at which `wanted` is true, from the best score down."""
    rows = np.flatnonzero(wanted)
    return rows[np.argsort(-found.scores[rows], kind="stable")]


def judge(matches: np.ndarray, found: Found, truth: Truth) -> np.ndarray:
    """The best detection of a box is RIGHT, any later one WRONG, and a difficult box's NEITHER."""
    outcomes, hits = np.full(len(matches), WRONG, np.int8), ranked(found, matches >= 0)
    outcomes[hits[np.unique(matches[hits], return_index=True)[1]]] = RIGHT
    outcomes[hits[truth.difficult[matches[hits]]]] = NEITHER
    return outcomes


def best_matches(found: Found, truth: Truth, n_classes: int) -> np.ndarray:
    """For each detection, the true box of its picture and class that it overlaps most, or -1."""
    truth_keys = truth.pictures * n_classes + truth.labels
    order = np.lexsort((truth.crowd, truth_keys))
    keys = found.pictures * n_classes + found.labels
    first, end = (np.searchsorted(truth_keys[order], keys, side) for side in ("left", "right"))

    matches, best = np.full(len(keys), -1), np.zeros(len(keys))
    # Round k tries every detection against the k-th box of its own picture and class.
    active = np.arange(len(keys))
    for k in range((end - first).max(initial=0)):
        active = active[first[active] + k < end[active]]
        candidates = order[first[active] + k]
        iou, inside = overlaps(found.boxes[active], truth.boxes[candidates])
        # A crowd takes any detection that lies in it, and that no single object takes.
        iou = np.where(truth.crowd[candidates], (inside >= MIN_IOU) * MIN_IOU, iou)
        better = (iou >= MIN_IOU) & (iou > best[active])
        matches[active[better]], best[active[better]] = candidates[better], iou[better]
    return matches


def overlaps(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The IoU, and the share of `a` that is inside `b`, of boxes that broadcast together."""
    corners = (np.moveaxis(x, -1, 0).astype(np.float64, "C") for x in (a, b))
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = corners
    width = (np.minimum(ax2, bx2) - np.maximum(ax1, bx1)).clip(0)
    shared = width * (np.minimum(ay2, by2) - np.maximum(ay1, by1)).clip(0)
    area_a, area_b = (ax2 - ax1).clip(0) * (ay2 - ay1).clip(0), (bx2 - bx1) * (by2 - by1)
    return shared / (area_a + area_b - shared), shared / area_a.clip(1e-12)


def average_precision(right: np.ndarray, n_objects: int, metric: str) -> float:
    """`right` says which of a class's detections were, from the best score down."""
    places = np.flatnonzero(right) + 1
    return float(area_under(np.arange(len(places)) + 1, places, np.array(n_objects), metric))


def area_under(
    n_right: np.ndarray, n_seen: np.ndarray, n_objects: np.ndarray, metric: str
) -> np.ndarray:
    """AP, from the counts so far at each right detection, which are along the last axis."""
    precision = n_right / n_seen.clip(1)
    best_from_here = np.flip(np.maximum.accumulate(np.flip(precision, -1), -1), -1)
    n_objects = n_objects[..., None].clip(1)
    if steps := RECALL_STEPS.get(metric):
        # In whole numbers, so that a recall of exactly 0.3 reaches its step.
        reached = (steps * n_right // n_objects + 1) / (steps + 1)
    else:
        reached = n_right / n_objects
    return (np.diff(reached, prepend=0) * best_from_here).sum(-1)
