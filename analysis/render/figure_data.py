"""The numbers that a figure shows, read back from its lines, bars and images."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.figure import Figure

from analysis.render.narrow import panels_of

_COLUMNS = ["panel", "series", "x", "y", "value", "x axis", "y axis"]


def figure_data(figure: Figure) -> pd.DataFrame:
    """Return a row for each drawn point. A bar or an image's cell has its number in `value`."""
    panels = panels_of(figure)
    pieces = []
    for number, axes in enumerate(panels, 1):
        names = {
            "panel": _one_line(axes.get_title()) or number,
            "x axis": axes.get_xlabel() or panels[-1].get_xlabel(),
            "y axis": axes.get_ylabel() or panels[0].get_ylabel(),
        }
        pieces += [pd.DataFrame(columns).assign(**names) for columns in (*_lines(axes), *_bars(axes), *_images(axes))]
    return pd.concat(pieces).reindex(columns=_COLUMNS) if pieces else pd.DataFrame(columns=_COLUMNS)


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


def _lines(axes: Axes) -> Iterator[dict[str, Any]]:
    """Yield the points of each line. One without a name takes that of the last line of its colour."""
    with_bars = [container for container in axes.containers if isinstance(container, ErrorbarContainer)]
    names = {container.lines[0]: container.get_label() for container in with_bars}
    caps = {cap for container in with_bars for cap in container.lines[1]}
    name_of_colour: dict[str, str] = {}
    for line in axes.lines:
        name = _one_line(names.get(line) or line.get_gid() or line.get_label())
        colour = str(line.get_color())
        name = name_of_colour.get(colour, "") if name.startswith("_") else name
        name_of_colour[colour] = name
        points = np.asarray(line.get_xydata())
        if line in caps or not len(points):
            continue
        if line.get_transform() == axes.get_yaxis_transform("grid"):  # A level line has no x.
            yield {"series": name, "y": points[:1, 1]}
        else:
            yield {"series": name, "x": points[:, 0], "y": points[:, 1]}
    for dots in axes.collections:
        points = np.asarray(dots.get_offsets())
        if len(points) > 1:
            yield {"series": _one_line(dots.get_label()).lstrip("_"), "x": points[:, 0], "y": points[:, 1]}


def _bars(axes: Axes) -> Iterator[dict[str, Any]]:
    """Yield each horizontal bar, named by its tick."""
    ticks = axes.yaxis.get_major_formatter()
    for container in axes.containers:
        if isinstance(container, BarContainer):
            places = [round(bar.get_y() + bar.get_height() / 2) for bar in container]
            yield {"series": [_one_line(ticks(place, place)) for place in places], "value": container.datavalues}


def _images(axes: Axes) -> Iterator[dict[str, Any]]:
    for image in axes.images:
        values = np.asarray(image.get_array())
        if values.ndim == 2:
            rows, columns = np.indices(values.shape)
            yield {"x": columns.ravel(), "y": rows.ravel(), "value": values.ravel()}
