"""report.html for people, and report.json with the same figures for programs and for `compare`."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from utils.drawing import draw_boxes
from utils.files import atomic_write
from utils.images import ImageFile, read_image
from utils.messages import FileError
from utils.metrics import NEITHER, RIGHT, Evaluation, ranked
from utils.report.bootstrap import Resampler, interval
from utils.report.charts import Chart, chart, training_charts
from utils.report.errors import KINDS, STAGES, Errors
from utils.report.page import data_url, write_page
from utils.thresholds import best_thresholds

WORST_PICTURES = 6
PICTURE_SIDE = 640
MOST_CLASSES = 100  # in the confusion matrix, and with a curve
MOST_LISTED = 300  # unfound objects on the page


def write_report(
    folder: Path,
    title: str,
    evaluation: Evaluation | None,
    settings: Mapping[str, Any],
    metrics: Sequence[Mapping[str, Any]] = (),
) -> Path:
    figures, drawings = _analyse(evaluation) if evaluation else ({}, {})
    with atomic_write(folder / "report.json") as file:
        file.write(json.dumps({"settings": settings, **figures}).encode())
    page = {"title": title, "settings": settings, "curves": training_charts({title: metrics})}
    write_page(folder / "report.html", "report.html", **page, scored=figures, **drawings)
    return folder / "report.html"


def _analyse(evaluation: Evaluation) -> tuple[dict[str, Any], dict[str, Any]]:
    split, scores, found, truth, names, files, stages, saved = evaluation
    errors, thresholds = Errors(found, truth, names), best_thresholds(found, truth, len(names))
    kept = found.scores > np.array(thresholds)[found.labels]
    confusion, at_half = errors.confusion(kept), errors.map_without(None, scores.metric)
    n_objects, n_kept, n_right = confusion.sum(1), confusion.sum(0), confusion.diagonal()
    present = np.flatnonzero(n_objects[:-1]).tolist()

    stems = np.array([Path(str(file)).stem for file in files])
    order = np.argsort(stems, kind="stable")
    counts = np.bincount(truth.pictures[~truth.difficult], minlength=len(files))
    identity = json.dumps([stems[order].tolist(), counts[order].tolist()]).encode()
    resampled = Resampler(found, truth, len(names), scores.metric).resampled(order)

    figures = {
        **scores.as_dict(),
        "split": split,
        "pictures": len(files),
        "pictures_digest": hashlib.sha256(identity).hexdigest(),
        "interval": interval(resampled),
        "map_at_iou_50": at_half,
        "errors": {
            name: {
                "count": errors.count(kind),
                "map_lost": errors.map_without(kind, scores.metric) - at_half,
            }
            for kind, name in enumerate(KINDS)
        },
        "classes": {
            names[label]: {
                "objects": int(n_objects[label]),
                "threshold": thresholds[label],
                "precision": float(n_right[label] / max(n_kept[label], 1)),
                "recall": float(n_right[label] / n_objects[label]),
                "saved_threshold": (saved or {}).get(names[label]),
            }
            for label in present
        },
        "stages": None
        if stages is None
        else {name: int((stages[errors.unfound] == i).sum()) for i, name in enumerate(STAGES)},
        "unfound": [
            {
                "image": str(files[truth.pictures[row]]),
                "label": names[truth.labels[row]],
                "box": [round(x, 1) for x in truth.boxes[row].tolist()],
                "stage": None if stages is None else STAGES[stages[row]],
            }
            for row in np.flatnonzero(errors.unfound)
        ],
        "resampled": resampled.round(6).tolist(),
    }

    used = np.flatnonzero(n_objects[:-1] + n_kept[:-1])
    shown = sorted(sorted(used.tolist(), key=lambda label: -n_objects[label])[:MOST_CLASSES])
    drawings = {
        "matrix": confusion[np.ix_([*shown, -1], [*shown, -1])].tolist(),
        "matrix_names": [names[label] for label in shown],
        "hidden_classes": len(used) - len(shown),
        "precision_recall": [_curve(errors, c, n_objects[c]) for c in shown if n_objects[c]],
        "worst": _worst_pictures(errors, kept, files),
        "most_listed": MOST_LISTED,
    }
    return figures, drawings


def _curve(errors: Errors, label: int, n_objects: int) -> Chart:
    rows = ranked(errors.found, (errors.found.labels == label) & (errors.outcomes != NEITHER))
    places = np.flatnonzero(errors.outcomes[rows] == RIGHT) + 1
    n_right = np.arange(len(places)) + 1
    points = np.column_stack([n_right / n_objects, n_right / places])
    points = np.concatenate([points[:1] * [0, 1], points, points[-1:] * [1, 0]])
    return chart(errors.label_names[label], "recall", {"precision": points}, unit=True)


def _worst_pictures(errors: Errors, kept: np.ndarray, files: Sequence[ImageFile]) -> list[dict]:
    found, truth, worst = errors.found, errors.truth, []
    mistakes, unfound = errors.mistakes_by_picture(kept, len(files)), errors.unfound_by(kept)
    for picture in np.argsort(-mistakes.sum(1), kind="stable")[:WORST_PICTURES]:
        if not mistakes[picture].any():
            break
        with suppress(FileError):  # saved detections are scored without their pictures
            whole = Image.fromarray(read_image(files[picture]))
            image = ImageOps.contain(whole, (PICTURE_SIDE, PICTURE_SIDE))
            pixels, scale = np.asarray(image).transpose(2, 0, 1), max(image.size) / max(whole.size)
            lost = unfound & (truth.pictures == picture)
            wrong = ranked(found, kept & (errors.kinds >= 0) & (found.pictures == picture))
            captions = [
                f"{errors.label_names[found.labels[r]]}: {KINDS[errors.kinds[r]]}" for r in wrong
            ]
            drawn = (
                draw_boxes(
                    pixels, errors.label_names, truth.boxes[lost] * scale, truth.labels[lost]
                ),
                draw_boxes(
                    pixels,
                    captions,
                    found.boxes[wrong] * scale,
                    np.arange(len(wrong)),
                    found.scores[wrong],
                ),
            )
            panes = zip(
                ("not found", "wrong"),
                mistakes[picture].tolist(),
                map(data_url, drawn),
                strict=True,
            )
            worst.append({"name": Path(str(files[picture])).name, "panes": list(panes)})
    return worst
