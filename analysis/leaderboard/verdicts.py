"""The leaderboard's sentences. Each says only what the intervals support."""

from collections.abc import Iterator, Sequence

from analysis.leaderboard.board import Board
from analysis.stats.cells import Difference

CLAIMS = {
    "after_4": "After four real answers",
    "area": "In the perfect expert's area",
    "concepts": "In concept F1",
}
_MOST_NAMED = 4


def standing(lead: Difference) -> str:
    """Return `ahead` or `behind` for a lead on the control that is significant, and otherwise `level`."""
    if not lead.bold:
        return "level"
    return "ahead" if lead.mean > 0 else "behind"


def of_a_task(board: Board, axis: str) -> str:
    """Say who is significantly ahead of the control, and who is behind it."""
    leads = board.leads(axis)
    if not leads:
        return ""
    ahead = [model for model, lead in leads.items() if standing(lead) == "ahead"]
    behind = [model for model, lead in leads.items() if standing(lead) == "behind"]
    return (
        f"{CLAIMS[axis]}, {_some_of(ahead, list(leads))} significantly ahead of the control, and "
        f"{_some_of(behind, list(leads))} significantly behind it."
    )


def _some_of(some: list[str], models: list[str]) -> str:
    """Name a few models or count many, with the verb that follows."""
    if not some:
        return "no model is"
    if len(some) > _MOST_NAMED:
        return f"{len(some)} of {len(models)} models are"
    return f"{some[0]} is" if len(some) == 1 else f"{', '.join(some[:-1])} and {some[-1]} are"


def of_a_model(all_boards: Sequence[Board], model: str) -> Iterator[str]:
    """Say for each claim on which tasks a model beats the control, and on which it doesn't."""
    wordings = {
        "ahead": "beats the control on",
        "level": "isn't significantly different from the control on",
        "behind": "is behind the control on",
    }
    for axis, claim in CLAIMS.items():
        tasks: dict[str, list[str]] = {name: [] for name in wordings}
        for board in all_boards:
            lead = board.leads(axis).get(model)
            if lead:
                tasks[standing(lead)].append(board.task)
        clauses = [f"{wordings[name]} {', '.join(found)}" for name, found in tasks.items() if found]
        ending = "" if tasks["ahead"] else " It beats the control on no task."
        if clauses:
            yield f"{claim}, it {'; it '.join(clauses)}.{ending}"
