"""Which rows may share a table, who is on its front, and how the models rank across tasks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from analysis.leaderboard.scores import AXES, Entrant, Scores, Setting
from cbmcore.store.uncertainty import over_seeds

LEAST_SEEDS = 4
_BYPASS = ("bypass", "corrected_bypass")
_ALL_RIGHT = 0.995


@dataclass(frozen=True)
class Board:
    """The models of one task under one setting."""

    task: str
    setting: Setting
    entrants: list[Entrant]
    shipped: frozenset[str] = frozenset()
    """The models whose rows are the shipped ones."""

    def having(self, axis: str) -> list[Entrant]:
        if axis in _BYPASS and self.concepts_give_the_class:
            return []
        return [entrant for entrant in self.entrants if axis in entrant.scores]

    @property
    def concepts_give_the_class(self) -> bool:
        """Whether the true concepts determine the class. Bypass is then 0 whatever a model reads."""
        return self.references().get("concepts", 0) >= _ALL_RIGHT

    def references(self) -> dict[str, float]:
        """The accuracy of the commonest class, a linear probe and a classifier on the true concepts."""
        return next((entrant.references for entrant in self.having("random_area") if entrant.references), {})

    def front(self) -> list[Entrant]:
        """Return the Pareto front of mean accuracy and mean random area."""
        points = {
            e.model: (fmean(e.scores["accuracy"]), fmean(e.scores["random_area"])) for e in self.having("random_area")
        }

        def is_beaten(point: tuple[float, float]) -> bool:
            return any(other != point and other[0] >= point[0] and other[1] >= point[1] for other in points.values())

        return [entrant for entrant in self.having("random_area") if not is_beaten(points[entrant.model])]


def boards(scores: Scores, shipped: Scores | None) -> tuple[list[Board], list[str]]:
    """The boards, and what a reader must be told. A model that the user ran takes the place of its shipped row."""
    by_setting: dict[tuple[str, Setting], list[Entrant]] = defaultdict(list)
    for entrant in scores.entrants:
        if entrant.setting:
            by_setting[entrant.task, entrant.setting].append(entrant)
    found = []
    notices = []
    for (task, setting), entrants in by_setting.items():
        models = ", ".join(entrant.model for entrant in entrants)
        theirs = [entrant for entrant in shipped.entrants if entrant.task == task] if shipped else []
        differences = [setting.differences(e.setting) for e in theirs if e.setting] or [["task isn't a shipped one"]]
        if shipped and differences[0]:
            why = "; its ".join(differences[0])
            is_older = any(e.setting and e.setting.protocol != setting.protocol for e in theirs)
            advice = (
                " To compare them, run the same `cbmsweep run` command again with this release." if is_older else ""
            )
            notices.append(f"On {task}, the shipped results aren't set beside {models}: its {why}.{advice}")
        ran = {entrant.model for entrant in entrants}
        added = [] if differences[0] else [entrant for entrant in theirs if entrant.model not in ran]
        shown = ran | {entrant.model for entrant in added if entrant.setting}
        absent = [e for e in [*added, *scores.entrants] if e.task == task and not e.setting and e.model not in shown]
        rows = [*entrants, *(e for e in added if e.setting), *{entrant.model: entrant for entrant in absent}.values()]
        found.append(Board(task, setting, rows, frozenset(entrant.model for entrant in added)))
        few = [entrant.model for entrant in entrants if len(entrant.scores["accuracy"]) < LEAST_SEEDS]
        if few:
            notices.append(
                f"On {task}, the protocol asks for {LEAST_SEEDS} seeds, and these have fewer: {', '.join(few)}."
            )
    return found, notices


class Rank(NamedTuple):
    """A model's mean rank over tasks, with its 95% interval."""

    mean: float
    low: float
    high: float


def mean_ranks(all_boards: Sequence[Board], axis: str) -> dict[str, Rank]:
    """Among the models that have the axis on every task that has it.

    The 95% interval is about other seeds on these tasks. On each, a model could have any rank that leaves the models
    that are clearly better above it, and those that are clearly worse below.
    """
    from scipy.stats import rankdata

    tasks = [{entrant.model: entrant.scores[axis] for entrant in board.having(axis)} for board in all_boards]
    tasks = [task for task in tasks if task]
    models = [model for model in (tasks[0] if tasks else ()) if all(model in task for task in tasks)]
    if not models:
        return {}
    sign = -1 if AXES[axis].higher_is_better else 1
    ranks = []
    for task in tasks:
        estimates = [over_seeds(task[model]) for model in models]
        means, widths = np.array([(sign * e.mean, e.half_width) for e in estimates]).round(9).T
        is_behind = means[:, None] - means > np.hypot(widths[:, None], widths)  # Never, with a single seed.
        ranks.append([rankdata(means), 1 + is_behind.sum(1), len(models) - is_behind.sum(0)])
    return {model: Rank(*map(float, values)) for model, values in zip(models, np.mean(ranks, 0).T, strict=True)}
