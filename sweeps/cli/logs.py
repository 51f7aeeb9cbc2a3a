"""The `logs` command: what a run printed, and why it failed if it did."""

from cbmcore.config.errors import UserError, unknown
from cbmcore.store.folder import Folder
from cbmcore.store.reading import pending_records, read_records, read_row
from cbmcore.store.record import Labels
from cbmcore.store.schema import log_file, table_file
from sweeps.engine.display import say, show_table


def show_logs(location: str, start_of_id: str | None) -> None:
    """Print one run's log or, without an id, list the runs that have one."""
    top = Folder(location)
    folders = top.stores() or [top]  # A store whose first run is still going has no rows yet.
    if start_of_id is None:
        _list_logs(folders)
        return
    folder_of = {run_id: folder for folder in folders for run_id in {*folder.run_ids(), *_labels(folder)}}
    matches = [run_id for run_id in folder_of if run_id.startswith(start_of_id)]
    if not folder_of:
        raise UserError(f"No sweep has run in {top}. Give the folder that --out named.")
    if not matches:
        raise unknown("run", start_of_id, folder_of)
    if len(matches) > 1:
        raise UserError(f"{len(matches)} run ids start with '{start_of_id}'. Give more of the id.")

    (run_id,) = matches
    folder = folder_of[run_id]
    if folder.exists(log_file(run_id)):
        print(folder.read(log_file(run_id)).decode(errors="replace").rstrip("\n"))
    else:
        say(f"The run {run_id} has printed nothing.")
    row = read_row(folder, run_id) if folder.exists(table_file("runs", run_id)) else {}
    if row.get("error"):
        say(f"\nIt {row['status']}: {row['error']}")


def _labels(folder: Folder) -> dict[str, Labels]:
    records = [*read_records(folder), *pending_records(folder)]
    return {entry.run_id: entry.labels for record in records for entry in record.entries}


def _list_logs(folders: list[Folder]) -> None:
    rows = []
    for folder in folders:
        sizes = {info.base_name.removesuffix(".log"): info.size for info in folder.listing("logs")}
        for run_id, labels in _labels(folder).items():
            if run_id in sizes:
                rows.append((run_id, labels.study, labels.arm, labels.role, labels.seed, f"{sizes[run_id]:,}"))
    if rows:
        show_table(["run", "study", "arm", "role", "seed", "bytes"], rows)
    say("Add --run ID to read one." if rows else "No run has printed anything.")
