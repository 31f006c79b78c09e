"""What the program says to its user. All of it goes to stderr."""

import logging
import re
import sys

from tqdm import tqdm

log = logging.getLogger("frcnn")


class UserError(Exception):
    """A mistake that the user can mend. The command line shows it as one line, with no trace."""


class FileError(UserError):
    """One whose cause is in a file."""

    def __init__(self, file: object, cause: str) -> None:
        super().__init__(f"{file}: {cause}")
        self.file, self.cause = str(file), cause

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return FileError, (self.file, self.cause)


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch says so in a RuntimeError, as it does of a worker that the system has killed."""
    signs = "out of (shared )?memory|allocate (shared )?memory|bad_alloc|killed by signal: Killed"
    return isinstance(error, MemoryError) or bool(re.search(signs, str(error)))


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, to quote as a cause."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_messages() -> None:
    """Print the log, without tearing a progress bar."""
    log.handlers = [_AboveProgressBar()]
    log.setLevel(logging.INFO)
    log.propagate = False
