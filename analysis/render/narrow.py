"""Rearranging a figure for a phone's screen."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_WIDTH = 3.7
_PANEL_HEIGHT = 2.3
_LEGEND_LINE = 0.19
_MOST_LETTERS_IN_TWO_COLUMNS = 20


def panels_of(figure: Figure) -> list[Axes]:
    return [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]


def stack_panels(figure: Figure) -> None:
    """Put a figure's panels below one another, each with its own axis labels, and its legend below them."""
    panels = panels_of(figure)
    for colour_bar in set(figure.axes) - set(panels):
        colour_bar.remove()
    grid = figure.add_gridspec(len(panels), 1)
    for row, axes in enumerate(panels):
        axes.set_subplotspec(grid[row, 0])
        axes.set_anchor("C")
        axes.tick_params(labelleft=True, labelbottom=True)
        axes.set_xlabel(axes.get_xlabel() or panels[-1].get_xlabel())
        axes.set_ylabel(axes.get_ylabel() or panels[0].get_ylabel())
    panel_height = max(_PANEL_HEIGHT, 0.3 * len(panels[0].patches))
    figure.set_size_inches(_WIDTH, panel_height * len(panels) + _LEGEND_LINE * _move_legend(figure) + 0.2)
    figure.set_layout_engine("constrained", hspace=0.02)


def _move_legend(figure: Figure) -> int:
    """Draw the legend again in one or two columns, and return how many lines it has."""
    if not figure.legends:
        return 0
    legend = figure.legends.pop()
    labels = [text.get_text() for text in legend.get_texts()]
    lines = [line for label in labels for line in label.splitlines()]
    columns = 2 if max(map(len, lines), default=0) <= _MOST_LETTERS_IN_TWO_COLUMNS else 1
    handles = {label: h for axes in figure.axes for h, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    shown = [label for label in labels if label in handles]
    figure.legend([handles[label] for label in shown], shown, loc="outside lower center", ncols=columns)
    return -(-len(lines) // columns)
