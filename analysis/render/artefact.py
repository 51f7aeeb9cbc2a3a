"""The kinds of artefact: a table, a plot, and a gallery of samples."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure

from analysis.render.figure_data import figure_data
from analysis.render.formats import to_csv
from analysis.render.narrow import stack_panels
from analysis.render.plotting import STYLE
from analysis.stats.cells import Absent, Cell, Difference, with_bold
from analysis.stats.comparison import Comparison
from analysis.stats.papers import protocol_note
from analysis.stats.variants import Variant
from cbmcore.config.errors import counted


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

    def png(self, dpi: int = 150) -> bytes:
        figure = self.figure()
        with mpl.rc_context(STYLE):
            return _saved(figure, "png", dpi)

    def render(self) -> tuple[dict[str, bytes], bytes]:
        """Return the plot's files, `png`, `pdf` and `csv`, and a PNG with its panels stacked for a phone."""
        figure = self.figure()
        with mpl.rc_context(STYLE):
            files = {"png": _saved(figure, "png")}
            figure.set_layout_engine("none")  # It is laid out once.
            files["pdf"] = _saved(figure, "pdf", metadata={"CreationDate": None})
            files["csv"] = to_csv(figure_data(figure)).encode()
            stack_panels(figure)
            return files, _saved(figure, "png")


def _saved(figure: Figure, kind: str, dpi: int = 150, **options: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=dpi, **options)
    return buffer.getvalue()


@dataclass(frozen=True)
class Mistake:
    """One wrong test sample, as the report shows it."""

    place: str
    """Where the user finds it."""
    text: str
    """The input itself, or its path."""
    jpeg: bytes
    target: str
    predicted: str
    wrong_concepts: str
    mended_by: str
    map_png: bytes = b""
    map_caption: str = ""
    """Where the model sees the first wrong concept, if that was looked for."""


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
        seeds = (
            "seeds, with the number of seeds in brackets"
            if means[0].shows_count
            else counted(len(means[0].values), "seed")
        )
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
            "* marks an interval over seeds alone, since no score is stored for each sample. It is too narrow."
        )
    if any(value == Absent.NOT_APPLICABLE for value in values if isinstance(value, str)):
        reasons = {v.arm: v.no_concepts for v in variants if v.no_concepts}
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
