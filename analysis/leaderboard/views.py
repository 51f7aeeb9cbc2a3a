"""The leaderboard's tables."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from analysis.leaderboard import verdicts
from analysis.leaderboard.board import Board, boards, other_protocol
from analysis.leaderboard.entrants import AXES, KINDS, Entrant
from analysis.leaderboard.plots import plots
from analysis.leaderboard.ranks import mean_ranks
from analysis.leaderboard.scoring import MOST_QUESTIONS, entries_of
from analysis.leaderboard.shipped import SHIPPED, read_shipped
from analysis.render.artefact import Artefact, Table
from analysis.stats.cells import Absent
from cbmcore.store.record import ModelKind
from cbmcore.store.results import StoredResults

NAME = "leaderboard"
_LEAGUES = {
    ModelKind.BOTTLENECK: "True bottlenecks",
    ModelKind.SIDE_CHANNEL: "Models with a side channel",
    "": "All models",
}
_MARKS = {"ahead": " ▲", "level": "", "behind": " ▼"}
_LEAD = "Lead on the control"
_REFERENCE_ROWS = (
    ("The commonest class", "accuracy", "majority_accuracy"),
    ("scikit-learn's probe", "accuracy", "probe_accuracy"),
    ("Each class's commonest values", "concepts", "probe_concept_macro_f1"),
    ("The true concepts", "corrected", "concepts_accuracy"),
)
"""Each row's name, the axis that it fills, and its metric."""
LEGEND = (
    "Figures are test percentages, as means over seeds. A lead on the control is paired by seed and by test sample. "
    "Its 95% interval over both is in square brackets, and the number of seeds in round ones. It is bold, or marked ▲ "
    "or ▼, if it is significant after Holm's correction for the task's models."
)


def leaderboard_of(results: StoredResults) -> tuple[list[Artefact], list[str]]:
    """Return the leaderboard's artefacts and their notices. Both are empty unless the results hold a benchmark."""
    entries = entries_of(results)
    if entries is None:
        return [], []
    shipped = read_shipped(SHIPPED)
    found, notices = boards(entries, shipped)
    with_a_board = {shipped.protocol, *(board.setting.protocol for board in found)}
    for record in results.records.values():
        if record.protocol and record.protocol not in with_a_board:  # All its runs are outdated, or unfinished.
            notices.append(f"The study {record.name} has no leaderboard: {other_protocol(record.protocol, shipped)}")
    artefacts: list[Artefact] = []
    for number, comparable in enumerate(_comparable(found)):
        suffix = f"_{number + 1}" if number else ""
        artefacts += [*overviews(comparable, suffix), *plots(comparable, suffix), *rank_tables(comparable, suffix)]
        for board in comparable:
            artefacts += task_tables(board, suffix, f"{protocol_of(board)} {LEGEND}")
    return artefacts, notices


def _comparable(all_boards: list[Board]) -> list[list[Board]]:
    """Group the boards that may stand side by side: they have one protocol and preset, and each another task."""
    groups: dict[tuple[str, str, int], list[Board]] = defaultdict(list)
    seen: Counter[tuple[str, str, str]] = Counter()
    for board in all_boards:
        protocol = board.setting.protocol, board.setting.preset
        seen[*protocol, board.task] += 1
        groups[*protocol, seen[*protocol, board.task]].append(board)
    return list(groups.values())


def protocol_of(board: Board) -> str:
    setting = board.setting
    return (
        f"Under the protocol {setting.protocol} at {setting.preset}, each model had {setting.search_budget} search "
        f"trials, chosen by {setting.selection}, and at most {setting.training}. Encoder: {setting.encoder}."
    )


def _table(key: str, title: str, caption: str, rows: list[dict[str, object]]) -> Table:
    return Table(key.replace(" ", "_"), title, caption, pd.DataFrame(rows, dtype=object).fillna(""))


def _name(entrant: Entrant) -> str:
    return f"{entrant.model}, the control" if entrant.kind == ModelKind.CONTROL else entrant.model


def _members(all_boards: list[Board], kind: str) -> dict[str, str]:
    """Return the name to show for the control and each model of one kind. It is empty if the kind has no results."""
    entrants = [entrant for board in all_boards for entrant in board.having("accuracy")]
    if not any(entrant.kind == kind for entrant in entrants):
        return {}
    return {entrant.model: _name(entrant) for entrant in entrants if entrant.kind in (kind, ModelKind.CONTROL)}


def overviews(all_boards: list[Board], suffix: str = "") -> Iterator[Table]:
    """Yield a table for each kind of model, with its accuracy after one and four answers on every task."""
    answered = [board for board in all_boards if board.having("after_4")]
    columns = {board.task: _after_answers(board) for board in answered}
    for kind, title in _LEAGUES.items():
        names = _members(answered, kind)
        if not names:
            continue
        ranks = mean_ranks(answered, "after_4", kind)
        rows: list[dict[str, object]] = [
            {"Model": names[model]}
            | {task: column.get(model, Absent.MISSING) for task, column in columns.items()}
            | {"Mean rank": str(ranks.get(model, "no rank"))}
            for model in sorted(names, key=lambda model: ranks[model].mean if model in ranks else np.inf)
        ]
        caption = (
            "Test accuracy in percent after one / four real answers. ▲ and ▼ mark a model that is significantly ahead "
            "of the control or behind it after four. The rank is after four too, with its 95% interval."
        )
        unranked = _reasons("No rank", [e for board in answered for e in board.having("after_4") if e.model in names])
        yield _table(f"{title.lower()}{suffix}", title, " ".join([caption, *unranked]), rows)


def _after_answers(board: Board) -> dict[str, str]:
    marks = {model: _MARKS[verdicts.standing(lead)] for model, lead in board.leads("after_4").items()}
    return {
        entrant.model: f"{entrant.cell('after_1')} / {entrant.cell('after_4')}{marks.get(entrant.model, '')}"
        for entrant in board.having("after_4")
    }


def _reasons(what: str, entrants: list[Entrant], attribute: str = "handicap") -> list[str]:
    """Write a sentence for each handicap, or each reason for an absent score, with the models that it applies to."""
    models: dict[str, dict[str, None]] = defaultdict(dict)
    for entrant in entrants:
        models[getattr(entrant, attribute)][entrant.model] = None
    return [f"{what} for {', '.join(names)}: {why}." for why, names in models.items() if why]


def rank_tables(all_boards: list[Board], suffix: str = "") -> Iterator[Table]:
    if len(all_boards) < 2:
        return
    for kind, title in _LEAGUES.items():
        names = _members(all_boards, kind)
        if not names:
            continue
        ranks = {axis: mean_ranks(all_boards, axis, kind) for axis in ("after_1", "accuracy", "area", "concepts")}
        ranks = {axis: by_model for axis, by_model in ranks.items() if by_model}
        models = sorted(ranks.get("area", {}), key=lambda model: ranks["area"][model].mean)
        rows: list[dict[str, object]] = [
            {"Model": names[model]} | {AXES[axis]: str(ranks[axis].get(model, Absent.NOT_APPLICABLE)) for axis in ranks}
            for model in models
        ]
        caption = f"Means over {', '.join(board.task for board in all_boards)}, with 95% intervals. 1 is best."
        if rows:
            yield _table(f"ranks of {title.lower()}{suffix}", f"{title}: further ranks", caption, rows)


def task_tables(board: Board, suffix: str = "", method: str = "") -> Iterator[Table]:
    """Yield a task's table with real answers, if it has any, and that with a perfect expert."""
    origin = []
    if board.shipped:
        ran = ", ".join(entrant.model for entrant in board.having("accuracy") if entrant.model not in board.shipped)
        origin.append(f"All rows but {ran} are the shipped results.")
    if board.having("after_4"):
        caption = " ".join(filter(None, [*_notes_on_answers(board), *origin, method]))
        yield _table(f"{board.task} answers{suffix}", f"{board.task}: real answers", caption, _answer_rows(board))
    caption = " ".join(filter(None, [*_notes_on_the_expert(board), *origin, method]))
    yield _table(f"{board.task}{suffix}", f"{board.task}: a perfect expert", caption, _expert_rows(board))


def _in_order(board: Board, axis: str) -> Iterator[Entrant | str]:
    """Yield the control, and then each kind's name followed by its models, with the best first."""
    for kind in KINDS:
        members = [entrant for entrant in board.entrants if entrant.kind == kind]
        if members and kind and kind != ModelKind.CONTROL:
            yield f"{_LEAGUES.get(kind, 'Without these concepts')}:"
        yield from sorted(members, key=lambda entrant: -entrant.scores[axis].mean if axis in entrant.scores else 0)


def _rows(board: Board, axes: list[str], lead_axis: str) -> Iterator[tuple[Entrant | None, dict[str, object]]]:
    leads = board.leads(lead_axis)
    for entrant in _in_order(board, lead_axis):
        if isinstance(entrant, str):
            yield None, {"Model": entrant}
            continue
        row: dict[str, object] = {"Model": _name(entrant)}
        for axis in filter(board.having, axes):
            row[AXES[axis]] = entrant.cell(axis)
            if axis == lead_axis and leads:
                row[_LEAD] = "" if entrant is board.control else leads.get(entrant.model, Absent.NOT_APPLICABLE)
        yield entrant, row


def _answer_rows(board: Board) -> list[dict[str, object]]:
    rows = []
    for entrant, row in _rows(board, ["after_1", "after_4", "before"], "after_4"):
        if entrant and board.target is not None:
            row[f"Questions to {board.target:.1%}"] = _questions(board, entrant)
        rows.append(row)
    return rows


def _questions(board: Board, entrant: Entrant) -> int | str:
    if not entrant.curve:
        return Absent.NOT_APPLICABLE
    questions = board.questions_to_target(entrant)
    if questions is None:
        return f"over {MOST_QUESTIONS}" if len(entrant.curve) > MOST_QUESTIONS else "never"
    return questions


def _expert_rows(board: Board) -> list[dict[str, object]]:
    axes = ["area", "accuracy", "corrected", "noisy_area", "concepts", "bypass", "corrected_bypass"]
    rows = [row for _, row in _rows(board, axes, "area")]
    rows.append({"Model": "References:"})
    for name, axis, metric in _REFERENCE_ROWS:
        if metric in board.references:
            rows.append({"Model": name, AXES[axis]: f"{100 * board.references[metric]:.1f}"})
    return rows


def _notes_on_answers(board: Board) -> list[str]:
    first = board.having("after_4")[0]
    by_sample = first.scores["after_4"].by_sample
    samples = "" if by_sample is None else f", on {np.isfinite(by_sample).sum():,} test samples"
    absent = [entrant for entrant in board.entrants if not entrant.scores]
    return [f"With {first.people}{samples}.", verdicts.of_a_task(board, "after_4"), *_reasons("n/a", absent, "absent")]


def _notes_on_the_expert(board: Board) -> list[str]:
    notes = [verdicts.of_a_task(board, "area"), verdicts.of_a_task(board, "concepts")]
    if board.concepts_give_the_class:
        notes.append("The true concepts give the class, so bypass can't tell the models apart and is left out.")
    elif board.having("area") and not board.having("bypass"):
        notes.append("Too few test samples share their concepts to measure bypass.")
    if not board.having("noisy_area"):
        notes.append("Test noise applies only to images.")
    return [*notes, *_reasons("n/a", board.entrants, "absent"), *_reasons("No rank", board.having("accuracy"))]
