"""Printing lines and tables."""

import sys
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from cbmcore.store.privacy import unmarked
from cbmcore.store.record import WAITING


def _console(width: int | None = None) -> Console:
    """Make a console that reads nothing as markup, since names come from users' files. A notebook gets plain text."""
    terminal = None if sys.stdout.isatty() else False
    return Console(
        markup=False, highlight=False, emoji=False, force_terminal=terminal, force_jupyter=False, width=width
    )


console = _console()


def say(text: str) -> None:
    console.print(unmarked(text), soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(str, row))
    (console if console.is_terminal else _console(width=170)).print(table)


def counts_line(counts: Mapping[str, int]) -> str:
    words = []
    for status in ("done", "pruned", "diverged", "failed", "running", WAITING):
        if counts.get(status) or status not in ("pruned", "diverged"):
            words.append(f"{counts.get(status, 0)} {status}")
    return ", ".join(words)
