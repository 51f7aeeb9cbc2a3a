"""The two kinds of artefact: a table and a plot."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure

from analysis.render.plotting import STYLE
from analysis.stats.cells import MISSING, NOT_APPLICABLE, SPREAD, Cell
from analysis.stats.comparison import Comparison
from analysis.stats.papers import protocol_note
from analysis.stats.variants import Variant


@dataclass(frozen=True)
class Table:
    key: str
    title: str
    caption: str
    cells: pd.DataFrame


@dataclass(frozen=True)
class Plot:
    key: str
    title: str
    caption: str
    draw: Callable[[], Figure]

    def figure(self) -> Figure:
        with mpl.rc_context(STYLE):
            return self.draw()


Artefact = Table | Plot


def table(
    c: Comparison,
    key: str,
    title: str,
    caption: str,
    rows: Iterable[dict[str, Any]],
    paper: str = "",
    trained: bool = True,
) -> Table:
    """Adds what every reader needs: the meaning of ±, the reason for each n/a, and how the protocol differs. The
    figures of a table that isn't `trained` depend on the data alone."""
    cells = pd.DataFrame(rows, dtype=object).fillna("")
    cells = cells.drop(columns=[name for name in cells if name.startswith("Published") and not cells[name].any()])
    notes = [caption, *cell_notes(cells, c.variants)]
    if paper and any(name.startswith("Published") for name in cells):
        notes.append(protocol_note(paper, c, trained))
    return Table(key, title, " ".join(notes), cells)


def cell_notes(cells: pd.DataFrame, variants: Iterable[Variant]) -> list[str]:
    values = cells.to_numpy().ravel().tolist()
    notes = [SPREAD] if any(isinstance(value, Cell) for value in values) else []
    if any(isinstance(value, Cell) and value.bold for value in values):
        notes.append("Bold is ahead of every other row by Welch's t-test at 5%.")
    if NOT_APPLICABLE in values:
        reasons = {v.model: v.no_concepts for v in variants if v.no_concepts}
        notes += [f"n/a for {model}: {reason}." for model, reason in reasons.items()]
    return notes


def by_variant(c: Comparison, columns: Mapping[str, Sequence[object]]) -> list[dict[str, Any]]:
    """Rows from columns that follow `c.variants`, with a visible row for each arm that has no result."""
    rows = [
        {"Model": variant.label} | {name: values[i] for name, values in columns.items()}
        for i, variant in enumerate(c.variants)
    ]
    return rows + [
        {"Model": arm} | {name: MISSING for name in columns if not name.startswith("Published")}
        for arm in c.absent_arms
    ]
