"""Two runs side by side, and whether their mAPs differ by more than the pictures explain."""

from pathlib import Path
from typing import Any

import numpy as np

from utils.files import read_json
from utils.messages import FileError, UserError
from utils.report.bootstrap import interval
from utils.report.charts import training_charts
from utils.report.page import write_page
from utils.run_folder import RUN_FILES, read_config, read_metrics

# These say where a run reports to, and nothing of its result.
INCIDENTAL = {"out", "env", "flags", "job", "resume", "visdom", "port", "save_every", "json"}


def _read(folder: Path) -> dict[str, Any]:
    """A run that is still going, or was stopped, has settings and curves but no score."""
    if (path := folder / "report.json").exists():
        report = read_json(str(path))
        if not isinstance(report, dict) or "settings" not in report:
            raise FileError(path, "not a report of frcnn")
        return report
    if not (config := read_config(folder)):
        raise FileError(folder, "not a folder that train or eval --out wrote")
    return {"settings": config}


def compare_runs(folders: list[Path]) -> dict[str, Any]:
    a, b = reports = [_read(folder) for folder in folders]
    names = dict.fromkeys(name for report in reports for name in report["settings"])
    values = {name: [report["settings"].get(name) for report in reports] for name in names}
    result: dict[str, Any] = {
        "runs": [str(folder) for folder in folders],
        "settings": {n: v for n, v in values.items() if v[0] != v[1] and n not in INCIDENTAL},
        **{key: [report.get(key) for report in reports] for key in ("map", "metric", "split")},
        "difference": None,
        "interval": None,
    }
    if None in result["map"]:
        return result | {"verdict": f"{folders[result['map'].index(None)]} has no final score."}
    if a["metric"] != b["metric"] or a["pictures_digest"] != b["pictures_digest"]:
        cause = "by different metrics" if a["metric"] != b["metric"] else "on different pictures"
        advice = "Score both alike with eval --out, and compare those folders."
        return result | {"verdict": f"They were scored {cause}. {advice}"}

    low, high = interval(np.subtract(b["resampled"], a["resampled"]))
    difference = b["map"] - a["map"]
    verdict = f"B - A is {difference:+.4f}, with a paired 95% interval of {low:+.4f} to {high:+.4f}"
    if low > 0 or high < 0:
        verdict += f". {'B' if low > 0 else 'A'} is better by more than the pictures explain; "
        verdict += "other seeds may differ."
    else:
        verdict += ". These pictures cannot tell the two apart."
    return result | {"difference": difference, "interval": [low, high], "verdict": verdict}


def describe(comparison: dict[str, Any]) -> str:
    scores = zip(comparison["map"], comparison["metric"], comparison["split"], strict=True)
    rows = [
        ("", *(f"{letter}: {run}" for letter, run in zip("AB", comparison["runs"], strict=True))),
        *((name, str(a), str(b)) for name, (a, b) in comparison["settings"].items()),
        (
            "mAP",
            *("-" if m is None else f"{m:.4f} ({metric}, {split})" for m, metric, split in scores),
        ),
    ]
    widths = [max(len(row[column]) for row in rows) + 2 for column in range(2)]
    lines = [f"{name:<{widths[0]}}{a:<{widths[1]}}{b}" for name, a, b in rows]
    return "\n".join([*lines, "", comparison["verdict"]])


def write_comparison(comparison: dict[str, Any], path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.name in RUN_FILES:
        raise UserError(f"--out={path} must name an .html file other than a run's report.html")
    runs = zip("AB", comparison["runs"], strict=True)
    curves = training_charts({f"{letter}: {run}": read_metrics(Path(run)) for letter, run in runs})
    path.parent.mkdir(parents=True, exist_ok=True)
    write_page(path, "comparison.html", title="Two runs compared", curves=curves, **comparison)
