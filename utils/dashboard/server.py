"""A visdom server that listens on loopback only and needs no internet.

Run as `python server.py PORT FOLDER`. It prints the port that it got, keeps its plots in FOLDER,
and stops when its standard input closes, so that it never outlives the run that started it.
"""

import os
import signal
import sys
import threading
from importlib.resources import files
from pathlib import Path

from tornado.web import StaticFileHandler
from visdom.server import app, run_server

# visdom expects to download these. Plotly comes from its Python package, the layout is ours, and
# the rest serve kinds of pane that we never draw.
_OURS = Path(__file__).resolve().with_name("static")
STAND_INS = {
    "plotly-plotly.min.js": Path(str(files("plotly"))) / "package_data" / "plotly.min.js",
    "layout_bin_packer.js": _OURS / "shelves.js",
    "react-grid-layout-styles.css": _OURS / "grid.css",
    "react-resizable-styles.css": _OURS / "grid.css",
    "tex-mml-svg.js": _OURS / "unused.js",
    "d3.v3.min.js": _OURS / "unused.js",
    "d3-selection-multi.v1.js": _OURS / "unused.js",
    "saveSvgAsPng.js": _OURS / "unused.js",
}


class OfflineFiles(StaticFileHandler):
    @classmethod
    def get_absolute_path(cls, root: str, path: str) -> str:
        own = super().get_absolute_path(root, path)
        return own if os.path.isfile(own) else str(STAND_INS.get(Path(path).name, own))

    def validate_absolute_path(self, root: str, absolute_path: str) -> str | None:
        if Path(absolute_path) in STAND_INS.values():
            return absolute_path
        return super().validate_absolute_path(root, absolute_path)


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def serve(port: int, folder: str) -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    app.tornado_settings["static_handler_class"] = OfflineFiles
    os.makedirs(folder, exist_ok=True)
    run_server.start_server(
        port=port,
        env_path=folder,
        base_url="",
        bind_local=True,
        print_func=lambda actual_port: print(actual_port, flush=True),
    )


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
