"""The look that all plots share: colours, panels, legends and axes."""

import textwrap
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.stats.cells import Cell
from analysis.stats.comparison import Comparison
from analysis.stats.models import MODEL_COLOURS
from analysis.stats.variants import Variant

_SPARE_COLOURS = ("#AA4499", "#117733", "#CC6677", "#661100")
_DISTINCT_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#999933")
DASHES = ("-", "--", ":", "-.")
_MARKERS = "osD^vP"
GREY = "#777777"
_MOST_ON_A_LINEAR_AXIS = 40
_LETTERS_A_LINE = 42
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "lines.markersize": 4,
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "axes.axisbelow": True,
    "figure.constrained_layout.hspace": 0.08,
    "figure.constrained_layout.wspace": 0.04,
}


def colour(model: str) -> str:
    return MODEL_COLOURS.get(model) or _SPARE_COLOURS[zlib.crc32(model.encode()) % len(_SPARE_COLOURS)]


def distinct_style(place: int) -> dict[str, Any]:
    """Return a colour and dashes for one of several lines that aren't models."""
    return {"color": _DISTINCT_COLOURS[place % len(_DISTINCT_COLOURS)], "linestyle": DASHES[place % 3]}


def wrapped(label: str) -> str:
    """Wrap a long label, which would otherwise leave a figure no room."""
    return textwrap.fill(label, _LETTERS_A_LINE, break_long_words=False, break_on_hyphens=False)


def line_style(variant: Variant, among: Sequence[Variant], markers: bool = False) -> dict[str, Any]:
    """Return a variant's style. A model keeps its colour everywhere, and its variants differ in dashes and markers."""
    place = [other for other in among if other.model == variant.model].index(variant)
    marker = {"marker": _MARKERS[place % len(_MARKERS)]} if markers or place >= len(DASHES) else {}
    return {
        "color": colour(variant.model),
        "linestyle": DASHES[place % len(DASHES)],
        "label": wrapped(variant.label),
        "markevery": None if markers else 0.2,
    } | marker


def new_panels(count: int, most_columns: int = 3, height: float = 3.0, **shared: Any) -> tuple[Figure, list[Axes]]:
    columns = min(count, most_columns)
    rows = -(-count // columns)
    figure = Figure((max(6.4, 3.2 * columns), height * rows + 0.5), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).ravel())
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def variant_panels(variants: Sequence[Variant], x: str, y: str) -> tuple[Figure, dict[Variant, Axes]]:
    """A titled panel for each variant, on one scale."""
    figure, all_axes = new_panels(len(variants), 2 if len(variants) == 4 else 3, 2.4, sharey=True)
    for axes, variant in zip(all_axes, variants, strict=True):
        axes.set(title=wrapped(variant.label), xlabel=x, ylabel=y if axes.get_subplotspec().is_first_col() else "")  # type: ignore[union-attr]
    return figure, dict(zip(variants, all_axes, strict=True))


def keyed_line(axes: Axes, variant: Variant, name: str, x: Any, y: Any, **style: Any) -> None:
    """A line in the model's colour. Its legend entry is grey, since it stands for that line in every panel."""
    axes.plot(x, y, color=colour(variant.model), gid=name, **style)
    axes.plot([], color=GREY, label=name, **style)


def legend(figure: Figure, order: Sequence[str] = ()) -> Figure:
    """Add one legend below all panels, where it covers nothing."""
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    entries = {label: entries[label] for label in order or entries}
    lines = [line for label in entries for line in label.splitlines()]
    columns = max(1, min(5, int(figure.get_figwidth() * 17 / (max(map(len, lines), default=0) + 8))))
    figure.set_figheight(figure.get_figheight() + 0.18 * (len(lines) // columns))
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)
    return figure


def level_axis(axes: Axes, levels: Iterable[int]) -> None:
    ticks = sorted(set(levels))
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set_xlabel("Concepts")


def correction_axis(axes: Axes, most: int) -> None:
    """Label the axis of corrections. Of many concepts the first few decide most, so they get more room."""
    if most > _MOST_ON_A_LINEAR_AXIS:
        ticks = [0, *(2**power for power in range(most.bit_length()) if 1.5 * 2**power < most), most]
        axes.set_xscale("symlog", base=2, linthresh=2, linscale=0.7)
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xlim(-0.3, 1.15 * most)
        axes.minorticks_off()
    else:
        axes.locator_params("x", integer=True)
    axes.set_xlabel("Concepts corrected")


def level_lines(axes: Axes, comparison: Comparison, variants: Sequence[Variant], metric: str) -> None:
    """The metric against the level, with bars of one standard deviation."""
    for variant in variants:
        by_level = {level: comparison.cell(variant, metric, level) for level in variant.levels}
        cells = {level: cell for level, cell in by_level.items() if isinstance(cell, Cell)}
        if cells:
            means = [cell.mean for cell in cells.values()]
            spreads = [cell.sd or 0 for cell in cells.values()]
            style = line_style(variant, variants, markers=True)
            if len(cells) == 1:  # Each flat model's dots start elsewhere, so that equal ones don't hide each other.
                style["linestyle"] = (2 * variants.index(variant), (1, 4))
                axes.axhline(means[0], color=style["color"], linestyle=style["linestyle"])
            axes.errorbar(list(cells), means, spreads, capsize=2, **style)
    level_axis(axes, (level for variant in variants for level in variant.levels))
