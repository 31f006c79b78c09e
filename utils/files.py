"""Reading users' text files, naming new files, and writing them whole or not at all."""

import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from utils.labels import name_key
from utils.messages import FileError, first_line

MAX_FILE_BYTES = 2**31
MAX_NAME_BYTES = 200


def read_bytes(path: str, limit: int = MAX_FILE_BYTES) -> bytes:
    if os.path.getsize(path) > limit:
        raise FileError(path, f"over the limit of {limit >> 20} MB for such a file")
    with open(path, "rb") as file:
        return file.read()


def read_text(path: str, limit: int = MAX_FILE_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FileError(path, "not UTF-8 text; save it as UTF-8") from None


def read_lines(path: str) -> list[str]:
    """Stripped, and without the blank ones."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_json(path: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(read_bytes(path), object_hook=object_hook)
    except ValueError as error:
        raise FileError(path, f"broken JSON: {first_line(error)}") from None
    except RecursionError:
        raise FileError(path, "nested too deeply") from None


def safe_name(text: str) -> str:
    """Users' text as one visible file name, on any system."""
    name = re.sub(r'[\\/:*?"<>|\x00-\x1f\x85\u2028\u2029]', "-", text)
    return name.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore").strip(". ") or "_"


class UniqueNames:
    """Hands out each name once, whatever its case: a, a-2, a-3."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name_key(name) in self._taken:
            self._repeats[wanted] += 1
            name = f"{wanted}-{self._repeats[wanted] + 1}"
        self._taken.add(name_key(name))
        return name


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, whose content appears at `path`, absent or empty, once it is whole."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # An empty folder is filled, not replaced: it may be a mount, or someone's current folder.
    beside = path if path.is_dir() else path.parent
    with tempfile.TemporaryDirectory(prefix=".partial.", dir=beside) as scratch:
        partial = Path(scratch) / "content"
        partial.mkdir()
        yield partial
        if beside == path:
            for entry in list(partial.iterdir()):
                entry.rename(path / entry.name)
        elif not path.exists():  # another run may have made it meanwhile
            partial.rename(path)
