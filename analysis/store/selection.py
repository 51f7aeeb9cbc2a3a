"""Objectives, and the rule that picks a search's winners. The sweep and the report share it, so they can't disagree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from analysis.store.metric_specs import StoredMetric


@dataclass(frozen=True)
class Objective:
    label: str
    """A metric's name, after `min:` or `max:` if the direction was given outright."""
    metric: StoredMetric
    sign: int
    """+1 if higher is better, and −1 if lower is."""

    @classmethod
    def parse(cls, label: str, spec_of: Callable[[str], StoredMetric]) -> Self:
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
