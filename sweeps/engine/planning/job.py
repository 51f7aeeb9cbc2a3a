"""One run to carry out, as plain data that travels to a worker."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.training.config import RunConfig, within

RESTARTS = 3
"""How often a run whose process died is resumed before it counts as failed."""


def split_config(values: dict[str, Any]) -> tuple[RunConfig, EvalConfig]:
    trained = {key: value for key, value in values.items() if not key.startswith("eval.")}
    return RunConfig.parse(trained), EvalConfig.parse(within(values, "eval"))


@dataclass(frozen=True)
class Job:
    row: dict[str, Any]
    """What is known of its row in `runs` before it starts."""
    values: dict[str, Any]
    """Its dotted keys."""
    parts: dict[str, str]
    """The parts of its evaluation, each with a key of the settings and code that it depends on."""
    score_levels: list[int]
    out: str
    study_module: str = ""
    """A user's module, which registers their models and datasets."""
    prunable: bool = False
    keep_weights: bool = True
    checkpoint_seconds: float = 60
    report_seconds: float = 2
    """Epochs faster than this reach Tune in bunches, except at a pruning rung."""
    workers: int = 0
    """Ray Train workers, or 0 to run in the Tune actor itself."""
    cpus: int = 1
    gpus: float = 0

    @property
    def run_id(self) -> str:
        return self.row["run_id"]

    @property
    def objectives(self) -> list[str]:
        return self.row["objective_name"].split(",")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))
