"""Why mAP was lost, at an IoU of 0.5, after Bolya et al. 2020 (TIDE)."""

from collections.abc import Iterator, Sequence

import numpy as np

from utils.metrics import (
    MIN_IOU,
    RIGHT,
    WRONG,
    Found,
    Truth,
    best_matches,
    judge,
    overlaps,
    ranked,
    voc_scores,
)

NEAR_IOU = 0.1  # a box that overlaps an object less was not aimed at it
MAX_PAIRS = 2**20
KINDS = ("wrong class", "poor box", "duplicate", "background", "missed")
WRONG_CLASS, POOR_BOX, DUPLICATE, BACKGROUND, MISSED = range(5)
STAGES = ("no matching anchor", "no proposal", "the head")


def by_picture(found: Found, truth: Truth, rows: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Some of those detections, the true boxes of their picture, and `overlaps` between them."""
    rows = rows[np.argsort(found.pictures[rows], kind="stable")]
    order = np.argsort(truth.pictures, kind="stable")
    pictures, starts = np.unique(found.pictures[rows], return_index=True)
    bounds = np.searchsorted(truth.pictures[order], [pictures, pictures + 1])
    for own, first, end in zip(np.split(rows, starts)[1:], *bounds, strict=True):
        if first == end:
            continue
        objects = order[first:end]
        for part in np.array_split(own, len(own) * len(objects) // MAX_PAIRS + 1):
            yield part, objects, *overlaps(found.boxes[part, None], truth.boxes[objects])


class Errors:
    """Each wrong detection's kind, and the object that it was aimed at. -1 stands for none."""

    def __init__(self, found: Found, truth: Truth, label_names: Sequence[str]) -> None:
        self.found, self.truth, self.label_names = found, truth, label_names
        self.targets = best_matches(found, truth, len(label_names))
        self.outcomes = judge(self.targets, found, truth)
        wrong = self.outcomes == WRONG
        self.kinds = np.where(wrong, np.where(self.targets >= 0, DUPLICATE, BACKGROUND), -1)

        astray = np.flatnonzero(self.kinds == BACKGROUND)
        for rows, objects, iou, _ in by_picture(found, truth, astray):
            iou, same = (
                iou * ~truth.difficult[objects],
                found.labels[rows, None] == truth.labels[objects],
            )
            for kind, own, least in (
                (POOR_BOX, iou * same, NEAR_IOU),
                (WRONG_CLASS, iou * ~same, MIN_IOU),
            ):
                fits = own.max(1) >= least
                self.kinds[rows[fits]], self.targets[rows[fits]] = (
                    kind,
                    objects[own.argmax(1)[fits]],
                )

        self.unfound = self.unfound_by(np.ones(len(wrong), bool))
        self.missed = self.unfound.copy()  # and not even aimed at
        self.missed[self.targets[self.targets >= 0]] = False

    def unfound_by(self, kept: np.ndarray) -> np.ndarray:
        """The objects that have no right detection among the `kept`."""
        unfound = ~self.truth.difficult
        unfound[self.targets[kept & (self.outcomes == RIGHT)]] = False
        return unfound

    def _nearest_tries(self, wanted: np.ndarray, unfound: np.ndarray) -> np.ndarray:
        """Of those wrong detections, the best one of each unfound object."""
        rows = ranked(self.found, wanted & unfound[self.targets])
        return rows[np.unique(self.targets[rows], return_index=True)[1]]

    def count(self, kind: int) -> int:
        return int(self.missed.sum() if kind == MISSED else (self.kinds == kind).sum())

    def map_without(self, kind: int | None, metric: str) -> float:
        """The mAP if every error of one kind were put right, and no other."""
        found, truth = Found(*(column.copy() for column in self.found)), self.truth
        kept = self.kinds != kind
        if kind in (WRONG_CLASS, POOR_BOX):
            rows = self._nearest_tries(~kept, self.unfound)
            objects, kept[rows] = self.targets[rows], True
            found.labels[rows], found.boxes[rows] = truth.labels[objects], truth.boxes[objects]
        if kind == MISSED:
            truth = truth._replace(difficult=truth.difficult | self.missed)
        if truth.difficult.all():
            return 1.0
        ap = voc_scores(Found(*(c[kept] for c in found)), truth, self.label_names, metric).ap
        classes = np.unique(self.truth.labels[~self.truth.difficult]).tolist()
        # A class of which every object was missed has nothing left to get wrong.
        return float(np.mean([ap.get(self.label_names[label], 1) for label in classes]))

    def confusion(self, kept: np.ndarray) -> np.ndarray:
        """Counts of [true, predicted] class. The last row is no object, the last column no box."""
        none, unfound = len(self.label_names), self.unfound_by(kept)
        true = np.where(self.outcomes == RIGHT, self.found.labels, none)
        mistaken = self._nearest_tries(kept & (self.kinds == WRONG_CLASS), unfound)
        true[mistaken] = self.truth.labels[self.targets[mistaken]]
        unfound[self.targets[mistaken]] = False

        counts, counted = np.zeros((none + 1, none + 1), int), kept & (self.outcomes >= WRONG)
        np.add.at(counts, (true[counted], self.found.labels[counted]), 1)
        np.add.at(counts, (self.truth.labels[unfound], none), 1)
        return counts

    def mistakes_by_picture(self, kept: np.ndarray, n_pictures: int) -> np.ndarray:
        """`[pictures, 2]`: unfound objects, and wrong detections."""
        owners = (
            self.truth.pictures[self.unfound_by(kept)],
            self.found.pictures[kept & (self.kinds >= 0)],
        )
        return np.column_stack([np.bincount(x, minlength=n_pictures) for x in owners])


def losing_stages(unanchored: np.ndarray, proposal_iou: np.ndarray) -> np.ndarray:
    """For each object, were it not found, which of STAGES lost it."""
    return np.where(proposal_iou >= MIN_IOU, 2, np.where(unanchored, 0, 1))
