"""Line charts, as the numbers from which the page's template draws them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from utils.run_folder import curve_points

LEFT, RIGHT, TOP, BOTTOM = 46, 308, 8, 158  # of the plot, in a chart of 320 by 196
MAX_POINTS = 300


class Line(NamedTuple):
    name: str
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]


def _ticks(top: float, whole: bool) -> np.ndarray:
    """Round numbers from 0 to `top` or just past it."""
    rough = max(top / 5, 1) if whole else top / 5 or 0.2
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.999)
    return np.arange(max(math.ceil(top / step - 1e-6), 1) + 1) * step


def chart(title: str, x_label: str, series: Mapping[str, ArrayLike], unit: bool = False) -> Chart:
    """Each series is rows of x and y, from 0 up. With `unit`, both axes end at 1."""
    arrays = {name: np.reshape(points, (-1, 2)) for name, points in series.items()}
    tops = (1, 1) if unit else np.concatenate(list(arrays.values())).max(0)
    xs, ys = _ticks(tops[0], whole=not unit), _ticks(tops[1], whole=False)

    def across(x: Any) -> list[float]:
        return (LEFT + x / xs[-1] * (RIGHT - LEFT)).round(1).tolist()

    def up(y: Any) -> list[float]:
        return (BOTTOM - y / ys[-1] * (BOTTOM - TOP)).round(1).tolist()

    lines = []
    for name, points in arrays.items():
        if len(points) > MAX_POINTS:
            points = np.array([part.mean(0) for part in np.array_split(points, MAX_POINTS)])
        lines.append(Line(name, list(zip(across(points[:, 0]), up(points[:, 1]), strict=True))))
    x_ticks, y_ticks = (
        list(zip(place(ticks), (f"{t:g}" for t in ticks), strict=True))
        for place, ticks in ((across, xs), (up, ys))
    )
    return Chart(title, x_label, x_ticks, y_ticks, lines)


def training_charts(runs: Mapping[str, Sequence[Mapping[str, Any]]]) -> list[Chart]:
    """A chart for each curve of metrics.jsonl, with a line for each run."""
    curves: dict[tuple[str, str], dict[str, list]] = defaultdict(lambda: {run: [] for run in runs})
    for run, lines in runs.items():
        for line in lines:
            for title, x, y, x_label in curve_points(line):
                curves[title, x_label][run].append((x, y))
    order = sorted(curves, key=lambda key: (key[1] != "epoch", key[0] != "total_loss"))
    return [chart(*key, curves[key]) for key in order]
