"""What a worker tells its trial, and the trial its driver."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Literal

from pydantic import TypeAdapter

from analysis.store.runs import StoredRun


@dataclass(frozen=True)
class Rung:
    """A point at which a trial is compared with the others, and may be pruned."""

    step: int
    objective: float


@dataclass(frozen=True)
class EpochReport:
    epoch: int
    epochs: int
    losses: dict[str, float]
    validation: dict[str, float] = field(default_factory=dict)
    """At the top level, if the epoch was validated."""
    rung: Rung | None = None
    kind: Literal["epoch"] = "epoch"

    def curves(self) -> dict[str, float]:
        """The values that dashboards plot."""
        return self.losses | {f"val_{name}": value for name, value in self.validation.items()}


@dataclass(frozen=True)
class Outcome:
    """How a job ended."""

    run: StoredRun
    """What the store now holds."""
    failure: str | None = None
    """Why the job failed, if the run that was stored before it is still there."""
    kind: Literal["outcome"] = "outcome"

    @property
    def status(self) -> str:
        return "failed" if self.failure else self.run.status

    @property
    def error(self) -> str | None:
        return self.failure or self.run.error


@dataclass(frozen=True)
class StoreProblem:
    """The store can't be used, so the whole sweep must stop."""

    text: str
    kind: Literal["store"] = "store"


Message = EpochReport | Outcome | StoreProblem
Report = Callable[[EpochReport], bool]
"""Is told of an epoch. True means that the run is pruned."""


def encode(message: Message) -> str:
    return json.dumps(asdict(message))


def decode(text: str) -> Message:
    return _adapter().validate_python(json.loads(text))


@cache
def _adapter() -> TypeAdapter[Message]:
    return TypeAdapter(Message)
