"""Showing that slow work goes on: bars on a terminal, and a pulse by which a sweep tells it from a hang."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Pulse:
    """Counts the steps of this process's work. Any loop that may take minutes beats it."""

    def __init__(self) -> None:
        self.count = 0

    def beat(self) -> None:
        self.count += 1


PULSE = Pulse()


def progress(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    """The bar leaves nothing behind."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        items = track(items, description, total, console=Console(stderr=True), transient=True)
    for item in items:
        PULSE.beat()
        yield item
