"""What is known of a metric beside its values. Nothing reads a meaning out of a metric's name."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, Self

from torch import Tensor

from cbmcore.data.dataset import Dataset, Variable
from cbmcore.evaluation.policy import Policy


class Need(StrEnum):
    """What a metric may need of the data or the model."""

    CLASSES = "classes"
    CONTINUOUS_TARGET = "continuous_target"
    CONCEPTS = "concepts"
    """The model predicts the dataset's concepts."""
    CONCEPT_CODES = "concept_codes"
    """The model's representation has a code for each of the dataset's concepts."""
    DISCRETE_CONCEPTS = "discrete_concepts"
    CONTINUOUS_CONCEPTS = "continuous_concepts"
    TASK_NUISANCES = "task_nuisances"
    UNRELATED_NUISANCES = "unrelated_nuisances"
    SECOND_LABELS = "second_labels"


def unmet_needs(dataset: Dataset, concepts: Iterable[Variable], no_concepts: str, phrases: bool) -> dict[Need, str]:
    """The needs that a model with these concepts can't meet on this data, each with the reason."""
    continuous = {concept.kind == "continuous" for concept in concepts}
    related = {nuisance.task_related for nuisance in dataset.nuisances}
    checks = [
        (Need.CLASSES, dataset.is_classification, "the target is continuous"),
        (Need.CONTINUOUS_TARGET, not dataset.is_classification, "the target is a class"),
        (Need.CONCEPTS, not no_concepts, no_concepts),
        (Need.CONCEPT_CODES, not phrases, "its codes are phrases, which match no concept"),
        (Need.DISCRETE_CONCEPTS, False in continuous, "every concept is continuous"),
        (Need.CONTINUOUS_CONCEPTS, True in continuous, "no concept is continuous"),
        (Need.TASK_NUISANCES, True in related, "the data has no such nuisance"),
        (Need.UNRELATED_NUISANCES, False in related, "the data has no such nuisance"),
        (Need.SECOND_LABELS, dataset.second_labels is not None, "the data has no second labelling"),
    ]
    return {need: reason for need, is_met, reason in checks if not is_met}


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
