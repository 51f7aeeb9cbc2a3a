"""Showing that slow work goes on: a bar on a terminal, lines in a log, and a pulse that tells it from a hang."""

import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

T = TypeVar("T")
SECONDS_TO_FIRST_LINE = 10
SECONDS_BETWEEN_LINES = 30


class Pulse:
    """Counts the steps of this process's work. Any loop that may take minutes beats it."""

    def __init__(self) -> None:
        self.count = 0

    def beat(self) -> None:
        self.count += 1


PULSE = Pulse()


class ProgressLog:
    """Prints the share that is done and an ETA at intervals, for a log. Quick work prints nothing."""

    def __init__(self, description: str, total: int | None = None) -> None:
        self.total = total
        self._description = description
        self._done = 0
        self._started = time.monotonic()
        self._next_line = self._started + SECONDS_TO_FIRST_LINE

    def update(self, amount: int) -> None:
        PULSE.beat()
        self._done += amount
        now = time.monotonic()
        if now < self._next_line:
            return
        self._next_line = now + SECONDS_BETWEEN_LINES
        print(f"{self._description}: {self._state(now - self._started)}", file=sys.stderr, flush=True)

    def _state(self, elapsed: float) -> str:
        if not self.total:
            return f"{timedelta(seconds=round(elapsed))} so far"
        share = min(self._done / self.total, 1)
        seconds_left = elapsed * (1 - share) / share
        return f"{share:.0%}, ETA {timedelta(seconds=round(seconds_left))}"


def progress(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    """Yield the items, and show how far the work on them has got."""
    if not sys.stderr.isatty():
        log = ProgressLog(description, total)
        for item in items:
            yield item
            log.update(1)
        return

    from rich.console import Console
    from rich.progress import track

    for item in track(items, description, total, console=Console(stderr=True), transient=True):
        PULSE.beat()
        yield item
