"""The manual's leaderboard: the shipped results, with the protocol stated once."""

from importlib.resources import files
from pathlib import Path

from analysis.leaderboard import verdicts, views
from analysis.leaderboard.board import PROBE_MARGIN, boards
from analysis.leaderboard.entrants import Entries
from analysis.leaderboard.plots import plots
from analysis.render.artefact import Plot, Table
from analysis.render.formats import to_markdown

OUR_MODEL = "evidence"


def _picture(plot: Plot) -> Path:
    return Path("images") / f"{plot.key}.png"


def _section(artefact: Table | Plot, level: int) -> str:
    heading = f"{'#' * level} {artefact.title}"
    if isinstance(artefact, Plot):
        return f"{heading}\n\n![{artefact.title}]({_picture(artefact).as_posix()})\n\n{artefact.caption}\n"
    caption, _, table = to_markdown(artefact.cells, "", artefact.caption).partition("\n\n")
    return f"{heading}\n\n{table}\n{caption.removeprefix('**.** ')}\n"


def pictures(entries: Entries) -> dict[Path, bytes]:
    """Return the page's pictures, by their paths in the manual's folder."""
    return {_picture(plot): plot.png(dpi=120) for plot in plots(boards(entries, None)[0])}


def page(entries: Entries) -> str:
    found, _ = boards(entries, None)
    details: list[Table | Plot] = [*plots(found), *views.rank_tables(found)]
    return (
        (files("analysis.leaderboard") / "page.md")
        .read_text("utf-8")
        .format(
            overviews="\n".join(_section(table, 2) for table in views.overviews(found)),
            our_model="\n".join(f"- {sentence}" for sentence in verdicts.of_a_model(found, OUR_MODEL)),
            command=entries.command,
            versions=", ".join(f"{name} {version}" for name, version in entries.versions.items()),
            legend=views.LEGEND,
            margin=f"{100 * PROBE_MARGIN:g}",
            across_tasks="\n".join(_section(artefact, 3) for artefact in details),
            tasks="\n".join(_section(table, 3) for board in found for table in views.task_tables(board)).rstrip(),
        )
    )
