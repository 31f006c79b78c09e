"""Detections against a split's truth. Classes meet by name, never by number."""

from collections.abc import Sequence

import numpy as np

from data.index import Index
from utils.labels import match_names
from utils.messages import UserError, log
from utils.metrics import Evaluation, Found, Scores, voc_scores


def compare_classes(names: Sequence[str], index: Index, whose: str) -> None:
    """Refuse to score what has no class in common with the data, and report any other mismatch."""
    present = [index.label_names[label] for label in np.unique(index.labels)]
    missing = [
        n for n, place in zip(present, match_names(present, names), strict=True) if place < 0
    ]
    if missing and missing == present:
        raise UserError(f"{whose} has {_some(names)}, but the data has {_some(present)}")
    if missing:
        log.warning(f"{whose} lacks these classes, which score 0: {', '.join(missing)}")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")


def as_the_data_numbers(found: Found, names: Sequence[str], index: Index) -> Found:
    """`found`'s labels are places in `names`. Those beyond the index's pictures do not count."""
    labels = np.array(match_names(names, index.label_names), np.int64)[found.labels]
    known = (labels >= 0) & (found.pictures < len(index))
    return Found(*(column[known] for column in found._replace(labels=labels)))


def score_detections(found: Found, names: Sequence[str], index: Index, metric: str) -> Scores:
    if index.difficult.all():
        raise UserError("the pictures to be scored have no boxes, or only difficult ones")
    found, truth = as_the_data_numbers(found, names, index), index.truth()
    if metric != "coco":
        return voc_scores(found, truth, index.label_names, metric)

    from utils.coco_metrics import coco_scores  # slow to import

    rank = np.argsort(np.argsort(index.ids, kind="stable"))  # pycocotools goes by the ids' order
    found, truth = (
        found._replace(pictures=rank[found.pictures]),
        truth._replace(pictures=rank[index.owners]),
    )
    return coco_scores(found, truth, index.areas, index.label_names)


def scored(found: Found, names: Sequence[str], index: Index, split: str, metric: str) -> Evaluation:
    scores, own = (
        score_detections(found, names, index, metric),
        as_the_data_numbers(found, names, index),
    )
    return Evaluation(split, scores, own, index.truth(), index.label_names, index.files())
