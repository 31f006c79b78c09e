"""What is wrong with a data set, gathered so that one pass can list it all."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from utils.messages import FileError, UserError, first_line, log

Item = TypeVar("Item")
Result = TypeVar("Result")


class Problems:
    """Errors stop a data set from being used. Notes say what was put right or passed over."""

    def __init__(self) -> None:
        # Keyed, because splits overlap and a file may be read twice.
        self.errors: dict[tuple[str, str], None] = {}
        self.notes: dict[tuple[str, str], int] = {}

    def note(self, file: object, kind: str, times: int = 1) -> None:
        """`kind` follows a count: "box(es) were clipped"."""
        if times:
            self.notes[str(file), kind] = int(times)

    def fail(self, error: FileError) -> None:
        self.errors[error.file, error.cause] = None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """A bad file ends the block, and nothing else."""
        try:
            yield
        except FileError as error:
            self.fail(error)
        except OSError as error:
            if not error.filename:
                raise
            self.fail(FileError(error.filename, first_line(error)))

    def each(self, read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """The results for a file's good entries. A bad one hides none that follow."""
        results = []
        for item in items:
            try:
                results.append(read(item))
            except FileError as error:
                self.fail(error)
        return results

    def by_file(self) -> list[dict[str, str]]:
        found = [(file, cause, "error") for file, cause in self.errors]
        found += [(file, f"{n} {kind}", "note") for (file, kind), n in self.notes.items()]
        found.sort(key=lambda problem: (problem[2], Path(problem[0])))
        return [dict(zip(("file", "message", "level"), each, strict=True)) for each in found]

    def settle(self) -> None:
        """Raise the first error, or else report each kind of note once."""
        if self.errors:
            (file, cause), *others = self.errors
            more = f" (and {len(others)} more; the check command lists them)" if others else ""
            raise UserError(f"{file}: {cause}{more}")

        kinds: dict[str, dict[str, int]] = defaultdict(dict)
        for (file, kind), times in self.notes.items():
            kinds[kind][file] = times
        for kind, files in kinds.items():
            more = f" and {len(files) - 1} more" if len(files) > 1 else ""
            log.warning(f"{sum(files.values())} {kind}: {next(iter(files))}{more}")
        self.notes.clear()
