"""One value of a metric."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class Measurement:
    """A metric's value at one level, with the samples' own scores if it has such."""

    metric: str
    level: int
    """How many concepts the head reads."""
    value: float
    scores: Callable[[], Tensor] | None = None
    """Gives one score a sample [N], whose mean is the value. Their spread is the value's sampling error. For a
    metric that is no mean over samples, they are its linear approximation."""

    @classmethod
    def mean_of(cls, metric: str, level: int, scores: Tensor) -> Self:
        """NaN marks a sample that wasn't scored."""
        return cls(metric, level, scores.nanmean().item(), lambda: scores)
