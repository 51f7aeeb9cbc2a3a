"""One run to carry out, as plain data that travels to a worker."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, Self

from pydantic import TypeAdapter

from cbmcore.config.section import Mark
from cbmcore.data.source import DataSource
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.store.record import Entry, Labels
from cbmcore.store.rows import Row
from cbmcore.store.runs import StoredRun, encode_levels
from cbmcore.store.selection import Objective
from cbmcore.training.config import RunConfig, keys_marked, within
from sweeps.engine.planning.parts import PartRequest

_READ_AFRESH = (
    "data_path",
    "data_notes",
    "public_data",
    "void",
    "known_concepts",
    "labelled_rows",
    "unbalanced",
    "positive",
    "split_sizes",
    "samples_key",
)
RESTARTS = 3
"""How often a run whose process died is resumed before it counts as failed."""


def split_config(values: dict[str, Any]) -> tuple[RunConfig, EvalConfig]:
    trained = {key: value for key, value in values.items() if not key.startswith("eval.")}
    return RunConfig.parse(trained), evaluation_of(values)


def evaluation_of(values: dict[str, Any]) -> EvalConfig:
    return EvalConfig.parse(within(values, "eval"))


@dataclass(frozen=True)
class RunFacts:
    """The columns of a run's row that follow from its config and its data."""

    config_id: str
    code: str
    training_version: int
    data_fingerprint: str
    test_set: str
    data_path: str | None
    data_notes: str
    task: str
    classes: int
    concepts: int
    levels: tuple[int, ...]
    geometric_levels: tuple[int, ...]
    not_applicable: str
    unmet_needs: str
    public_data: bool
    void: str
    """JSON: what makes its results meaningless, if anything does."""
    known_concepts: float
    """The share of the test split's concept values that an expert could correct."""
    labelled_rows: int
    """The training rows that have a concept label."""
    unbalanced: bool
    positive: str
    """The class that matters, if there are two."""
    split_sizes: str
    """JSON: how many samples train, validation and test have."""
    samples_key: str
    """Equal for two copies of a dataset that differ only in their pixels."""
    cites: str
    """The sources of its data, model, policies and metrics."""


@dataclass(frozen=True)
class Request:
    """What a run asks of the cluster."""

    workers: int = 0
    """Ray Train workers, or 0 for a run inside its Tune actor."""
    cpus: int = 1
    gpus: float = 0
    """Both per worker."""

    @property
    def processes(self) -> int:
        return max(self.workers, 1)


@dataclass(frozen=True)
class Dispatch:
    """How a job is placed and watched. None of it changes a result."""

    checkpoint_seconds: float | None = None
    """None spaces checkpoints by what they cost."""
    report_seconds: float = 2
    """Epochs faster than this reach Tune in bunches, except at a pruning rung."""
    request: Request = Request()
    heartbeat_seconds: float = 30
    pause_flag: str | None = None
    """When the store has this file, the run saves a checkpoint and stops."""
    is_timing: bool = False
    """Take a few steps, time them, and store nothing."""
    is_packed: bool = False
    """It is trained as one with other jobs."""
    is_replay: bool = False
    """A pack has committed it. Its own trial only shows its epochs to those who watch."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that a worker needs to carry out one run."""

    run_id: str
    labels: Labels
    facts: RunFacts
    values: dict[str, Any]
    """The dotted keys that the study and the flags set, `eval.*` among them."""
    config: dict[str, Any]
    """Every key that decides its training, with the defaults filled in."""
    point: dict[str, Any]
    files: dict[str, str]
    """The absolute path of each file that its config names."""
    parts: dict[str, PartRequest]
    objectives: list[Objective]
    score_levels: list[int]
    out: str
    modules: list[str]
    """The user's modules, which register their models and datasets."""
    parent: str | None = None
    """The address of the run whose weights it starts from."""
    prunable: bool = False
    keep_weights: bool = True
    redo: bool = False
    """Train it again if what the store has is outdated."""
    dispatch: Dispatch = Dispatch()

    @property
    def is_trial(self) -> bool:
        return self.labels.role == "search"

    @property
    def is_on_train(self) -> bool:
        return self.dispatch.request.workers > 0

    @property
    def name(self) -> str:
        """The name that dashboards and loggers show."""
        if self.dispatch.is_timing:
            return f"{self.labels.arm}-timing"
        if self.dispatch.is_packed:
            return f"{self.labels.arm}-pack-{self.run_id}"
        return f"{self.labels.arm}-{self.run_id}"

    def row(self) -> Row:
        """Return the columns of the run's row that are known before it starts."""
        levels = {name: encode_levels(getattr(self.facts, name)) for name in ("levels", "geometric_levels")}
        ids = {"run_id": self.run_id, "parent": self.parent and self.parent.rpartition("#")[2]}
        return ids | vars(self.labels) | vars(self.facts) | levels | self.config

    def entry(self) -> Entry:
        fresh = {name: getattr(self.facts, name) for name in _READ_AFRESH}
        fresh |= {key: self.config[key] for key in keys_marked(Mark.NOT_IN_ID, (DataSource,))}
        return Entry(
            run_id=self.run_id,
            labels=self.labels,
            config_id=self.facts.config_id,
            config=self.values,
            point=self.point,
            data_fingerprint=self.facts.data_fingerprint,
            code=self.facts.code,
            training_version=self.facts.training_version,
            parts={name: request.state.key for name, request in self.parts.items()},
            score_levels=self.score_levels,
            fresh_columns=self.files | fresh,
        )

    def dispatched(self, **settings: Any) -> Self:
        return replace(self, dispatch=replace(self.dispatch, **settings))

    def with_parts(self, more: dict[str, PartRequest]) -> Self:
        parts = dict(self.parts)
        for name, request in more.items():
            parts[name] = parts[name].merged(request) if name in parts else request
        return replace(self, parts=parts)

    def missing_parts(self, stored: StoredRun) -> list[str]:
        return missing_parts(self.parts, stored)

    def has_old_training(self, stored: StoredRun) -> bool:
        return stored.status != "failed" and stored.training_version != self.facts.training_version

    def old_parts(self, stored: StoredRun) -> list[str]:
        """Return the parts that are stored with another key than the job wants."""
        both = [name for name in self.parts if name in stored.parts]
        return [name for name in both if not stored.parts[name].key.agrees_with(self.parts[name].state.key)]

    def needs_training(self, stored: StoredRun | None) -> bool:
        return stored is None or (self.redo and (self.has_old_training(stored) or bool(self.old_parts(stored))))

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @staticmethod
    def from_json(text: str) -> "Job":
        return _adapter().validate_python(json.loads(text))


@cache
def _adapter() -> TypeAdapter[Job]:
    return TypeAdapter(Job)


def missing_parts(requests: dict[str, PartRequest], stored: StoredRun) -> list[str]:
    """Return the requested parts that a finished run lacks, or holds in an outdated form."""
    if stored.status != "done":
        return []
    return [name for name, r in requests.items() if name not in stored.parts or not stored.parts[name].covers(r.state)]
