"""COCO's twelve figures, computed by faster-coco-eval, which follows pycocotools."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from utils.messages import log
from utils.metrics import MAX_DETECTIONS, Found, Scores, Truth

SUMMARY = (
    *("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large"),
    *("AR1", "AR10", "AR100", "AR_small", "AR_medium", "AR_large"),
)


def _as_coco(rows: Found | Truth, n_pictures: int, n_classes: int, **more: np.ndarray) -> COCO:
    corners = rows.boxes.astype(np.float64)
    bbox = np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1)
    columns = {
        "id": np.arange(len(bbox)) + 1,
        "image_id": rows.pictures,
        "category_id": rows.labels,
        "bbox": bbox,
        "area": bbox[:, 2] * bbox[:, 3],
        **more,
    }
    entries = zip(*(column.tolist() for column in columns.values()), strict=True)
    content: dict[str, Any] = {
        "images": [{"id": i} for i in range(n_pictures)],
        "categories": [{"id": i} for i in range(n_classes)],
        "annotations": [dict(zip(columns, entry, strict=True)) for entry in entries],
    }
    return COCO(content)


def coco_scores(
    found: Found, truth: Truth, areas: np.ndarray, label_names: Sequence[str]
) -> Scores:
    """Difficult boxes count as crowds. Equal scores rank by their pictures' numbers."""
    pairs = np.unique(truth.pictures * len(label_names) + truth.labels, return_counts=True)[1]
    if pairs.max() > MAX_DETECTIONS:
        log.warning(
            f"COCO's metric counts {MAX_DETECTIONS} detections of a class in a picture, and one "
            f"has {pairs.max()} objects; --metric=voc12 has no such limit"
        )

    counts = (max(truth.pictures.max(), found.pictures.max(initial=0)) + 1, len(label_names))
    evaluation = COCOeval_faster(
        _as_coco(truth, *counts, area=areas, iscrowd=truth.difficult.astype(int)),
        _as_coco(found, *counts, score=found.scores),
        "bbox",
        print_function=lambda *_: None,
    )
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()

    # -1 marks a class or a size with nothing to find.
    per_class = evaluation.eval["precision"][:, :, :, 0, -1].mean((0, 1)).tolist()
    ap = {name: value for name, value in zip(label_names, per_class, strict=True) if value >= 0}
    values = [float(value) if value >= 0 else None for value in evaluation.stats[: len(SUMMARY)]]
    return Scores(values[0] or 0.0, "coco", ap, dict(zip(SUMMARY, values, strict=True)))
