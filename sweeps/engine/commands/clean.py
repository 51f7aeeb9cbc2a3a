"""The `clean` command: the runs that have left their study, and what they take on disk."""

import shlex
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress

from analysis.store.folder import Folder, without_credentials
from analysis.store.record import read_records
from analysis.store.schema import TABLES, ResultsError
from analysis.store.standing import Roster
from sweeps.engine.commands.display import say, show_table
from sweeps.engine.storage.lease import Lease

_FOLDERS = (*TABLES, "weights", "checkpoints")  # `runs` is first, so a run is uncommitted before its tables go.
_SHOWN = ("study", "arm", "preset", "role", "seed", "finished")


def clean(location: str, delete: bool) -> None:
    top = Folder(location)
    if not (folders := top.stores()):
        raise ResultsError(f"{top} holds no finished runs. Give the folder that a sweep's --out named.")
    sizes: Counter[tuple[str, str]] = Counter()
    for folder in folders:
        with Lease(folder).held() if delete else nullcontext():
            sizes.update({(str(folder), run_id): size for run_id, size in _clean_store(folder, delete).items()})
    amount = f"{len(sizes)} run(s), {_megabytes(sizes.total())}"
    if not sizes:
        say("Every stored run is in its study.")
    elif delete:
        say(f"Deleted {amount}.")
    else:
        command = shlex.join(["cbmsweep", "clean", without_credentials(location), "--delete"])
        say(f"{amount}, have left their study. Nothing was deleted. To delete them: {command}")


def _clean_store(folder: Folder, delete: bool) -> dict[str, int]:
    """Returns the bytes of each run that has left."""
    roster = Roster(read_records(folder))
    rows = {}
    for run_id in folder.run_ids():
        with suppress(ResultsError):  # A row that is damaged, or too new to read, can't be judged.
            (row,) = folder.read_table("runs", run_id).to_pylist()
            if roster.has_left(row):
                rows[run_id] = row
    files: dict[str, dict[str, int]] = defaultdict(dict)
    for subfolder in _FOLDERS:
        for name, size in folder.sizes(subfolder).items():
            files[name.partition(".")[0]][f"{subfolder}/{name}"] = size
    sizes = {run_id: sum(files[run_id].values()) for run_id in rows}
    if rows:
        say(f"{folder}:")
        lines = [(run_id, *(row[key] for key in _SHOWN), _megabytes(sizes[run_id])) for run_id, row in rows.items()]
        show_table(["run", *_SHOWN, "size"], sorted(lines, key=lambda line: line[1:]))
    if delete:
        for run_id in rows:
            for name in files[run_id]:
                folder.delete(name)
    return sizes


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.2f} MB"
