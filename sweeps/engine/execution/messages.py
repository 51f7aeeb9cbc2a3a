"""What a worker tells its trial, and the trial its driver."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Literal

from pydantic import TypeAdapter

from cbmcore.store.runs import StoredRun

IDLE_SECONDS = 5
"""How long Ray Train's workers wait for a further job."""


@dataclass(frozen=True)
class Rung:
    """A point at which a trial is compared with the others, and may be pruned."""

    step: int
    objective: float


@dataclass(frozen=True)
class EpochReport:
    """One epoch's losses and validation values, as a worker sends them."""

    epoch: int
    epochs: int
    losses: dict[str, float]
    validation: dict[str, float] = field(default_factory=dict)
    """At the top level, if the epoch was validated."""
    rung: Rung | None = None
    run_id: str = ""
    """Which run of a pack it is of."""
    score: tuple[str, float] | None = None
    """The name and the value of the run's last validation score, which may be from an earlier epoch."""
    resumed_after: int = 0
    """The epoch of the checkpoint that the run resumed from, if it did."""
    kind: Literal["epoch"] = "epoch"

    def __str__(self) -> str:
        words = [f"epoch {self.epoch}/{self.epochs}", f"loss {self.losses['loss']:.4g}"]
        if self.score:
            words.append(f"validation {self.score[0]} {self.score[1]:.4f}")
        if self.resumed_after:
            words.append(f"resumed after epoch {self.resumed_after}")
        return ", ".join(words)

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


@dataclass(frozen=True)
class Failure:
    """Why a job failed."""

    text: str
    """One line, then any traceback."""
    cause: Literal["memory", "config", "gpu", "download", "other"] = "other"
    """`config`: one that the code refused. `gpu`: one that torch can't use. `download`: the network's."""
    kind: Literal["failure"] = "failure"

    @property
    def headline(self) -> str:
        return self.text.partition("\n")[0]


@dataclass(frozen=True)
class Timing:
    """What a few timed steps of a config predict of its whole run."""

    seconds: float
    """Of training and of the passes for validation and test. Correction curves and probes come on top."""
    weights_bytes: int
    checkpoint_bytes: int
    predictions_bytes: int
    kind: Literal["timing"] = "timing"


@dataclass(frozen=True)
class Workers:
    """The message that a run on Ray Train has asked for its workers, or has got them."""

    placement_group: str | None = None
    """The id of what they hold, once they have started."""
    kind: Literal["workers"] = "workers"


@dataclass(frozen=True)
class Paused:
    """The message that a run has saved a checkpoint and stopped, as it was told to."""

    kind: Literal["paused"] = "paused"


Message = EpochReport | Outcome | StoreProblem | Failure | Timing | Workers | Paused
Report = Callable[[EpochReport], bool]
"""Is told of an epoch. True means that the run is pruned."""


class Ended(Exception):
    """Carries a job's last message up to its trial."""

    def __init__(self, message: Failure | Paused) -> None:
        super().__init__(message)
        self.message = message


def encode(message: Message) -> str:
    return json.dumps(asdict(message))


def decode(text: str) -> Message:
    return _adapter().validate_python(json.loads(text))


@cache
def _adapter() -> TypeAdapter[Message]:
    return TypeAdapter(Message)
