"""Writing results. The Parquet files, not Tune's own state, are the record of what is done."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa

from cbmcore.config.errors import Damaged
from cbmcore.store.arrow_tables import KeyTypes, as_table, row_as_table
from cbmcore.store.folder import Folder
from cbmcore.store.reading import read_row, read_rows
from cbmcore.store.rows import Row, Rows
from cbmcore.store.runs import PART_OF_TABLE, StoredRun, part_columns, tables_of, without_parts
from cbmcore.store.schema import LARGE_TABLES, TABLES, table_file, weights_file
from cbmcore.store.selection import Objective


def prune_flag(run_id: str) -> str:
    return f"checkpoints/{run_id}.prune"


def heartbeat_file(run_id: str) -> str:
    return f"checkpoints/{run_id}.alive"


class Store(Folder):
    """A results folder that runs are committed to."""

    def has_run(self, run_id: str) -> bool:
        return self.exists(f"runs/{run_id}.parquet")

    def has_weights(self, run_id: str) -> bool:
        return self.exists(weights_file(run_id))

    def row(self, run_id: str) -> Row | None:
        return self._usable(read_row(self, run_id)) if self.has_run(run_id) else None

    def stored_runs(self) -> tuple[dict[str, StoredRun], dict[str, str]]:
        """Return the committed runs whose files all open, and the problem of each other run."""

        def check(run_id: str) -> StoredRun | str:
            try:
                row = self._usable(read_row(self, run_id))
                for table in tables_of(row):
                    if table not in LARGE_TABLES:
                        self.read_table(table, run_id)
                return StoredRun.of(row)
            except Damaged as error:
                return str(error)

        ids = self.run_ids()
        with ThreadPoolExecutor(2 if self.is_local else 16) as pool:
            checked = dict(zip(ids, pool.map(check, ids), strict=True))
        runs = {run_id: run for run_id, run in checked.items() if isinstance(run, StoredRun)}
        return runs, {run_id: problem for run_id, problem in checked.items() if isinstance(problem, str)}

    def _usable(self, row: Row) -> Row:
        """Return the row without the parts whose large tables are missing or cut short, so that they are computed
        again.
        """
        large = [table for table in tables_of(row) if table in LARGE_TABLES]
        return _without_tables(row, [table for table in large if not self.is_complete(table, row["run_id"])])

    def objective_values(self, run_id: str, objectives: Sequence[Objective]) -> Row:
        """The columns `objective` and `objective_2`, from the run's stored validation metrics."""
        return objective_columns(self.read_table("metrics", run_id), objectives)

    def validation_history(self, run_id: str, metric: str) -> dict[int, float]:
        """Return a run's validation values of one metric by epoch, at its top level, which is stored last."""
        if not self.exists(table_file("history", run_id)):
            return {}
        rows = self.read_table("history", run_id).to_pylist()
        return {row["epoch"]: row["value"] for row in rows if (row["split"], row["metric"]) == ("val", metric)}

    def commit(self, row: Row, key_types: KeyTypes, rows: Iterable[Rows] = ()) -> None:
        """Write a new run's tables, and then its row."""
        run_id = row["run_id"]
        tables = _joined(row["run_id"], rows)
        for name, table in tables.items():
            self.write_table(name, run_id, table)
        for name in TABLES.keys() - tables.keys() - {"runs"}:  # Left by an earlier attempt.
            self.delete(table_file(name, run_id))
        self.write_row(row | {"tables": json.dumps(sorted(tables))}, key_types)

    def replace_parts(self, row: Row, key_types: KeyTypes, parts: Sequence[str], rows: Iterable[Rows]) -> Row:
        """Put new rows in the place of what these parts gave before. Returns the row, which doesn't list the parts yet.

        They are struck from the stored row first, so that no crash leaves new values under an old key.
        """
        run_id = row["run_id"]
        stored = StoredRun.of(row)
        kept = {name: state for name, state in stored.parts.items() if name not in parts}
        row = row | part_columns(kept)
        if len(kept) < len(stored.parts):
            self.write_row(row, key_types)
        present = tables_of(row)
        added = _joined(run_id, rows)
        for name in {*present, *added}:
            pieces = [added[name]] if name in added else []
            if name not in present:  # Any file of that name was cut short.
                self.set_aside(table_file(name, run_id))
            else:
                old = read_rows(self, name, run_id)
                rest = without_parts(name, old, parts, stored.specs)
                if not pieces and len(rest) == len(old):
                    continue
                pieces.insert(0, _without_metrics(rest, added[name]) if name == "metrics" and pieces else rest)
            metadata = TABLES[name].metadata
            self.write_table(name, run_id, pa.concat_tables(pieces).replace_schema_metadata(metadata))
        return row | {"tables": json.dumps(sorted({*present, *added}))}

    def write_row(self, row: Row, key_types: KeyTypes) -> None:
        self.write_table("runs", row["run_id"], row_as_table(row, key_types))

    def forget(self, run_id: str) -> None:
        """Uncommit a run, so that it is done again. Its checkpoint stays."""
        self.delete(table_file("runs", run_id))

    def set_run_aside(self, run_id: str) -> None:
        """Uncommit a run that has a damaged file, and keep all its files where doing it again won't replace them."""
        for name in (*(table_file(table, run_id) for table in TABLES), weights_file(run_id)):
            self.set_aside(name)

    def remove_table(self, row: Row, key_types: KeyTypes, table: str) -> Row:
        """Delete a large table of a run, with the part that gave it. Returns the new row."""
        row = _without_tables(row, [table])
        self.write_row(row, key_types)
        self.delete(table_file(table, row["run_id"]))
        return row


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
    return {table: pa.concat_tables(parts).unify_dictionaries().combine_chunks() for table, parts in pieces.items()}


def _without_metrics(rows: pa.Table, new: pa.Table) -> pa.Table:
    """Drop the rows of metrics that are being replaced, as a built-in metric is by a user's of its name."""
    names = set(new["metric"].to_pylist())
    return rows.filter(pa.array([name not in names for name in rows["metric"].to_pylist()], pa.bool_()))
