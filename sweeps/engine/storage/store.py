"""Writing results. The Parquet files, not Tune's own state, are the record of what is done."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa

from analysis.store.folder import Folder, NewerFormat
from analysis.store.runs import (
    PART_OF_TABLE,
    Row,
    StoredRun,
    part_columns,
    read_row,
    read_rows,
    tables_of,
    without_parts,
)
from analysis.store.schema import LARGE_TABLES, TABLES, ResultsError, weights_file
from analysis.store.selection import Objective
from cbmcore.evaluation.part import Rows
from sweeps.engine.storage.arrow_tables import as_table, row_as_table


def prune_flag(run_id: str) -> str:
    return f"checkpoints/{run_id}.prune"


def heartbeat_file(run_id: str) -> str:
    return f"checkpoints/{run_id}.alive"


class Store(Folder):
    def has_run(self, run_id: str) -> bool:
        return self.exists(f"runs/{run_id}.parquet")

    def has_weights(self, run_id: str) -> bool:
        return self.exists(weights_file(run_id))

    def row(self, run_id: str) -> Row | None:
        return self._usable(read_row(self, run_id)) if self.has_run(run_id) else None

    def stored_runs(self) -> tuple[dict[str, StoredRun], dict[str, str]]:
        """The committed runs whose files all open, and the problem of each other one."""

        def check(run_id: str) -> StoredRun | str:
            try:
                row = self._usable(read_row(self, run_id))
                for table in tables_of(row):
                    if table not in LARGE_TABLES:
                        self.read_table(table, run_id)
                return StoredRun.of(row)
            except NewerFormat:
                raise
            except ResultsError as error:
                return str(error)

        ids = self.run_ids()
        with ThreadPoolExecutor(2 if self.is_local else 16) as pool:
            checked = dict(zip(ids, pool.map(check, ids), strict=True))
        runs = {run_id: run for run_id, run in checked.items() if isinstance(run, StoredRun)}
        return runs, {run_id: problem for run_id, problem in checked.items() if isinstance(problem, str)}

    def _usable(self, row: Row) -> Row:
        """The row, less the parts whose large tables are missing or cut short. Those come back from the weights."""
        large = [table for table in tables_of(row) if table in LARGE_TABLES]
        return _without_tables(row, [table for table in large if not self.has_footer(table, row["run_id"])])

    def objective_values(self, run_id: str, objectives: Sequence[Objective]) -> Row:
        """The columns `objective` and `objective_2`, from the run's stored validation metrics."""
        return objective_columns(self.read_table("metrics", run_id), objectives)

    def commit(self, row: Row, rows: Iterable[Rows] = ()) -> None:
        """Write a new run's tables, and then its row."""
        run_id, tables = row["run_id"], _joined(row["run_id"], rows)
        for name, table in tables.items():
            self.write_table(name, run_id, table)
        for name in TABLES.keys() - tables.keys() - {"runs"}:  # Left by an earlier attempt.
            self.delete(f"{name}/{run_id}.parquet")
        self.write_row(row | {"tables": json.dumps(sorted(tables))})

    def replace_parts(self, row: Row, parts: Sequence[str], rows: Iterable[Rows]) -> Row:
        """Put new rows in the place of what these parts gave before. Returns the row, which doesn't list the parts yet.

        They are struck from the stored row first, so that no crash leaves new values under an old key.
        """
        run_id, stored = row["run_id"], StoredRun.of(row)
        kept = {name: state for name, state in stored.parts.items() if name not in parts}
        row = row | part_columns(kept)
        if len(kept) < len(stored.parts):
            self.write_row(row)
        present, added = tables_of(row), _joined(run_id, rows)
        for name in {*present, *added}:
            pieces = [added[name]] if name in added else []
            if name in present:
                old = read_rows(self, name, run_id)
                rest = without_parts(name, old, parts, stored.specs)
                if not pieces and len(rest) == len(old):
                    continue
                pieces.insert(0, _without_metrics(rest, added[name]) if name == "metrics" and pieces else rest)
            metadata = TABLES[name].metadata
            self.write_table(name, run_id, pa.concat_tables(pieces).replace_schema_metadata(metadata))
        return row | {"tables": json.dumps(sorted({*present, *added}))}

    def write_row(self, row: Row) -> None:
        self.write_table("runs", row["run_id"], row_as_table(row))

    def forget(self, run_id: str) -> None:
        """Uncommit a run, so that it is done again. Its checkpoint stays."""
        self.delete(f"runs/{run_id}.parquet")


def _without_tables(row: Row, lost: list[str]) -> Row:
    """The row as it would be if these large tables had never been written."""
    if not lost:
        return row
    gone = {PART_OF_TABLE.get(table) for table in lost}
    parts = {name: state for name, state in StoredRun.of(row).parts.items() if name not in gone}
    if "sample_scores" in lost:
        parts = {name: replace(state, with_scores=False) for name, state in parts.items()}
    return row | part_columns(parts) | {"tables": json.dumps([table for table in tables_of(row) if table not in lost])}


def objective_columns(metrics: pa.Table, objectives: Sequence[Objective]) -> Row:
    """Each objective's validation value at the highest level."""
    by_level = sorted(metrics.to_pylist(), key=lambda row: row["level"])
    values = {row["metric"]: row["value"] for row in by_level if row["split"] == "val"}
    found = [values.get(objective.metric.name) for objective in objectives]
    return dict(zip(("objective", "objective_2"), [*found, None], strict=False))


def _joined(run_id: str, rows: Iterable[Rows]) -> dict[str, pa.Table]:
    pieces = defaultdict(list)
    for table, columns in rows:
        pieces[table].append(as_table(table, {"run_id": run_id} | columns))
    return {table: pa.concat_tables(own).unify_dictionaries().combine_chunks() for table, own in pieces.items()}


def _without_metrics(rows: pa.Table, new: pa.Table) -> pa.Table:
    """A user's metric takes the place of a built-in one of its name."""
    names = set(new["metric"].to_pylist())
    return rows.filter(pa.array([name not in names for name in rows["metric"].to_pylist()], pa.bool_()))
