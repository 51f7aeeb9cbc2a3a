"""The record of a study as it now stands: `OUT/plan/STUDY.parquet`.

Every sweep writes it anew. The report, the terminal's summary, `status`, `evaluate`, `export` and `clean` read it, and
so they agree on which runs count. Its rows are the entries; the rest is JSON in the file's metadata.
"""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple
from urllib.parse import quote

import pyarrow as pa

from cbmcore.store.folder import Folder
from cbmcore.store.rows import Row
from cbmcore.store.runs import PartKey, StoredRun, decode_keys, encode_keys
from cbmcore.store.schema import FORMAT_VERSION, VERSION_KEY

WAITING = "waiting"
PLAN = "plan"
"""The folder of the records that count."""
PENDING = "pending"
"""The folder of the records that will count once their sweep has a result."""
STUDY_KEY = b"cbmsweep_study"


@dataclass(frozen=True)
class Labels:
    """A run's place in a study. One run may have several."""

    study: str
    preset: str
    arm: str
    role: str
    """`search` or `replicate`."""
    seed: int
    command: str
    """What repeats this one run."""
    objective_name: str
    search_id: str | None = None
    searched: str = "[]"
    """The searched keys, as JSON."""
    trial: int | None = None
    pooled_config: str | None = None
    """Where each replicate has its own data: the same for all that are averaged."""
    pooled_data: str | None = None
    """Where each replicate has its own data: the same for all that may share a table."""
    not_varied: str | None = None
    """As JSON, the keys that its arm varies, but that weren't chosen for this run or have no effect on it."""


@dataclass(frozen=True)
class Entry:
    """One run as one arm uses it."""

    run_id: str
    labels: Labels
    config_id: str
    config: dict[str, Any]
    """The keys that the study and the flags set."""
    point: dict[str, Any]
    """Its place on the arm's grid."""
    data_fingerprint: str
    code: str
    """A key of the user's own model, dataset and loss."""
    training_version: int
    parts: dict[str, PartKey]
    """The parts of its evaluation, each with the key that its stored values must have."""
    score_levels: list[int]
    fresh_columns: dict[str, Any] = field(default_factory=dict)
    """Columns of `runs` as the last sweep found them, such as where the data is now. They replace the stored row's."""
    status: str = WAITING
    objective: float | None = None
    objective_2: float | None = None
    metric: list[str] = field(default_factory=list)
    """Its stored metrics that are up to date, for those who read the tables by hand."""

    def with_progress(self, stored: StoredRun | None) -> "Entry":
        if stored is None:
            return replace(self, status=WAITING, objective=None, objective_2=None, metric=[])
        is_current = stored.status == "done" and stored.training_version == self.training_version
        metrics = stored.metrics_of(stored.current_parts(self.parts)) if is_current else []
        entry = replace(self, status=stored.status, metric=metrics)
        if stored.objective_name == self.labels.objective_name:
            return replace(entry, objective=stored.objectives[0], objective_2=stored.objectives[1])
        return entry


class SearchRange(NamedTuple):
    """The ends of a searched key's range."""

    low: float
    high: float
    is_log: bool = False

    def position(self, value: float) -> float:
        """Return where a value lies in the range, from 0 to 1."""
        scale = math.log if self.is_log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


@dataclass(frozen=True)
class ArmRecord:
    """What a study's record keeps of one arm."""

    flags: dict[str, Any]
    """The flags with which it was last run. They keep its place in the study while other arms are run."""
    seeds: list[int]
    """Every seed that a `--seeds` flag has asked for since it was last run without one."""
    winners: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """For each finished search, the searched keys of the configs that won."""
    unproposed: int = 0
    """How many runs its unfinished searches will add."""
    ranges: dict[str, SearchRange] = field(default_factory=dict)
    """Of its searched keys that are numbers."""


class ModelKind(StrEnum):
    """What a model is to a benchmark. It is ranked only among its own kind."""

    CONTROL = "control"
    BOTTLENECK = "bottleneck"
    """The input reaches the class only through what a correction replaces."""
    SIDE_CHANNEL = "side channel"
    UNCORRECTABLE = "uncorrectable"
    """It predicts none of the dataset's concepts."""


class Place(NamedTuple):
    """An arm's place in a benchmark."""

    task: str
    model: str
    left_out: str = ""
    """Why it can't take part."""
    kind: str = ""
    """A `ModelKind`. Protocols 1 and 2 had none."""
    handicap: str = ""
    """How the benchmark's budget holds it back, if it does. It then gets no rank."""


@dataclass(frozen=True)
class StudyRecord:
    """A study as it now stands: its arms, and an entry for each run that counts."""

    name: str
    question: str
    objectives: list[str]
    redo_command: str
    """What retrains its outdated runs."""
    arms: dict[str, ArmRecord]
    arms_not_run: list[str]
    added_parts: dict[str, PartKey]
    """What `cbmsweep evaluate` added to the study's own evaluation, with the keys that it had."""
    entries: list[Entry]
    protocol: str = ""
    """For a benchmark, its name and version."""
    places: dict[str, Place] = field(default_factory=dict)
    """For a benchmark: each arm's task and model."""
    papers: list[str] = field(default_factory=list)
    """Whose own tables its report gives."""
    parents: list[str] = field(default_factory=list)
    """The ids of the runs that its runs start from, in any store."""
    added_test_sets: str = ""
    """Those that `cbmsweep evaluate` added, in the form of `data.test_sets`."""
    copy: str = ""
    """The store's folder that holds a copy of the study's files."""

    def pending_by_arm(self, statuses: Mapping[str, str]) -> dict[str, int]:
        """How many runs each arm still lacks, given the status of each run that has ended."""
        pending = Counter(entry.labels.arm for entry in self.entries if entry.run_id not in statuses)
        pending.update({name: arm.unproposed for name, arm in self.arms.items()})
        return dict(+pending)

    def counts(self, statuses: Mapping[str, str]) -> Counter[str]:
        """Its runs by status. A run that serves several arms counts once."""
        counts = Counter(statuses.get(run_id, WAITING) for run_id in {entry.run_id for entry in self.entries})
        counts[WAITING] += sum(arm.unproposed for arm in self.arms.values())
        return counts


_TEXT = pa.string()
_INT = pa.int64()
_REAL = pa.float64()
_JSON_COLUMNS = ("config", "point", "fresh_columns")
_SCHEMA = pa.schema({
    "run_id": _TEXT, "study": _TEXT, "preset": _TEXT, "arm": _TEXT, "role": _TEXT, "seed": _INT, "command": _TEXT,
    "objective_name": _TEXT, "search_id": _TEXT, "searched": _TEXT, "trial": _INT,
    "pooled_config": _TEXT, "pooled_data": _TEXT, "not_varied": _TEXT,
    "config_id": _TEXT, "config": _TEXT, "point": _TEXT, "data_fingerprint": _TEXT, "code": _TEXT,
    "training_version": _INT, "parts": _TEXT, "score_levels": pa.list_(_INT), "fresh_columns": _TEXT,
    "status": _TEXT, "objective": _REAL, "objective_2": _REAL, "metric": pa.list_(_TEXT),
})  # fmt: skip


def write_record(folder: Folder, record: StudyRecord, place: str = PLAN) -> None:
    rows = []
    for entry in record.entries:
        encoded = {name: json.dumps(getattr(entry, name), default=str) for name in _JSON_COLUMNS}
        rows.append(vars(entry) | vars(entry.labels) | encoded | {"parts": encode_keys(entry.parts)})
    study = json.dumps(asdict(replace(record, entries=[])), default=str)
    schema = _SCHEMA.with_metadata({VERSION_KEY: str(FORMAT_VERSION), STUDY_KEY: study})
    folder.write_table(place, record_stem(record.name), pa.Table.from_pylist(rows, schema))


def record_stem(study: str) -> str:
    """Return the name of a study's file. It can't start with `.` or `_`, since Parquet readers skip such files."""
    stem = quote(study, safe="")
    return f"%{ord(stem[0]):02X}{stem[1:]}" if stem[0] in "._" else stem


def decode_record(study: dict[str, Any], rows: list[Row]) -> StudyRecord:
    """Build a record from its file's metadata and rows."""
    for arm in study["arms"].values():
        arm["ranges"] = {key: SearchRange(*ends) for key, ends in arm["ranges"].items()}
    study["arms"] = {name: ArmRecord(**arm) for name, arm in study["arms"].items()}
    study["places"] = {name: Place(*place) for name, place in study["places"].items()}
    study["added_parts"] = {name: PartKey(**key) for name, key in study["added_parts"].items()}
    for row in rows:
        labels = Labels(**{name: row.pop(name) for name in Labels.__dataclass_fields__})
        decoded = {name: json.loads(row[name]) for name in _JSON_COLUMNS}
        decoded["parts"] = decode_keys(row["parts"])
        study["entries"].append(Entry(labels=labels, **row | decoded))
    return StudyRecord(**study)
