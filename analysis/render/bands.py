"""Lines with bands, for the report and for a paper's column."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.render.plotting import STYLE
from analysis.stats.cells import Absent, Cell

COLUMN_STYLE: Any = STYLE | {"font.size": 8, "axes.titlesize": 8, "legend.fontsize": 7, "lines.linewidth": 1.3}


class ColumnFigure(Figure):
    """A figure as wide as one column of a paper, 3.3 inches.

    Whenever it is saved, its text stays text, in the fonts that publishers accept.
    """

    def __init__(self) -> None:
        super().__init__((3.3, 2.4), layout="constrained")

    def savefig(self, *arguments: Any, **keywords: Any) -> None:
        with mpl.rc_context(COLUMN_STYLE):
            super().savefig(*arguments, **keywords)


def banded_line(axes: Axes, x: Any, means: Any, spreads: Any, style: Mapping[str, Any]) -> None:
    axes.plot(x, means, **style)
    means = np.asarray(means, float)
    spreads = np.nan_to_num(np.asarray(spreads, float))
    axes.fill_between(x, means - spreads, means + spreads, color=style["color"], alpha=0.18, linewidth=0)


def sorted_values(values: Sequence[Any]) -> list[Any]:
    """Sort numbers, and leave any other values in the order in which they came."""
    distinct = list(dict.fromkeys(values))
    return sorted(distinct) if _are_numbers(distinct) else distinct


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def against_values(axes: Axes, lines: Sequence[tuple[Mapping[Any, Cell | Absent], Mapping[str, Any]]]) -> None:
    """Plot lines of cells against a key's values. A band is one standard deviation over seeds."""
    values = sorted_values([value for cells, _ in lines for value in cells])
    is_numeric = _are_numbers(values)
    place = {value: value if is_numeric else i for i, value in enumerate(values)}
    for cells, style in lines:
        in_order = {place[value]: cells.get(value) for value in values}
        points = {x: cell for x, cell in in_order.items() if isinstance(cell, Cell)}
        if points:
            banded_line(
                axes, list(points), [c.mean for c in points.values()], [c.sd or 0 for c in points.values()], style
            )
    if is_numeric and values[0] > 0 and values[-1] / values[0] >= 8:
        axes.set_xscale("log")
        axes.minorticks_off()
    if len(values) <= 8:
        names = ["unset" if value is None else f"{value:g}" if is_numeric else str(value) for value in values]
        axes.set_xticks(list(place.values()), names)
