"""One committed run: what its row says, and which of its tables' rows belong to which part of its evaluation."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from analysis.store import version_1
from analysis.store.folder import Folder
from analysis.store.metric_specs import Specs, decode_specs
from analysis.store.schema import TABLES

Row = dict[str, Any]
"""A run's columns in `runs`."""

PART_OF_TABLE = {
    "stopping": "policy:prefix",
    "resamples": "ordering",
    "breakdowns": "imbalance",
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
class PartState:
    """How a part of an evaluation was computed, or is to be."""

    key: str
    """Names the version, the settings and the user's code that its values depend on."""
    on_validation: bool = False
    with_scores: bool = False

    def covers(self, wanted: "PartState") -> bool:
        has_enough = self.on_validation >= wanted.on_validation and self.with_scores >= wanted.with_scores
        return self.key == wanted.key and has_enough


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
    is_blameless: bool = False
    """Whether it failed for a reason that isn't known to lie in its config."""

    @classmethod
    def of(cls, row: Row) -> Self:
        validated, scored = json.loads(row.get("validated") or "[]"), json.loads(row.get("scored") or "[]")
        keys = json.loads(row.get("evaluated") or "{}")
        return cls(
            run_id=row["run_id"],
            status=row["status"],
            error=row.get("error"),
            epochs=row.get("epochs"),
            objective_name=row["objective_name"],
            objectives=(row.get("objective"), row.get("objective_2")),
            rungs={int(step): value for step, value in json.loads(row.get("rungs") or "{}").items()},
            training_version=row.get("training_version") or version_1.training_version(row),
            parts={name: PartState(key, name in validated, name in scored) for name, key in keys.items()},
            metric_specs=row.get("metric_specs") or "[]",
            is_blameless=row.get("blame") == "other",
        )

    @property
    def specs(self) -> Specs:
        return decode_specs(self.metric_specs)

    def current_parts(self, keys: Mapping[str, str]) -> list[str]:
        """Of the parts that a study wants with these keys, those that are stored with the same."""
        return [name for name, key in keys.items() if name in self.parts and self.parts[name].key == key]

    def metrics_of(self, parts: Collection[str]) -> list[str]:
        return [name for name, spec in self.specs.items() if spec.part in parts]


def part_columns(parts: Mapping[str, PartState]) -> Row:
    return {
        "evaluated": json.dumps({name: state.key for name, state in parts.items()}),
        "validated": json.dumps([name for name, state in parts.items() if state.on_validation]),
        "scored": json.dumps([name for name, state in parts.items() if state.with_scores]),
    }


def read_row(folder: Folder, run_id: str) -> Row:
    """A run's row, with the columns of the latest format."""
    (row,) = folder.read_table("runs", run_id).to_pylist()
    if row.get("metric_specs") is None:
        names = folder.read_table("metrics", run_id)["metric"].to_pylist() if "metrics" in tables_of(row) else []
        row |= version_1.added_columns(row, names)
    return row


def read_rows(folder: Folder, table: str, run_id: str) -> pa.Table:
    """A run's table, with nulls in any column that is newer than its file."""
    rows, schema = folder.read_table(table, run_id), TABLES[table]
    if rows.column_names == schema.names:
        return rows
    return pa.concat_tables([schema.empty_table(), rows], promote_options="default")


def tables_of(row: Row) -> list[str]:
    return json.loads(row.get("tables") or "[]")


def policy_part(label: str) -> str:
    """The part that stores a curve. The lookup table's is stored with the prefix policy's."""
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
