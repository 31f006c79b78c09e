"""Showing finished runs in visdom, from their metrics.jsonl."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from PIL import Image

from utils.dashboard.panes import Dashboard, env_name
from utils.files import UniqueNames
from utils.images import read_image
from utils.messages import FileError, UserError, log
from utils.run_folder import read_metrics

PATIENCE = 30  # seconds that the server gets to take a run


def replay(folders: Sequence[Path], port: int) -> None:
    """Returns once they are sent if a server was there already, and else serves until Ctrl-C."""
    runs = [(folder, read_metrics(folder)) for folder in folders]
    for folder, lines in runs:
        if not lines:
            raise FileError(folder, "not a run folder: it has no metrics.jsonl")

    names, envs, serving = UniqueNames(), [], False
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        for folder, lines in runs:
            dashboard = Dashboard(names.claim(env_name(folder.resolve().name)), port, Path(scratch))
            if not (connection := dashboard.connection):
                raise UserError("the dashboard needs visdom")
            stack.callback(connection.close)
            for line in lines:
                dashboard.record(line)
            if (sheet := folder / "detections.jpg").exists():
                dashboard.picture("detections", Image.fromarray(read_image(str(sheet))))
            if not connection.wait_until_sent(PATIENCE):
                raise UserError(f"visdom does not answer on port {port}; try another --port")
            port, serving = connection.port, serving or connection.server is not None
            envs.append(connection.env)

        if len(envs) > 1:
            log.info(f"All together: http://127.0.0.1:{port}/compare/{'+'.join(envs)}")
        if serving:
            log.info("Ctrl-C stops the server")
        while serving:
            time.sleep(60)
