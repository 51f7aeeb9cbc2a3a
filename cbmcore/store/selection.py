"""Objectives, and the rule that picks a search's winners. The sweep and the report share it, so they can't disagree."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from cbmcore.store.specs import MetricSpec


@dataclass(frozen=True)
class Objective:
    """A validation metric to select by, with its direction."""

    label: str
    """A metric's name, after `min:` or `max:` if the direction was given outright."""
    metric: MetricSpec
    sign: int
    """+1 if higher is better, and −1 if lower is."""

    @classmethod
    def parse(cls, label: str, spec_of: Callable[[str], MetricSpec]) -> Self:
        direction, _, name = label.partition(":")
        if direction in ("min", "max"):
            metric = spec_of(name)
            return cls(f"{direction}:{metric.name}", metric, 1 if direction == "max" else -1)
        metric = spec_of(label)
        return cls(metric.name, metric, 1 if metric.higher_is_better else -1)


def front(values: Sequence[Sequence[float]], objectives: Sequence[Objective]) -> list[int]:
    """Positions of the entries that no other beats on every objective, best on the first objective first.

    With one objective that is the best entry. Of equal entries, the earliest wins.
    """
    gains = [[objective.sign * value for objective, value in zip(objectives, entry, strict=False)] for entry in values]
    kept: list[int] = []
    for i in sorted(range(len(gains)), key=gains.__getitem__, reverse=True):
        if not kept or (len(objectives) > 1 and gains[i][1] > gains[kept[-1]][1]):
            kept.append(i)
    return kept


def score(headline: Callable[[int, bool], float], levels: Sequence[int], has_concepts: bool) -> float:
    """The metric `score`: the mean over these levels of the headline, without and with that level corrected.

    `headline(level, corrected)` gives the accuracy, or R². It is NaN with corrections if no concept is known, and the
    score is then that without them.
    """
    plain = fmean(headline(level, False) for level in levels)
    corrected = fmean(headline(level, True) for level in levels) if has_concepts else math.nan
    return plain if math.isnan(corrected) else (plain + corrected) / 2


def comparable_objective(objective: str) -> str | None:
    """The validation metric that ranks flat and nested models against each other, in a study with this objective.

    Most objectives do that themselves. None stands for `score` through one head.
    """
    return {"score": None, "correction_score": None, "balanced_score": "full_balanced_score"}.get(objective, objective)
