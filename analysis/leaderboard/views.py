"""The leaderboard's tables and plot."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import fmean

import pandas as pd
from matplotlib.figure import Figure

from analysis.leaderboard.board import Board, boards, mean_ranks
from analysis.leaderboard.scores import AXES, NEVER, REFERENCES, SHIPPED, Entrant, Scores, scores_of
from analysis.render.artefact import Artefact, Plot, Table
from analysis.render.plotting import GREY, colour, legend, new_panels
from analysis.stats.cells import Absent, Cell
from cbmcore.store.results import StoredResults
from cbmcore.store.specs import LOOKING_AHEAD

NAME = "leaderboard"
_MARKERS = "osD^vP"


def leaderboard_of(results: StoredResults) -> tuple[list[Artefact], list[str]]:
    """Return the leaderboard's artefacts and their notices. Both are empty unless the results hold a benchmark."""
    scores = scores_of(results)
    if scores is None:
        return [], []
    found, notices = boards(scores, Scores.read(SHIPPED))
    return list(artefacts(found)), notices


def artefacts(all_boards: list[Board]) -> Iterator[Artefact]:
    counts = Counter(board.task for board in all_boards)
    if any(board.having("random_area") for board in all_boards):
        caption = (
            "Means over seeds on the test split. The line joins the Pareto front, and the dotted one is the accuracy "
            f"of the plain network. {_rule(all_boards)}"
        )
        yield Plot("front", "Accuracy against correction area", caption, partial(_front, all_boards))
    if len(all_boards) > 1 and max(counts.values()) == 1:
        yield _ranks(all_boards)
    for number, board in enumerate(all_boards):
        key = board.task.replace(" ", "_") + (f"_{number}" if counts[board.task] > 1 else "")
        yield Table(key, f"The task {board.task}", _caption(board), pd.DataFrame(_rows(board), dtype=object))


def _rule(some: list[Board]) -> str:
    rules = dict.fromkeys(
        f"{s.search_budget} search trials, chosen by {s.selection}, under the protocol {s.protocol} at {s.preset}"
        for s in (board.setting for board in some)
    )
    return f"Each model had {'; or '.join(rules)}."


def _cell(entrant: Entrant, axis: str) -> Cell | str:
    if axis not in entrant.scores:
        return Absent.NOT_APPLICABLE
    values = {f"seed {i}": value for i, value in enumerate(entrant.scores[axis])}
    if NEVER in values.values():
        return "never" if set(values.values()) == {NEVER} else "not always"
    if axis == "seconds":  # The runs of a pack share one time, so their spread says nothing.
        values = {"mean": sum(values.values()) / len(values)}
    return Cell(values, AXES[axis].scale, AXES[axis].digits, shows_count=False)


def _rows(board: Board) -> list[dict[str, object]]:
    front = board.front()
    rows = []
    for entrant in sorted(board.entrants, key=lambda entrant: -fmean(entrant.scores.get("random_area", [-1]))):
        row: dict[str, object] = {"Model": f"{entrant.model} †" if entrant in front else entrant.model}
        row |= {axis.title: _cell(entrant, name) for name, axis in AXES.items() if board.having(name)}
        rows.append(row | {"Best policy": entrant.policy.replace(":group", "") or Absent.NOT_APPLICABLE})
    for name, accuracy in board.references().items():
        column = AXES["corrected" if name == "concepts" else "accuracy"].title
        rows.append({**dict.fromkeys(rows[0], ""), "Model": REFERENCES[name], column: f"{100 * accuracy:.1f}"})
    return rows


def _caption(board: Board) -> str:
    scored = board.having("accuracy")
    accuracy = max(fmean(entrant.scores["accuracy"]) for entrant in scored)
    samples = scored[0].test_samples
    seeds = " or ".join(map(str, sorted({len(entrant.scores["accuracy"]) for entrant in scored})))
    sentences = [
        f"Encoder: {board.setting.encoder}. {_rule([board])} Cells are the mean ± the standard deviation over {seeds} "
        f"fresh seeds, in percent or in questions. The {samples:,} test samples alone leave an accuracy uncertain by "
        f"about {196 * math.sqrt(accuracy * (1 - accuracy) / samples):.1f} points. † marks the Pareto front of "
        "accuracy and random area."
    ]
    floor = next((entrant for entrant in board.having("bypass") if entrant.model == "hard"), None)
    if floor:
        bypass = [f"{100 * fmean(floor.scores[axis]):z.1f}" for axis in ("bypass", "corrected_bypass")]
        sentences.append(f"Nothing can bypass the concepts of hard, so its {' and '.join(bypass)} are the floor.")
    if board.concepts_give_the_class:
        sentences.append("The true concepts give the class, so bypass can't tell the models apart and is left out.")
    elif board.having("best_area") and not board.having("bypass"):
        sentences.append("Too few test samples share their concepts to measure bypass.")
    sentences += _untried(board)
    if not board.having("noisy_area"):
        sentences.append("Test noise applies only to images.")
    if board.shipped:
        ran = ", ".join(entrant.model for entrant in scored if entrant.model not in board.shipped)
        sentences.append(f"All rows but {ran} are the shipped results, whose times are from another machine.")
    reasons = {
        entrant.absent: [e.model for e in board.entrants if e.absent == entrant.absent] for entrant in board.entrants
    }
    return " ".join(sentences + [f"n/a for {', '.join(models)}: {why}." for why, models in reasons.items() if why])


def _untried(board: Board) -> list[str]:
    """Say which look-ahead policies were too slow to try for which models."""
    lacking = defaultdict(list)
    for entrant in board.having("best_area"):
        lacking[", ".join(name for name in LOOKING_AHEAD if f"{name}:group" not in entrant.tried)].append(entrant.model)
    return [f"Too slow to try for {', '.join(models)}: {names}." for names, models in lacking.items() if names]


def _ranks(all_boards: list[Board]) -> Table:
    ranks = {name: mean_ranks(all_boards, name) for name in AXES}
    rows = []
    for model in sorted(ranks["accuracy"], key=lambda model: ranks["random_area"].get(model, (math.inf,))[0]):
        shown = {
            name: "{:.1f} [{:.1f}, {:.1f}]".format(*by_model[model])
            for name, by_model in ranks.items()
            if model in by_model
        }
        rows.append(
            {"Model": model} | {axis.title: shown.get(name, Absent.NOT_APPLICABLE) for name, axis in AXES.items()}
        )
    caption = (
        f"1 is best. Each is a mean over {', '.join(board.task for board in all_boards)}, as far as they have that "
        f"axis, with a 95% interval over seeds. It is about these tasks and their test samples, not all tasks. "
        f"{_rule(all_boards)}"
    )
    return Table("ranks", "Mean ranks across tasks", caption, pd.DataFrame(rows, dtype=object))


def _front(all_boards: list[Board]) -> Figure:
    figure, all_axes = new_panels(len(all_boards), most_columns=2, height=3.3)
    figure.set_figwidth(max(6.4, 4.4 * min(len(all_boards), 2)))
    models = sorted({entrant.model for board in all_boards for entrant in board.having("random_area")})

    def point(entrant: Entrant) -> tuple[float, float]:
        return 100 * fmean(entrant.scores["accuracy"]), 100 * fmean(entrant.scores["random_area"])

    for axes, board in zip(all_axes, all_boards, strict=True):
        front = sorted(map(point, board.front()))
        axes.plot([x for x, _ in front], [y for _, y in front], color=GREY, linewidth=1)
        for entrant in sorted(board.having("accuracy"), key=lambda entrant: entrant.model):
            if entrant.model in models and "random_area" in entrant.scores:
                marker = _MARKERS[models.index(entrant.model) % len(_MARKERS)]
                axes.plot(*point(entrant), marker, markersize=7, color=colour(entrant.model), label=entrant.model)
            elif entrant.model == "vanilla":
                axes.axvline(100 * fmean(entrant.scores["accuracy"]), color="black", linestyle=":", linewidth=1)
        axes.set(title=board.task, xlabel="Accuracy (%)", ylabel="Correction area, random (%)")
    return legend(figure)
