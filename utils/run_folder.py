"""The folder that a training run writes to."""

import itertools
import json
import time
from pathlib import Path
from typing import Any

from utils.files import safe_name
from utils.messages import UserError, log

RUN_FILES = ("config.json", "metrics.jsonl", "last.pt", "best.pt", "detections.jpg", "split.json")


def _holds_a_run(path: Path) -> bool:
    return any((path / name).exists() for name in RUN_FILES)


def check_free(out: str | None) -> None:
    if out and Path(out).exists() and not Path(out).is_dir():
        raise UserError(f"--out={out} is a file, not a folder")
    if out and _holds_a_run(Path(out)):
        raise UserError(f"--out={out} holds an earlier run; name another folder, or delete it")


class RunFolder:
    """Takes `out`, or else checkpoints/ENV, numbered from 2 if earlier runs have that name."""

    def __init__(self, out: str | None, env: str, settings: dict[str, Any]) -> None:
        self.start = time.monotonic()
        name = safe_name(env)
        for number in itertools.count(1):
            check_free(out)
            self.path = Path(out or f"checkpoints/{name}{f'-{number}' if number > 1 else ''}")
            if not _holds_a_run(self.path) and self._claim(settings):
                break
        reason = f", as checkpoints/{name} holds an earlier run" if number > 1 else ""
        log.info(f"Writing to {self.path}{reason}")

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *exception: object) -> None:
        """A run that ends with no checkpoint leaves its name free for the next try."""
        if not (self.path / "last.pt").exists():
            for name in RUN_FILES:
                (self.path / name).unlink(missing_ok=True)

    def _claim(self, settings: dict[str, Any]) -> bool:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            # Of two runs that start together, only one can create the file.
            with (self.path / "config.json").open("x", encoding="utf-8") as file:
                print(json.dumps(settings, indent=2), file=file)
        except FileExistsError:
            return False
        return True

    def record(self, **values: Any) -> None:
        """Add a line to metrics.jsonl."""
        seconds = round(time.monotonic() - self.start, 2)
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps({**values, "seconds": seconds}), file=file)
