"""The kinds of artefact: a table, a plot, and a gallery of samples."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure

from analysis.render.plotting import STYLE
from analysis.stats.cells import Absent, Cell, Difference, with_bold
from analysis.stats.comparison import Comparison
from analysis.stats.papers import protocol_note
from analysis.stats.variants import Variant


@dataclass(frozen=True)
class Table:
    """A table of the report. `key` names its files."""

    key: str
    title: str
    caption: str
    cells: pd.DataFrame

    @property
    def is_empty(self) -> bool:
        """Whether no row has anything beside its label."""
        values = self.cells.iloc[:, 1:].to_numpy().ravel()
        return all(isinstance(value, Absent) or (isinstance(value, str) and not value) for value in values)


@dataclass(frozen=True)
class Plot:
    """A plot of the report, which is drawn only when it is asked for. `key` names its files."""

    key: str
    title: str
    caption: str
    draw: Callable[[], Figure]

    def figure(self) -> Figure:
        with mpl.rc_context(STYLE):
            return self.draw()

    def files(self, dpi: int = 150) -> dict[str, bytes]:
        """The plot as `png` and as `pdf`."""
        figure = self.figure()
        files = {}
        with mpl.rc_context(STYLE):
            for kind, metadata in (("png", None), ("pdf", {"CreationDate": None})):
                buffer = io.BytesIO()
                figure.savefig(buffer, format=kind, dpi=dpi, metadata=metadata)
                figure.set_layout_engine("none")  # Laid out once.
                files[kind] = buffer.getvalue()
        return files


@dataclass(frozen=True)
class Mistake:
    """One wrong test sample, as the report shows it."""

    text: str
    """The input itself, or its path."""
    jpeg: bytes
    target: str
    predicted: str
    wrong_concepts: str
    mended_by: str


@dataclass(frozen=True)
class Gallery:
    """Some wrong test samples of each arm."""

    key: str
    title: str
    caption: str
    by_arm: dict[str, list[Mistake]]


Artefact = Table | Plot | Gallery


def table(
    comparison: Comparison,
    key: str,
    title: str,
    caption: str,
    rows: Iterable[dict[str, Any]],
    paper: str = "",
    trained: bool = True,
) -> Table:
    """Make a table whose caption also explains ±, each n/a, and how the protocol differs from a paper's.

    The figures of a table that isn't `trained` depend on the data alone.
    """
    cells = with_bold(pd.DataFrame(rows, dtype=object).fillna(""))
    cells = cells.drop(columns=[name for name in cells if name.startswith("Published") and not cells[name].any()])
    notes = [caption, *cell_notes(cells, comparison.variants)]
    if paper and any(name.startswith("Published") for name in cells):
        notes.append(protocol_note(paper, comparison, trained))
    return Table(key, title, " ".join(notes), cells)


def cell_notes(cells: pd.DataFrame, variants: Iterable[Variant]) -> list[str]:
    values = cells.to_numpy().ravel().tolist()
    notes = []
    means = [value for value in values if isinstance(value, Cell)]
    differences = [value for value in values if isinstance(value, Difference)]
    if any(cell.shows_interval for cell in means):
        notes.append("Brackets hold 95% intervals, over seeds and test samples.")
    means = [cell for cell in means if not cell.shows_interval]
    if means:
        seeds = "seeds, with their number" if means[0].shows_count else f"{len(means[0].values)} seed(s)"
        notes.append(f"Cells are the mean ± the standard deviation over {seeds}. The ± is no error bar.")
    if any(cell.p_value is not None for cell in means):
        notes.append(
            "A bold cell is ahead of every other row at the 5% level, over seeds and test samples together, and "
            "corrected for the table's comparisons."
        )
    if differences:
        notes.append(
            "A difference is paired by seed and by test sample, with its 95% interval over both. It is bold if it "
            "stands at the 5% level after Holm's correction for the table's comparisons."
        )
    if any(difference.is_of_seeds_alone for difference in differences):
        notes.append(
            "* marks an interval over seeds alone, for want of a score a sample. It is too narrow, and never bold."
        )
    if any(value == Absent.NOT_APPLICABLE for value in values if isinstance(value, str)):
        reasons = {v.model: v.no_concepts for v in variants if v.no_concepts}
        notes += [f"n/a for {model}: {reason}." for model, reason in reasons.items()]
    return notes


def by_variant(comparison: Comparison, columns: Mapping[str, Sequence[object]]) -> list[dict[str, Any]]:
    """Rows from columns that follow `comparison.variants`, with a visible row for each arm that has no result."""
    rows = [
        {"Model": variant.label} | {name: values[i] for name, values in columns.items()}
        for i, variant in enumerate(comparison.variants)
    ]
    return rows + [
        {"Model": arm} | {name: Absent.MISSING for name in columns if not name.startswith("Published")}
        for arm in comparison.absent_arms
    ]
