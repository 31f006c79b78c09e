"""Stopping tidily on Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOPS = (signal.SIGINT, signal.SIGTERM)


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int = signal.SIGINT) -> None:
        self.number = number


@contextmanager
def _handled(handler: Callable[[int], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # no other gets signals
    before = {s: signal.signal(s, lambda number, _: handler(number)) for s in STOPS if is_main}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def raising() -> Iterator[None]:
    """SIGTERM unwinds the program as Ctrl-C does."""

    def stop(number: int) -> None:
        raise Stopped(number)

    with _handled(stop):
        yield


@contextmanager
def postponed() -> Iterator[list[int]]:
    """Signals are only listed, and raised as the block ends. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int) -> None:
        if number == signal.SIGINT and number in received:
            raise Stopped(number)
        received.append(number)

    with _handled(note):
        yield received
    if received:
        raise Stopped(received[0])


def ignore_stops(_: object = None) -> None:
    """For a worker. A signal reaches the whole group, and the run needs it until it has saved."""
    for number in STOPS:
        signal.signal(number, signal.SIG_IGN)
