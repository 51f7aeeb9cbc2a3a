"""An evaluation is a list of named parts, such as `levels`, `urr` or `policy:random`.

Parts are independent, so one can be added to a finished run, or computed again, from the run's weights.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from cbmcore.evaluation.costs import Costs
from cbmcore.models.protocol import ConceptModel
from cbmcore.store.rows import Rows
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed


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


@dataclass(frozen=True)
class Context:
    """What a part may use beside the split that it scores."""

    observe: Callable[[str], Observed]
    """Gives `train` or `val`."""
    repeats: int = 3
    """How often a random policy is simulated."""
    score_levels: tuple[int, ...] = ()
    """The levels that `score` averages. Empty: all of the model's."""
    in_training: bool = False
    """Between epochs, a part may leave out what no objective uses."""
    costs: Costs = ()
    features: Callable[[str], Tensor] | None = None
    """Gives the backbone's features of a whole split."""
    policies: tuple[str, ...] = ()
    """For a further test set, the policies whose areas are measured on it."""


PartOutput = Iterable[Measurement | Rows]


@dataclass(frozen=True)
class Part:
    """One independent piece of an evaluation, which gives some metrics or rows."""

    name: str
    compute: Callable[[Observed, Context], PartOutput]
    metrics: tuple[MetricSpec, ...] = ()
    needs: tuple[str, ...] = ()
    """Without these it is skipped."""
    version: int = 1
    """Raise it when a value changes. Stored values of an earlier version are then computed again."""
    reads_representation: bool = False
    is_random: bool = False
    """Whether its values depend on `eval.repeats`."""
    on_validation: bool = False
    """Whether it is computed on validation too, even if no objective asks for that."""
    has_scores: bool = False
    """Whether its measurements come with a score for each sample."""
    stores_names: bool = False
    """Whether it stores names that a run id leaves out, of files or of classes."""
    reads_people: bool = False
    """Whether it depends on the dataset's recorded answers or answer rates."""
    own_functions: tuple[object, ...] = ()
    """For a user's metric or policy, the functions that they registered."""

    @property
    def is_curve(self) -> bool:
        return any(spec.policy for spec in self.metrics)

    def version_for(self, model: type[ConceptModel]) -> int:
        """Return the part's version for one model, which also counts the changes to that model that alter its
        values.
        """
        changes = model.inference_version - 1
        if self.reads_representation:
            changes += model.representation_version - 1
        return self.version + changes
