"""The leaderboard's plots: each model's lead on the control, task by task."""

from collections.abc import Iterator
from functools import partial

from matplotlib.figure import Figure

from analysis.leaderboard.board import Board
from analysis.leaderboard.entrants import KINDS
from analysis.render.artefact import Plot
from analysis.render.plotting import GREY, new_panels

_PLOTTED = {"after_4": "after four real answers", "area": "in the perfect expert's area"}


def plots(all_boards: list[Board], suffix: str = "") -> Iterator[Plot]:
    for axis, wording in _PLOTTED.items():
        compared = [board for board in all_boards if board.leads(axis)]
        if compared:
            caption = (
                "In points, with 95% intervals. A filled dot is significant after Holm's correction. Models that the "
                "budget holds back are left out."
            )
            title = f"Each model's lead on the control {wording}"
            yield Plot(f"lead_{axis}{suffix}", title, caption, partial(_plot_leads, compared, axis))


def _plot_leads(all_boards: list[Board], axis: str) -> Figure:
    leads = [board.leads(axis) for board in all_boards]
    handicapped = {entrant.model for board in all_boards for entrant in board.entrants if entrant.handicap}
    kinds = {e.model: e.kind for board in all_boards for e in board.having(axis) if e is not board.control}
    kinds = {model: kind for model, kind in kinds.items() if model not in handicapped}
    models = sorted(kinds, key=lambda model: KINDS.index(kinds[model]))
    figure, all_axes = new_panels(len(all_boards), most_columns=4, height=1 + 0.19 * len(models))
    for axes, board, of_task in zip(all_axes, all_boards, leads, strict=True):
        axes.axvline(0, color="black", linewidth=0.8)
        for place, model in enumerate(models):
            lead = of_task.get(model)
            if place and kinds[model] != kinds[models[place - 1]]:
                axes.axhline(place - 0.5, color=GREY, linewidth=0.5, linestyle=":")
            if lead is None:
                continue
            if lead.low is not None and lead.high is not None:
                axes.plot([lead.low, lead.high], [place, place], color="C0", linewidth=1)
            filling = "C0" if lead.bold else "white"
            axes.plot(lead.mean, place, "o", color="C0", markersize=4, markerfacecolor=filling)
        axes.set_yticks(range(len(models)), models if axes is all_axes[0] else [])
        axes.set(title=board.task, xlabel="Lead (points)", ylim=(max(len(models), 1) - 0.5, -0.5))
    return figure
