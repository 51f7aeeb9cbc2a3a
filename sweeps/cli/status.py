"""The `status` command."""

import time
from contextlib import suppress
from typing import Any

from cbmcore.config.errors import Damaged, ResultsError
from cbmcore.store.folder import Folder
from cbmcore.store.lease import Activity, is_live
from cbmcore.store.reading import pending_records, read_records, read_row, read_status
from cbmcore.store.record import WAITING, StudyRecord
from sweeps.engine.display import counts_line, say


def show_status(location: str) -> None:
    top = Folder(location)
    shown = sum(_show_store(folder) for folder in top.stores() or [top])
    if not shown:
        raise ResultsError(f"No sweep has run in {top}. Give the folder that --out named.")


def _show_store(folder: Folder) -> int:
    """Print the status of each study in a store, and return how many there are."""
    records = {record.name: record for record in (*read_records(folder), *pending_records(folder))}
    for record in records.values():
        _show_study(folder, record, read_status(folder))
    return len(records)


def _show_study(folder: Folder, record: StudyRecord, status: dict[str, Any]) -> None:
    activity = Activity.of(status)
    is_latest = activity.study == record.name
    is_running = is_latest and is_live(status)
    running = activity.running if is_running else ()
    statuses, errors = _ended_runs(folder, record)
    counts = record.counts(statuses | {note.run_id: "running" for note in running})

    if is_running:
        state = f"running as process {status['pid']} on {status['host']}"
    else:
        state = "stopped" if counts[WAITING] else "finished"
    say(f"{record.name}: {state}" + (f", last seen {time.ctime(status['updated'])}" if is_latest else ""))
    say(counts_line(counts))
    for concern in activity.concerns if is_running else ():
        say(f"  {concern}")
    for note in running:
        say(f"  running: {note.arm} {note.run_id} ({note.text})")
    for line in errors:
        say(f"  {line}")
    for note in activity.failed_evaluations if is_latest else ():
        say(f"  could not be brought up to date: {note.arm} {note.run_id}: {note.text}")
    if record.arms_not_run:
        say(f"Not run yet: {', '.join(record.arms_not_run)}.")
    if state == "stopped":
        say("The sweep's own command resumes it.")


def _ended_runs(folder: Folder, record: StudyRecord) -> tuple[dict[str, str], list[str]]:
    """The status of each of the study's runs that has a row, and a line on each error.

    The record may be some seconds behind, so a row is read unless the record says that its run went well.
    """
    present = set(folder.run_ids())
    statuses = {}
    errors = []
    for entry in record.entries:
        if entry.run_id in statuses or entry.run_id not in present:
            continue
        if entry.status in ("done", "pruned"):
            statuses[entry.run_id] = entry.status
            continue
        with suppress(Damaged):  # A damaged run is left to do.
            row = read_row(folder, entry.run_id)
            statuses[entry.run_id] = row["status"]
            if row["error"]:
                errors.append(f"{row['status']}: {entry.labels.arm} {entry.run_id}: {row['error'].splitlines()[0]}")
    return statuses, errors
