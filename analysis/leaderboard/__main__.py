"""`python -m analysis.leaderboard DOCS [--ship RESULTS]` writes the manual's leaderboard from the shipped results."""

import argparse
from pathlib import Path

from analysis.leaderboard.board import boards
from analysis.leaderboard.scores import SHIPPED, Scores, scores_of
from analysis.leaderboard.views import artefacts
from analysis.render.artefact import Plot, Table
from analysis.render.formats import to_markdown
from analysis.results import load
from cbmcore.store.output import Output

_CHECKED_IN = Output(overwrite=True)  # These files come from git, and this command exists to replace them.
_PICTURE = "images/front.png"
_OPENING = """\
# Leaderboard

<!-- Written by `python -m analysis.leaderboard docs`. -->

These are the results of `{command}`, with {versions}.
**CUB here is its first 50 classes**, and every encoder is frozen, so don't set these numbers beside published ones.
`birds200` is the one task on which no model was developed. Our `evidence` was designed on the other four.
[The benchmark](recipes/benchmark.md) explains the protocol and each column, and how to enter your own model.

These tables can't show:

- what fine-tuning changes, or what a model reaches with its authors' sizes, epochs and a long search;
- what `sparse` can do, since it is far from converged after these epochs;
- how birds' concepts fare when they are labelled image by image. Here each class has one set, which favours `evidence`;
- how real experts answer. Ours know the labels, and err at random;
- which model is best on a task unlike these.
"""


def page(scores: Scores, docs: Path | None = None) -> str:
    """The plot is written only if a folder is given."""
    versions = ", ".join(f"{name} {version}" for name, version in scores.versions.items())
    parts = [_OPENING.format(command=scores.command, versions=versions)]
    for artefact in artefacts(boards(scores, None)[0]):
        if isinstance(artefact, Table):
            table = to_markdown(artefact.cells, artefact.title, artefact.caption)
            parts.append(f"## {artefact.title}\n\n{table.removeprefix(f'**{artefact.title}.** ')}")
        elif isinstance(artefact, Plot):
            parts.append(f"## {artefact.title}\n\n{artefact.caption}\n\n![{artefact.title}]({_PICTURE})\n")
            if docs:
                _CHECKED_IN.write_file(docs / _PICTURE, artefact.png(dpi=110))
    return "\n".join(parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m analysis.leaderboard", description=__doc__)
    parser.add_argument("docs", type=Path, help="the manual's folder")
    parser.add_argument(
        "--ship", metavar="RESULTS", help="first ship this benchmark's results for the tasks that it ran"
    )
    asked = parser.parse_args()
    if asked.ship:
        new = scores_of(load(asked.ship))
        if new is None:
            parser.error(f"{asked.ship} holds no benchmark.")
        _CHECKED_IN.write_file(SHIPPED, Scores.read().updated_by(new).to_json().encode())
    _CHECKED_IN.write_file(asked.docs / "leaderboard.md", page(Scores.read(), asked.docs).encode())
