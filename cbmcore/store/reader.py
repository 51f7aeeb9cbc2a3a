"""Loading result folders into DataFrames."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import pandas as pd
import pyarrow as pa

from cbmcore.config.errors import Damaged, NewerFormat, ResultsError
from cbmcore.store.folder import Folder
from cbmcore.store.index import Index
from cbmcore.store.reading import pending_records, read_record, unwritten_records
from cbmcore.store.record import PLAN, StudyRecord
from cbmcore.store.results import RunFiles, StoredResults, as_frame, compact
from cbmcore.store.rows import Row
from cbmcore.store.runs import StoredRun, decode_keys, encode_keys, tables_of
from cbmcore.store.schema import LARGE_TABLES, TABLES
from cbmcore.store.standing import StudyEntries, retired_notice

SMALL_TABLES = [name for name in TABLES if name != "runs" and name not in LARGE_TABLES]
_RUNS_AT_ONCE = 50


@dataclass(frozen=True)
class _ReadRun:
    """One run's row, its uses in studies, and those of its tables that were asked for."""

    row: Row
    uses: list[Row]
    files: RunFiles
    tables: dict[str, pa.Table]


class Reader:
    """Collects the runs of one store after another. `study` leaves every other study out."""

    def __init__(
        self,
        tables: Iterable[str] | None = None,
        run_ids: Iterable[str] | None = None,
        all_runs: bool = False,
        study: str | None = None,
    ) -> None:
        self._wanted = SMALL_TABLES if tables is None else [name for name in tables if name in SMALL_TABLES]
        self._only = None if run_ids is None else set(run_ids)
        self._all_runs = all_runs or run_ids is not None
        self._study = study
        self.rows: dict[tuple[str, str, str], Row] = {}
        self.problems: list[str] = []
        self.notices: list[str] = []
        self._pieces: dict[str, list[pa.Table]] = defaultdict(list)
        self._indexes: list[Index] = []
        self._files: dict[str, RunFiles] = {}
        self._records: dict[str, StudyRecord] = {}
        self._pending: dict[str, dict[str, int]] = {}

    def of(self, locations: Sequence[str | Path]) -> Self:
        for top in map(Folder, locations or ["results"]):
            stores = top.stores()
            if not stores:
                self.problems.append(f"{top} holds no finished runs. Give the folder that a sweep's --out named.")
            for folder in stores:
                self.add(folder)
        if not self.rows:
            raise ResultsError(" ".join([*self.problems[:3], *self.notices]) or "There are no finished runs yet.")
        return self

    def add(self, folder: Folder) -> None:
        records = self._read_records(folder)
        entries_by_run = StudyEntries(records)
        statuses = dict.fromkeys(folder.run_ids(), "done")
        ids = [run_id for run_id in statuses if self._only is None or run_id in self._only]
        retired = 0
        index = Index(folder, len(ids))
        self._indexes.append(index)
        with ThreadPoolExecutor(2 if folder.is_local else 16) as pool:
            for start in range(0, len(ids), _RUNS_AT_ONCE):
                chunk = ids[start : start + _RUNS_AT_ONCE]
                runs = []
                for run_id, run in zip(
                    chunk, pool.map(partial(self._read_run, folder, entries_by_run, index), chunk), strict=True
                ):
                    if isinstance(run, str):
                        self.problems.append(run)
                        del statuses[run_id]
                    elif run.uses:
                        runs.append(run)
                    else:
                        retired += entries_by_run.is_retired(run.row["run_id"])
                self._keep(runs)

        for record in records:
            self._records[record.name] = record
            self._pending[record.name] = record.pending_by_arm(statuses)
        self.notices += entries_by_run.notices.texts(statuses, self._study)
        for record in pending_records(folder):
            self.notices.append(f"{record.name}: its latest sweep has no result yet, so the earlier runs are shown.")
        if retired:
            self.notices.append(retired_notice(folder, retired))

    def save_indexes(self) -> None:
        for index in self._indexes:
            index.save()

    def _read_records(self, folder: Folder) -> list[StudyRecord]:
        records = []
        for stem in folder.run_ids(PLAN):
            try:
                records.append(read_record(folder, stem))
            except (Damaged, NewerFormat) as error:
                # Without it nothing says which runs count, and a guess could be wrong without anyone seeing it.
                if not self._all_runs:
                    fix = "Running the study again writes it anew. The report's --all-runs does without it."
                    raise ResultsError(f"{error} {fix}") from None
                self.problems.append(str(error))
        return records + unwritten_records(folder)

    def _read_run(self, folder: Folder, entries_by_run: StudyEntries, index: Index, run_id: str) -> _ReadRun | str:
        try:
            _, row, metrics = index.read(run_id)
            uses = [use for use in entries_by_run.uses(row, self._all_runs) if self._study in (None, use["study"])]
            stored = StoredRun.of(row)
            shown = {part for use in uses for part in json.loads(use["evaluated"] or "{}")}
            files = RunFiles(folder, stored, tables_of(row), stored.parts.keys() - shown)
            wanted = [name for name in self._wanted if uses and name in files.tables]
            return _ReadRun(
                row,
                uses,
                files,
                {name: files.shown(name, metrics) if name == "metrics" else files.read(name) for name in wanted},
            )
        except (Damaged, NewerFormat) as error:
            return f"{error} That run is left out."

    def _keep(self, runs: list[_ReadRun]) -> None:
        """Add some runs. A run that is in two folders counts once, from the first in which it is done."""
        fresh = []
        for run in runs:
            run_id = run.row["run_id"]
            earlier = self._files.get(run_id)
            replaces = earlier is None or (earlier.stored.status != "done" and run.row["status"] == "done")
            if replaces:
                self._files[run_id] = run.files
                fresh.append(run)
            for use in run.uses:
                key = use["study"], use["arm"], run_id
                if replaces:
                    self.rows[key] = use
                else:
                    self.rows.setdefault(key, _limited_to(use, self._files[run_id]))
        for name in self._wanted:
            pieces = [run.tables[name] for run in fresh if name in run.tables]
            if pieces:
                self._pieces[name].append(compact(pieces))

    def results(self) -> StoredResults:
        code: dict[tuple[str, str], list[str]] = {}
        for record in self._records.values():
            for arm, key in {(entry.labels.arm, entry.code) for entry in record.entries}:
                code.setdefault((record.name, arm), []).append(key)
        return StoredResults(
            runs=_runs_frame(list(self.rows.values())),
            **{name: as_frame(name, self._pieces[name]) for name in SMALL_TABLES},
            problems=self.problems,
            left=self._pending,
            code=code,
            notices=self.notices,
            records=self._records,
            files=self._files,
        )


def _limited_to(use: Row, files: RunFiles) -> Row:
    """Limit a use of a run, whose values were read from another folder, to the parts that are the same there."""
    keys = decode_keys(use["evaluated"] or "{}")
    same = [part for part in files.stored.current_parts(keys) if part not in files.hidden_parts]
    return use | {"evaluated": encode_keys({part: keys[part] for part in same})}


def _runs_frame(rows: list[Row]) -> pd.DataFrame:
    fixed = {column.name: column.type for column in TABLES["runs"]} | {
        "score_levels": pa.string(),
        "standing": pa.string(),
    }
    keys = sorted({key for row in rows for key in row} - fixed.keys())
    columns = {name: pa.array([row.get(name) for row in rows], kind) for name, kind in fixed.items()}
    return pa.table(columns | {key: _config_column([row.get(key) for row in rows]) for key in keys}).to_pandas()


def _config_column(values: list[object]) -> pa.Array:
    """Build the column of one config key. It is text if two models give that key different types."""
    try:
        return pa.array(values, pa.float64() if all(value is None for value in values) else None)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.array([None if value is None else str(value) for value in values])
