"""The `clean` command: the runs that have left their study, and what they take on disk."""

import re
import shlex
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from cbmcore.config.errors import Damaged, NewerFormat, UserError, without_credentials
from cbmcore.store.children import needed_as_parents
from cbmcore.store.folder import Folder
from cbmcore.store.lease import Lease
from cbmcore.store.reading import pending_records, read_records, read_row
from cbmcore.store.record import StudyRecord
from cbmcore.store.rows import Row
from cbmcore.store.schema import RUN_FOLDERS
from sweeps.engine.display import say, show_table

_SHOWN = ("study", "arm", "preset", "role", "seed", "finished")
_RUN_FILE = re.compile(r"([0-9a-f]{16})\.(parquet|safetensors|prune|alive|log)")


@dataclass(frozen=True)
class _Retired:
    """What one store holds of the runs that no study has."""

    folder: Folder
    files: dict[str, dict[str, int]]
    """By run, each file's bytes."""
    rows: dict[str, Row]
    """A run that never finished has none, and neither has one whose deletion was interrupted."""
    refusal: str
    """Why they must stay, if they must."""


def clean(location: str, delete: bool) -> None:
    folders = Folder(location).required_stores()
    with ExitStack() as leases:
        for folder in folders if delete else ():
            leases.enter_context(Lease(folder).held())
        stores = [store for store in map(_retired_runs, folders) if store.files]
        for store in stores:
            _show(store)
        sizes = [sum(files.values()) for store in stores for files in store.files.values()]
        amount = f"{len(sizes)} run(s), {_megabytes(sum(sizes))}"
        refusals = " ".join(s.refusal for s in stores).strip()
        if not sizes:
            say("Every stored run is in its study, or is the parent of one that is.")
        elif not delete:
            command = shlex.join(["cbmsweep", "clean", without_credentials(location), "--delete"])
            say(f"{amount}, have left their study. Nothing was deleted. {refusals or f'To delete them: {command}'}")
        elif refusals:
            raise UserError(f"Nothing was deleted. {refusals}")
        else:
            for store in stores:
                for name in (name for files in store.files.values() for name in files):
                    store.folder.delete(name)
            say(f"Deleted {amount}.")


def _retired_runs(folder: Folder) -> _Retired:
    records = read_records(folder)
    pending = pending_records(folder)
    committed = set(folder.run_ids())
    listed = {entry.run_id for record in (*records, *pending) for entry in record.entries}
    listed |= needed_as_parents(folder)
    files: dict[str, dict[str, int]] = defaultdict(dict)
    for subfolder in RUN_FOLDERS:
        for info in folder.listing(subfolder):
            found = _RUN_FILE.fullmatch(info.base_name)
            if found and found[1] not in listed:
                files[found[1]][f"{subfolder}/{info.base_name}"] = info.size
    rows = {}
    for run_id in committed & files.keys():
        with suppress(Damaged, NewerFormat):  # Such a row can't be judged, so its run stays.
            rows[run_id] = read_row(folder, run_id)
    retired = {run_id: found for run_id, found in files.items() if run_id in rows or run_id not in committed}
    return _Retired(folder, retired, rows, _refusal(records, pending, committed))


def _refusal(records: list[StudyRecord], pending: list[StudyRecord], committed: set[str]) -> str:
    ended = dict.fromkeys(committed, "done")
    unfinished = [*pending, *(record for record in records if record.pending_by_arm(ended))]
    if unfinished:
        return f"The study {unfinished[0].name} is unfinished. Run it to its end, and then clean."
    for record in records:
        if not any(entry.labels.role == "replicate" and entry.status == "done" for entry in record.entries):
            return f"The study {record.name} would be left without a result. Run it until it has one, and then clean."
    return ""


def _show(store: _Retired) -> None:
    say(f"{store.folder}:")
    lines = []
    for run_id, files in store.files.items():
        labels = [str(store.rows[run_id][key]) if run_id in store.rows else "" for key in _SHOWN]
        lines.append((run_id, *labels, _megabytes(sum(files.values()))))
    show_table(["run", *_SHOWN, "size"], sorted(lines, key=lambda line: line[1:]))


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.2f} MB"
