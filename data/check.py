"""The `check` command's findings: what a data set holds, and what is wrong with it."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data.index import Index, join
from data.sources import Sources
from utils.drawing import contact_sheet, draw_boxes
from utils.images import read_image

SHEET_PICTURES = 12


def survey(sources: Sources) -> tuple[dict[str, Any], Index]:
    """The report as `--json` prints it, and all the readable pictures, each once."""
    splits = {name: sources.read(name) for name in sources.splits}
    everything = join(list(splits.values()), sources.label_names(list(splits.values())))
    digests = sources.checker.digests(everything)
    plan = sources.plan_training()

    def counts(index: Index) -> dict[str, Any]:
        labels = index.relabel(everything.label_names).labels
        per_class = np.bincount(labels, minlength=len(everything.label_names)).tolist()
        classes = dict(zip(everything.label_names, per_class, strict=True))
        return {"images": len(index), "boxes": len(labels), "classes": classes}

    report = {
        "format": ",".join(dict.fromkeys(source.format for source in sources.all)),
        "classes": list(everything.label_names),
        "splits": {name: counts(index) for name, index in splits.items()},
        "trains_on": plan.train_name,
        "problems": sources.problems.by_file(),
    }
    first = np.isin(np.arange(len(digests)), np.unique(digests, return_index=True)[1])
    return report, everything.select(first & (digests != b""))


def draw_sheet(index: Index, path: Path) -> None:
    """Pictures from all through the data, with their boxes as training will see them."""
    pictures: list[Image.Image] = []
    for i in np.unique(np.linspace(0, len(index) - 1, SHEET_PICTURES).astype(int)):
        rows, pixels = index.rows(i), read_image(index.file(i)).transpose(2, 0, 1)
        picture = draw_boxes(pixels, index.label_names, index.boxes[rows], index.labels[rows])
        picture.thumbnail((960, 960))
        pictures.append(picture)
    path.parent.mkdir(parents=True, exist_ok=True)
    contact_sheet(pictures).save(path, quality=90)


def describe(report: dict[str, Any]) -> str:
    """The report for people."""
    splits = report["splits"]
    rows = [
        ("", *splits),
        *((key, *(s[key] for s in splits.values())) for key in ("images", "boxes")),
    ]
    rows += [
        (f"  {name}", *(s["classes"][name] for s in splits.values())) for name in report["classes"]
    ]
    left, width = max(len(row[0]) for row in rows), max(8, *map(len, splits)) + 2

    lines = [f"format: {report['format']}"]
    lines += [
        row[0].ljust(left) + "".join(str(cell).rjust(width) for cell in row[1:]) for row in rows
    ]
    if "unmatched_share" in report:
        lines.append(f"boxes that no anchor can match: {report['unmatched_share']:.1%}")
    lines += [f"{p['level']}: {p['file']}: {p['message']}" for p in report["problems"]]
    ready = f"Ready to train on {report['trains_on']}"
    errors = sum(problem["level"] == "error" for problem in report["problems"])
    lines.append(f"{errors} error(s) to mend before training" if errors else ready)
    return "\n".join(lines)
