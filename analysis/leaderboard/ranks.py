"""Ranks across tasks, with intervals that cover both the seeds and the test samples."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from analysis.leaderboard.board import Board
from analysis.leaderboard.entrants import Entrant
from analysis.stats.cells import Difference
from cbmcore.store.record import ModelKind
from cbmcore.store.uncertainty import holm


class Rank(NamedTuple):
    """A rank, where 1 is best, with its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:.1f} ({self.low:.1f}–{self.high:.1f})"


def ranks_on_one_task(entrants: Sequence[Entrant], axis: str) -> list[Rank]:
    """Rank some models by their means, with the highest first.

    A model could have any rank that leaves above it those that are significantly better, and below it those that are
    significantly worse. Its comparisons are corrected by Holm's method.
    """
    from scipy.stats import rankdata

    cells = [entrant.cell(axis) for entrant in entrants]
    means = np.array([entrant.scores[axis].mean for entrant in entrants]).round(9)
    p_values = np.ones((len(cells), len(cells)))
    for first, second in combinations(range(len(cells)), 2):
        difference = Difference.paired(cells[first], cells[second])
        if isinstance(difference, Difference) and difference.p_value is not None:
            p_values[[first, second], [second, first]] = difference.p_value
    ranks = []
    for place, rank in enumerate(rankdata(-means)):
        differs = np.array(holm(np.delete(p_values[place], place).tolist()), bool)
        others = np.delete(means, place)[differs]
        ranks.append(Rank(rank, 1 + (others > means[place]).sum(), len(cells) - (others < means[place]).sum()))
    return ranks


def mean_ranks(all_boards: Sequence[Board], axis: str, kind: str) -> dict[str, Rank]:
    """Rank the control and the models of one kind that have the axis on every task, and no handicap on any."""
    tasks = [
        {e.model: e for e in board.having(axis) if e.kind in (kind, ModelKind.CONTROL) and not e.handicap}
        for board in all_boards
    ]
    models = [model for model in tasks[0] if all(model in task for task in tasks)]
    if not models:
        return {}
    ranks = [ranks_on_one_task([task[model] for model in models], axis) for task in tasks]
    return {model: Rank(*map(float, mean)) for model, mean in zip(models, np.mean(ranks, 0), strict=True)}
