"""`OUT/index/runs.parquet`: a copy of every run's row and metrics, so that a large store is read in one go.

It is only a cache. An entry counts as long as the run's own two files have the size and time that it noted, and a
missing or damaged index is ignored.
"""

import json
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from cbmcore.config.errors import ResultsError
from cbmcore.store.folder import Folder, version_of
from cbmcore.store.reading import read_row, read_rows
from cbmcore.store.rows import Row
from cbmcore.store.runs import tables_of
from cbmcore.store.schema import FORMAT_VERSION, TABLES, VERSION_KEY

LEAST_RUNS = 300
_FOLDER = "index"
_STEM = "runs"
_METRICS = TABLES["metrics"]


def _stamps(folder: Folder, table: str) -> dict[str, str]:
    return {info.base_name: f"{info.size} {info.mtime_ns}" for info in folder.listing(table) if info.is_file}


class Indexed(NamedTuple):
    """One run's entry: the size and time of its two files, and what they hold."""

    stamp: str
    row: Row
    metrics: pa.Table


class Index:
    """A store's rows and metrics, from the index where that is up to date and else from the runs' own files."""

    def __init__(self, folder: Folder, run_count: int) -> None:
        self._folder = folder
        self._is_large = run_count >= LEAST_RUNS
        self._has_changed = False
        self._stamps: dict[str, str] = {}
        self._entries: dict[str, Indexed] = {}
        if self._is_large:
            # Listed before any file is read, so that one which changes meanwhile gets an outdated stamp.
            rows = _stamps(folder, "runs")
            metrics = _stamps(folder, "metrics")
            self._stamps = {name.removesuffix(".parquet"): f"{rows[name]} {metrics.get(name)}" for name in rows}
            with suppress(ResultsError):
                self._entries = self._stored()

    def _stored(self) -> dict[str, Indexed]:
        table = self._folder.read_table(_FOLDER, _STEM)
        if version_of(table) != FORMAT_VERSION:
            return {}
        columns = [table[f"metrics.{name}"].combine_chunks() for name in _METRICS.names]
        metrics = pa.table([column.values for column in columns], _METRICS)
        ends = columns[0].offsets.to_pylist()
        entries = {}
        for i, (stamp, text) in enumerate(zip(table["stamp"].to_pylist(), table["row"].to_pylist(), strict=True)):
            row = json.loads(text)
            if self._stamps.get(row["run_id"]) == stamp:
                entries[row["run_id"]] = Indexed(stamp, row, metrics.slice(ends[i], ends[i + 1] - ends[i]))
        return entries

    def read(self, run_id: str) -> Indexed:
        if run_id in self._entries:
            return self._entries[run_id]
        row = read_row(self._folder, run_id)
        has_metrics = "metrics" in tables_of(row)
        metrics = read_rows(self._folder, "metrics", run_id) if has_metrics else _METRICS.empty_table()
        entry = Indexed(self._stamps.get(run_id, ""), row, metrics)
        if self._is_large:
            self._entries[run_id] = entry
            self._has_changed = True
        return entry

    def save(self) -> None:
        """Write the index if it has changed. A store that can't be written does without."""
        if not self._has_changed:
            return
        entries = list(self._entries.values())
        metrics = pa.concat_tables(entry.metrics for entry in entries)
        ends = [0]
        for entry in entries:
            ends.append(ends[-1] + len(entry.metrics))
        columns = {"stamp": [entry.stamp for entry in entries], "row": [json.dumps(entry.row) for entry in entries]}
        for name in _METRICS.names:
            columns[f"metrics.{name}"] = pa.ListArray.from_arrays(ends, metrics[name].combine_chunks())
        with suppress(ResultsError):
            self._folder.write_table(_FOLDER, _STEM, pa.table(columns, metadata={VERSION_KEY: str(FORMAT_VERSION)}))
