"""The `status` command."""

import time
from contextlib import suppress
from typing import Any

from analysis.store import version_1
from analysis.store.folder import Folder
from analysis.store.record import WAITING, StudyRecord, read_records
from analysis.store.schema import ResultsError
from sweeps.engine.commands.display import counts_line, say
from sweeps.engine.storage.lease import Activity, is_live


def show_status(location: str) -> None:
    top = Folder(location)
    shown = sum(_show_store(folder) for folder in top.stores() or [top])
    if not shown:
        raise ResultsError(f"No sweep has run in {top}. Give the folder that --out named.")


def _show_store(folder: Folder) -> int:
    """Returns how many studies it showed."""
    status, records = folder.status() or {}, read_records(folder)
    for record in records:
        _show_study(folder, record, status)
    old = version_1.last_status(folder)
    if "counts" not in old or old["study"] in {record.name for record in records}:
        return len(records)
    counts = old["counts"] | {"running": 0, WAITING: old["counts"]["left"] + old["counts"]["running"]}
    say(f"{old['study']}: {'stopped' if counts[WAITING] else 'finished'}, last seen {time.ctime(old['updated'])}")
    say(counts_line(counts))
    for run in old["problems"]:
        say(f"  {run['status']}: {run['arm']} {run['run_id']}: {run['error']}")
    return len(records) + 1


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
    statuses, errors = {}, []
    for entry in record.entries:
        if entry.run_id in statuses or entry.run_id not in present:
            continue
        if entry.status in ("done", "pruned"):
            statuses[entry.run_id] = entry.status
            continue
        with suppress(ResultsError):  # A damaged run is left to do.
            (row,) = folder.read_table("runs", entry.run_id).select(["status", "error"]).to_pylist()
            statuses[entry.run_id] = row["status"]
            if row["error"]:
                errors.append(f"{row['status']}: {entry.labels.arm} {entry.run_id}: {row['error'].splitlines()[0]}")
    return statuses, errors
