"""What the dashboard shows. visdom reads text as HTML, so users' words are escaped here."""

import html
import logging
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from utils.messages import log
from utils.run_folder import curve_points

SIZE = {"width": 400, "height": 290}
TEXT_STYLE = "font: 12px monospace; margin: 6px; white-space: pre-wrap"
MAX_POINTS = 1000
MAX_LOG_LINES = 200


def env_name(text: str) -> str:
    """visdom gives other characters meanings of their own."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".") or "run"


class Dashboard(logging.Handler):
    """Inside a `with` block it also shows the log. Switched off, it accepts and drops it all."""

    def __init__(self, env: str, port: int, folder: Path, enabled: bool = True) -> None:
        super().__init__()
        self.curves: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self.lines: deque[str] = deque(maxlen=MAX_LOG_LINES)
        self.connection = None
        if enabled and find_spec("visdom"):
            from utils.dashboard.connection import Connection

            self.connection = Connection(env_name(env), port, folder)
        elif enabled:
            needs = "use Python 3.12 or newer and " if sys.version_info < (3, 12) else ""
            log.warning(f"No dashboard, as visdom is not installed: {needs}pip install visdom")

    def __enter__(self) -> "Dashboard":
        log.addHandler(self)
        return self

    def __exit__(self, *exception: object) -> None:
        log.removeHandler(self)
        if self.connection:
            self.connection.close()

    def _show(self, title: str, kind: str, *values: Any, **options: Any) -> None:
        self._show_later(title, kind, lambda: values, **options)

    def _show_later(self, title: str, kind: str, values: Callable[[], Any], **options: Any) -> None:
        options = {"title": title, **SIZE, **options}
        if self.connection:
            self.connection.show(
                title,
                lambda client: getattr(client, kind)(*values(), win=title, opts=dict(options)),
            )

    def plot(self, title: str, x: float, y: float, xlabel: str = "step") -> None:
        """Add a point to a curve."""
        points = self.curves[title]
        points.append((x, y))

        def thinned() -> np.ndarray:
            # From the newest point back, so that that one is always shown.
            return np.array(points[:: -(len(points) // MAX_POINTS + 1)][::-1]).T[::-1]

        self._show_later(title, "line", thinned, xlabel=xlabel, markers=len(points) == 1)

    def record(self, line: Mapping[str, Any]) -> None:
        """Plot a line of metrics.jsonl."""
        for point in curve_points(line):
            self.plot(*point)

    def picture(self, title: str, picture: Image.Image) -> None:
        # Twice the pane's size, for those who zoom in.
        fitted = ImageOps.pad(picture, (2 * SIZE["width"], 2 * SIZE["height"]), color="white")
        self._show(title, "image", np.asarray(fitted).transpose(2, 0, 1))

    def confusion(self, title: str, counts: np.ndarray, names: Sequence[str]) -> None:
        """Each row as shares, or background's count would drown the rest."""
        shares = counts / counts.sum(1, keepdims=True).clip(1)
        ticks = [html.escape(name, quote=False) for name in names]
        # Class names that look like numbers or dates must not become an axis of those.
        axes = {
            axis: {"type": "category", "title": {"text": text}, "automargin": True}
            for axis, text in (("xaxis", "predicted"), ("yaxis", "true"))
        }
        names_and_axes = {"rownames": ticks, "columnnames": ticks, "layoutopts": {"plotly": axes}}
        self._show(title, "heatmap", shares, xmin=0, xmax=1, **names_and_axes)

    def text(self, title: str, lines: Sequence[str]) -> None:
        body = html.escape("\n".join(lines))
        self._show(title, "text", f'<pre style="{TEXT_STYLE}">{body}</pre>')

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.appendleft(record.getMessage())
        self.text("log, newest first", list(self.lines))
