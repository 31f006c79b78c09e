"""The score above which a class's detections are worth keeping: where its F1 is highest."""

import numpy as np

from config import DEFAULT_THRESHOLD
from utils.metrics import NEITHER, RIGHT, Found, Truth, best_matches, judge, ranked

LEAST_OBJECTS = 5  # a class with fewer takes the threshold of all the classes together


def _best(scores: np.ndarray, right: np.ndarray, n_objects: int, floor: float) -> float | None:
    """Midway between the last score that is kept and the next, from scores in falling order."""
    if not right.any():
        return None
    following = np.append(scores[1:], floor)
    f1 = 2 * np.cumsum(right) / (np.arange(1, len(right) + 1) + n_objects)
    last = np.where(scores > following, f1, -1).argmax()  # no threshold parts equal scores
    return float(scores[last] + following[last]) / 2


def best_thresholds(found: Found, truth: Truth, n_classes: int, floor: float = 0) -> list[float]:
    """`floor` is the score down to which the detections go."""
    outcomes = judge(best_matches(found, truth, n_classes), found, truth)
    n_objects = np.bincount(truth.labels[~truth.difficult], minlength=n_classes)

    def best_of(wanted: np.ndarray, count: int) -> float | None:
        rows = ranked(found, wanted)
        return _best(found.scores[rows].astype(float), outcomes[rows] == RIGHT, count, floor)

    counted = outcomes != NEITHER
    shared = best_of(counted, int(n_objects.sum())) or DEFAULT_THRESHOLD
    return [
        (count >= LEAST_OBJECTS and best_of(counted & (found.labels == label), count)) or shared
        for label, count in enumerate(n_objects.tolist())
    ]
