"""What is known of a metric beside its values. Nothing reads a meaning out of a metric's name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

from torch import Tensor

from cbmcore.evaluation.correcting.policy import Policy
from cbmcore.evaluation.metrics.needs import Need as Need

Unit = Literal["fraction", "number"]


@dataclass(frozen=True)
class MetricSpec:
    name: str
    part: str
    """The part of the evaluation that computes it."""
    unit: Unit = "number"
    """A fraction is shown in percent."""
    higher_is_better: bool = True
    each_epoch: bool = False
    """Whether it is cheap enough to measure during training, so that a search on it can prune."""
    needs: tuple[Need, ...] = ()
    is_objective: bool = True
    """Whether a search may optimise it."""
    built_in: bool = True
    policy: Policy | None = None
    """For the area under a correction curve: that curve's policy."""
    target: float | None = None
    """For a result of the stopping rule: the accuracy that the rule aims for."""


@dataclass(frozen=True)
class Measurement:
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
