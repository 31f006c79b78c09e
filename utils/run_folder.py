"""The folder that a training run writes to."""

import glob
import itertools
import json
import re
import sqlite3
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from utils.files import atomic_write, read_json, read_lines, safe_name
from utils.messages import FileError, UserError, log

REPORT_FILES = ("report.html", "report.json", "detections.jpg")
RUN_FILES = ("config.json", "metrics.jsonl", "last.pt", "best.pt", "split.json", *REPORT_FILES)
TILES_FILE = ".tiles"


def read_config(folder: Path) -> dict[str, Any]:
    """A run's config.json, or nothing where the folder holds no run of ours."""
    with suppress(OSError, FileError):
        config = read_json(str(folder / "config.json"))
        if isinstance(config, dict) and config.keys() >= {"flags", "job", "env"}:
            return config
    return {}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, less one that a kill has cut short."""
    path, lines = folder / "metrics.jsonl", []
    for line in read_lines(str(path)) if path.exists() else ():
        with suppress(ValueError):
            lines.append(json.loads(line))
    return lines


def curve_points(line: Mapping[str, Any]) -> list[tuple[str, float, float, str]]:
    """What a line of metrics.jsonl adds to the curves: title, x, y, and what x counts."""
    if "split" in line:
        titles = {"map": f"{line['split']} mAP", "val_loss": "val_loss"}
        return [(t, line["epoch"], line[key], "epoch") for key, t in titles.items() if key in line]
    names = [name for name in line if name not in ("epoch", "step", "seconds")]
    return [(name, line["step"], line[name], "step") for name in names]


def _holds_a_run(path: Path) -> bool:
    return any((path / name).exists() for name in RUN_FILES)


def _numbered(env: str, number: int) -> Path:
    return Path("checkpoints", safe_name(env) + (f"-{number}" if number > 1 else ""))


def _latest(env: str, job: str | None) -> Path:
    """The job's own run of that name, or else the one that was last started."""
    first, ranked = _numbered(env, 1), []
    for path in first.parent.glob(f"{glob.escape(first.name)}*"):
        config = read_config(path)
        if config.get("env") == env and re.fullmatch(r"(-\d+)?", path.name[len(first.name) :]):
            started = (path / "config.json").stat().st_mtime_ns
            ranked.append((bool(job) and config["job"] == job, started, path))
    return max(ranked)[2] if ranked else first


class RunFolder:
    """Takes `out`, or else checkpoints/ENV, numbered from 2 if earlier runs have that name.

    With `resume`, or if it is the same `job`'s, the earlier run is reopened.
    Nothing is written before `begin`.
    """

    def __init__(self, out: str | None, env: str, resume: bool = False, job: str | None = None):
        self.out, self.env, self.job = out, env, job
        self.lock: sqlite3.Connection | None = None
        self.begun = False
        self.path = Path(out) if out else _latest(env, job)
        if out and self.path.exists() and not self.path.is_dir():
            raise UserError(f"--out={out} is a file, not a folder")
        config = read_config(self.path)
        self.reopened = bool(config) and (resume or (job is not None and job == config["job"]))
        flags = config["flags"].items() if self.reopened else ()
        self.earlier_flags = {name: tuple(x) if isinstance(x, list) else x for name, x in flags}
        if config and (out or self.reopened) and not self._lock():
            raise UserError(f"{self.path} is in use by a run that is still going")

        lost = (self.path / "best.pt").exists() and not (self.path / "last.pt").exists()
        if (lost and self.reopened) or (out and not self.reopened and _holds_a_run(self.path)):
            self._unlock()
            ways = "continue it with --resume, " if config and not lost else ""
            raise UserError(f"{self.path} holds an earlier run; {ways}name another, or delete it")

    @property
    def checkpoint(self) -> Path | None:
        """What a reopened run goes on from."""
        path = self.path / "last.pt"
        return path if self.reopened and path.exists() else None

    def _lock(self) -> bool:
        # SQLite's lock ends with its process on any system, and forked workers do not inherit it.
        self.lock = sqlite3.connect(self.path / ".lock", timeout=0)
        try:
            self.lock.executescript("PRAGMA journal_mode = MEMORY; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            self._unlock()
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise FileError(self.path, f"cannot lock the folder: {error}") from None
        return self.lock is not None

    def _unlock(self) -> None:
        if self.lock:
            self.lock.close()
        self.lock = None

    def _claim(self, path: Path) -> bool:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        if _holds_a_run(path) or not self._lock() or _holds_a_run(path):
            self._unlock()
        return self.lock is not None

    def begin(self, settings: Mapping[str, Any], flags: Mapping[str, Any]) -> Path:
        if not self.reopened:
            paths = (
                [self.path] if self.out else (_numbered(self.env, n) for n in itertools.count(1))
            )
            if not any(map(self._claim, paths)):
                raise UserError(f"{self.path} is in use by a run that is still going")
        for leftover in self.path.glob(".*.partial"):
            if leftover.name[1:].startswith(RUN_FILES):
                leftover.unlink()
        (self.path / TILES_FILE).unlink(missing_ok=True)
        self.begun = True
        with atomic_write(self.path / "config.json") as file:
            config = {**settings, "flags": flags, "job": self.job}
            file.write(f"{json.dumps(config, indent=2)}\n".encode())
        first = _numbered(self.env, 1)
        moved = not (self.out or self.reopened or self.path == first)
        log.info(f"Writing to {self.path}" + (f", as {first} holds an earlier run" * moved))
        return self.path

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        """A run that fails with no checkpoint leaves its name free for the next try."""
        if self.begun:
            (self.path / TILES_FILE).unlink(missing_ok=True)
            if not (self.path / "last.pt").exists():
                for name in RUN_FILES:
                    (self.path / name).unlink(missing_ok=True)
        self._unlock()


class Journal:
    """metrics.jsonl, and the clock of its lines. With no folder, it only keeps the clock."""

    def __init__(self, folder: Path | None, size: int = 0, seconds: float = 0) -> None:
        """A resumed run goes back to the `size` and `seconds` that its checkpoint had reached."""
        self.path, self.start = folder and folder / "metrics.jsonl", time.monotonic() - seconds
        self.size = 0
        if self.path:
            with self.path.open("ab") as file:
                self.size = file.truncate(min(size, file.tell()))

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self.start, 2)

    def record(self, **values: Any) -> dict[str, Any]:
        line = {**values, "seconds": self.seconds}
        if self.path:
            with self.path.open("ab") as file:
                self.size += file.write(f"{json.dumps(line)}\n".encode())
        return line
