"""Reading one stored file, in the latest format whichever version wrote it."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from cbmcore.config.errors import Damaged, NewerFormat
from cbmcore.store import upgrades
from cbmcore.store.folder import Folder, version_of
from cbmcore.store.record import PENDING, PLAN, STUDY_KEY, StudyRecord, decode_record, record_stem
from cbmcore.store.rows import Row
from cbmcore.store.runs import tables_of
from cbmcore.store.schema import STATUS_FILE, TABLES


def read_row(folder: Folder, run_id: str) -> Row:
    table = folder.read_table("runs", run_id)
    (row,) = table.to_pylist()

    def metric_names() -> Iterator[str]:
        if "metrics" in tables_of(row):
            yield from folder.read_table("metrics", run_id)["metric"].to_pylist()

    return upgrades.upgraded_row(row, version_of(table), metric_names())


def read_rows(folder: Folder, table: str, run_id: str) -> pa.Table:
    """A run's table, with nulls in any column that is newer than its file."""
    rows = folder.read_table(table, run_id)
    schema = TABLES[table]
    if rows.column_names == schema.names:
        return rows
    return pa.concat_tables([schema.empty_table(), rows], promote_options="default")


def read_status(folder: Folder) -> dict[str, Any]:
    """What the last writer here said of itself. Empty if there is no such file, or if it isn't ours."""
    with suppress(Damaged, json.JSONDecodeError, UnicodeDecodeError):
        status = json.loads(folder.read(STATUS_FILE))
        if isinstance(status, dict) and {"host", "pid", "updated", "active"} <= status.keys():
            return status
    return {}


def read_record(folder: Folder, stem: str, place: str = PLAN) -> StudyRecord:
    table = folder.read_table(place, stem)
    study = json.loads(table.schema.metadata[STUDY_KEY])
    return decode_record(*upgrades.upgraded_record(study, table.to_pylist(), version_of(table)))


def pending_records(folder: Folder) -> list[StudyRecord]:
    """Return the records of sweeps that would take runs out of their study, and have no result yet."""
    return [read_record(folder, stem, PENDING) for stem in folder.run_ids(PENDING)]


def unwritten_records(folder: Folder) -> list[StudyRecord]:
    """A record for each study that has runs here and was last swept before stores kept records."""
    stems = folder.run_ids(PLAN)
    status = upgrades.version_1_status(read_status(folder))
    if (stems or folder.run_ids(PENDING)) and not status:
        return []
    rows = defaultdict(list)
    for run_id in folder.run_ids():
        with suppress(Damaged, NewerFormat):  # Whoever reads that run reports it.
            row = read_row(folder, run_id)
            if record_stem(row["study"]) not in stems:
                rows[row["study"]].append(row)
    return [upgrades.record_of_rows(study_rows, status) for study_rows in rows.values()]


def read_records(folder: Folder) -> list[StudyRecord]:
    return [read_record(folder, stem) for stem in folder.run_ids(PLAN)] + unwritten_records(folder)


def record_of(folder: Folder, study: str) -> StudyRecord | None:
    if record_stem(study) in folder.run_ids(PLAN):
        return read_record(folder, record_stem(study))
    return next((record for record in unwritten_records(folder) if record.name == study), None)
