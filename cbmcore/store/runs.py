"""One committed run: what its row says, and which of its tables' rows belong to which part of its evaluation."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from cbmcore.store.rows import Row
from cbmcore.store.specs import Specs, changed_fields, decode_specs

PART_OF_TABLE = {
    "stopping": "policy:prefix",
    "resamples": "ordering",
    "breakdowns": "imbalance",
    "details": "details",
    "mistakes": "mistakes",
    "predictions": "predictions",
    "concept_predictions": "predictions",
}
_COLUMN_THAT_NAMES_THE_PART = {
    "metrics": "metric",
    "interventions": "policy",
    "pictures": "picture",
    "sample_scores": "part",
}


@dataclass(frozen=True)
class PartKey:
    """What the values of one part of an evaluation depend on, beside the run."""

    version: int = 1
    code: str = ""
    """A key of the user's metric or policy."""
    repeats: int = 0
    """How often it is simulated, if it is random."""
    costs: str = ""
    """A key of the concepts' costs."""
    names: str = ""
    """A key of the names that it stores, which a run id leaves out: of files, feature columns and classes."""
    people: str = ""
    """A key of the recorded answers and the answer rates, which a run id leaves out too."""
    rule: str = ""
    """For two classes, a key of what the decision rule is set for."""
    further_set: str = ""
    """For a further test set, a key of its content."""
    policies: str = ""
    """The policies that are measured on that set, separated by commas."""

    def agrees_with(self, other: "PartKey") -> bool:
        """Whether two keys are equal. Their names are compared only if both have them."""
        if self.names and other.names:
            return self == other
        return replace(self, names="") == replace(other, names="")


def encode_keys(keys: Mapping[str, PartKey]) -> str:
    return json.dumps({name: changed_fields(key) for name, key in keys.items()})


def decode_keys(text: str) -> dict[str, PartKey]:
    return {name: PartKey(**fields) for name, fields in json.loads(text).items()}


@dataclass(frozen=True)
class PartState:
    """How a part of an evaluation was computed, or is to be."""

    key: PartKey
    on_validation: bool = False
    with_scores: bool = False

    def covers(self, wanted: "PartState") -> bool:
        has_enough = self.on_validation >= wanted.on_validation and self.with_scores >= wanted.with_scores
        has_names = wanted.key.names in ("", self.key.names)
        return self.key.agrees_with(wanted.key) and has_enough and has_names


@dataclass(frozen=True)
class StoredRun:
    """All that a sweep or a reader needs to know of a run that has ended."""

    run_id: str
    status: str
    error: str | None = None
    epochs: int | None = None
    objective_name: str = ""
    objectives: tuple[float | None, float | None] = (None, None)
    rungs: dict[int, float] = field(default_factory=dict)
    """The objective at each point where the run could have been pruned."""
    training_version: int = 1
    parts: dict[str, PartState] = field(default_factory=dict)
    metric_specs: str = "[]"
    is_infrastructure_failure: bool = False
    """Whether it failed for a reason that isn't known to lie in its config."""
    seconds: float | None = None

    @classmethod
    def of(cls, row: Row) -> Self:
        validated = json.loads(row.get("validated") or "[]")
        scored = json.loads(row.get("scored") or "[]")
        keys = decode_keys(row.get("evaluated") or "{}")
        return cls(
            run_id=row["run_id"],
            status=row["status"],
            error=row.get("error"),
            epochs=row.get("epochs"),
            objective_name=row["objective_name"],
            objectives=(row.get("objective"), row.get("objective_2")),
            rungs={int(step): value for step, value in json.loads(row.get("rungs") or "{}").items()},
            training_version=row["training_version"],
            parts={name: PartState(key, name in validated, name in scored) for name, key in keys.items()},
            metric_specs=row.get("metric_specs") or "[]",
            is_infrastructure_failure=row.get("blame") == "other",
            seconds=row.get("seconds"),
        )

    @property
    def specs(self) -> Specs:
        return decode_specs(self.metric_specs)

    def current_parts(self, keys: Mapping[str, PartKey]) -> list[str]:
        """Return the wanted parts that are stored with the same key."""
        return [name for name, key in keys.items() if name in self.parts and self.parts[name].key.agrees_with(key)]

    def metrics_of(self, parts: Collection[str]) -> list[str]:
        return [name for name, spec in self.specs.items() if spec.part in parts]


def part_columns(parts: Mapping[str, PartState]) -> Row:
    return {
        "evaluated": encode_keys({name: state.key for name, state in parts.items()}),
        "validated": json.dumps([name for name, state in parts.items() if state.on_validation]),
        "scored": json.dumps([name for name, state in parts.items() if state.with_scores]),
    }


def encode_levels(levels: Iterable[int]) -> str:
    """Write levels as a row stores them, such as `8-16-32`."""
    return "-".join(map(str, levels))


def decode_levels(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("-")))


def tables_of(row: Row) -> list[str]:
    return json.loads(row.get("tables") or "[]")


def policy_part(label: str) -> str:
    """Return the name of the part that stores a curve. The lookup table's is stored with the prefix policy's."""
    return f"policy:{'prefix' if label == 'ceiling' else label}"


def without_parts(table: str, rows: pa.Table, parts: Iterable[str], specs: Specs) -> pa.Table:
    """One run's rows of a table, less those that these parts gave."""
    dropped = set(parts)
    if table not in _COLUMN_THAT_NAMES_THE_PART:
        return rows.slice(0, 0) if PART_OF_TABLE.get(table) in dropped else rows

    def part_of(name: str) -> str:
        if table == "metrics":
            return specs[name].part if name in specs else ""
        return policy_part(name) if table == "interventions" else name

    column = rows[_COLUMN_THAT_NAMES_THE_PART[table]]
    kept = [name for name in column.unique().to_pylist() if part_of(name) not in dropped]
    return rows.filter(pc.is_in(column, pa.array(kept, pa.string())))
