"""Writing results. The Parquet files, not Tune's own state, are the record of what is done."""

import json
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from analysis.store.folder import Folder, NewerFormat
from analysis.store.schema import GROUPS, TABLES, ResultsError
from cbmcore.base.section import Section
from cbmcore.evaluation.evaluator import Block
from cbmcore.training.config import all_section_types

Row = dict[str, Any]
_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
# All that the driver needs to know of a finished run.
OUTCOME = (
    "run_id",
    "study",
    "arm",
    "search_id",
    "status",
    "error",
    "seconds",
    "epochs",
    "objective",
    "objective_2",
    "rungs",
    "evaluated",
)


def weights_file(run_id: str) -> str:
    return f"weights/{run_id}.safetensors"


def checkpoint_file(run_id: str) -> str:
    return f"checkpoints/{run_id}.safetensors"


def prune_flag(run_id: str) -> str:
    return f"checkpoints/{run_id}.prune"


def outcome(row: Row) -> Row:
    return {key: row.get(key) for key in OUTCOME}


class Store(Folder):
    def row(self, run_id: str) -> Row | None:
        return self.read_table("runs", run_id).to_pylist()[0] if self.exists(f"runs/{run_id}.parquet") else None

    def outcomes(self) -> tuple[dict[str, Row], dict[str, str]]:
        """The committed runs whose files all open, and the problem of each other one."""

        def check(run_id: str) -> Row | str:
            try:
                row = self.read_table("runs", run_id).select([*OUTCOME, "tables"]).to_pylist()[0]
                for table in json.loads(row["tables"]):
                    self.read_table(table, run_id)
            except NewerFormat:
                raise
            except ResultsError as error:
                return str(error)
            return outcome(row)

        with ThreadPoolExecutor(2 if self.is_local else 16) as pool:
            checked = dict(zip(ids := self.run_ids(), pool.map(check, ids), strict=True))
        return {i: row for i, row in checked.items() if isinstance(row, dict)}, {
            i: why for i, why in checked.items() if isinstance(why, str)
        }

    def commit(self, row: Row, blocks: Iterable[Block] = ()) -> None:
        """Write a run's tables and then its row. Tables that the row already lists are added to."""
        run_id, parts = row["run_id"], defaultdict(list)
        for table, columns in blocks:
            parts[table].append(_block(table, {"run_id": run_id} | columns))
        present = json.loads(row.get("tables") or "[]")
        for table, pieces in parts.items():
            new = pa.concat_tables(pieces).combine_chunks()
            if table in present:
                old = self.read_table(table, run_id)
                replaced = set(_groups(new, table))
                new = pa.concat_tables(
                    [
                        old.filter(pa.array([group not in replaced for group in _groups(old, table)], pa.bool_())),
                        new,
                    ]
                )
            self.write_table(table, run_id, new)
        for table in [] if present else TABLES.keys() - parts.keys() - {"runs"}:  # Left by an attempt that died.
            self.delete(f"{table}/{run_id}.parquet") if self.exists(f"{table}/{run_id}.parquet") else None
        row = row | {"tables": json.dumps(sorted({*present, *parts}))}
        schema = _runs_schema(tuple(all_section_types()))
        for key in row.keys() - set(schema.names):  # Of a user's model that this process hasn't imported.
            schema = schema.append(pa.field(key, pa.scalar(row[key]).type)) if row[key] is not None else schema
        text = {field.name for field in schema if field.type == pa.string()}
        row = {key: str(value) if key in text and value is not None else value for key, value in row.items()}
        self.write_table("runs", run_id, pa.Table.from_pylist([row], schema))

    def write_table(self, table: str, run_id: str, rows: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        pq.write_table(rows, sink, use_dictionary=table != "runs", write_statistics=False, write_page_checksum=True)
        self.write(f"{table}/{run_id}.parquet", sink.getvalue().to_pybytes())

    def forget(self, run_id: str) -> None:
        """Uncommit a run, so that it is done again. Its checkpoint stays."""
        self.delete(f"runs/{run_id}.parquet")


def _groups(rows: pa.Table, table: str) -> list[tuple[Any, ...]]:
    return list(zip(*(rows[column].to_pylist() for column in GROUPS[table]), strict=True))


def _block(table: str, columns: dict[str, Any]) -> pa.Table:
    """A scalar fills its column, a missing column is null, and so is NaN."""
    length = max(len(values) for values in columns.values() if isinstance(values, list | np.ndarray))

    def column(field: pa.Field) -> pa.Array:
        values = columns.get(field.name)
        if isinstance(values, list | np.ndarray):
            return pa.array(values, from_pandas=True).cast(field.type)
        return pa.repeat(pa.scalar(values, field.type), length)

    return pa.table([column(field) for field in TABLES[table]], TABLES[table])


@cache
def _runs_schema(sections: tuple[type[Section], ...]) -> pa.Schema:
    """Every file has the keys of every model and dataset, since a reader of the folder takes its first file's
    columns."""
    keys = {
        f"{s.prefix}.{name}": _arrow_type(info.annotation) for s in sections for name, info in s.model_fields.items()
    }
    return pa.schema([*TABLES["runs"], *sorted(keys.items())], TABLES["runs"].metadata)


def _arrow_type(annotation: Any) -> pa.DataType:
    while get_origin(annotation) is not None:
        inner = next(argument for argument in get_args(annotation) if argument is not NoneType)
        if get_origin(annotation) is Literal:
            annotation = type(inner)
        else:
            annotation = (
                inner if get_origin(annotation) in (Union, UnionType) or hasattr(annotation, "__metadata__") else str
            )
    return _ARROW_TYPES.get(annotation, pa.string())
