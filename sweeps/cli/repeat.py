"""The `repeat` command: one stored run again, from the store's own copy of its study."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pyarrow import fs

from cbmcore.config.errors import UserError
from cbmcore.config.train import START_FROM
from cbmcore.store.reading import read_records
from cbmcore.swept import Stored, find_run
from sweeps.cli.run import sweep
from sweeps.engine.display import say
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.study import Arm, StudyDescription
from sweeps.engine.planning.study_files import StudyFile, find_study
from sweeps.engine.scheduling.study_copy import STUDY_NAME_FILE, copied_name


def repeat_run(location: str, run_id: str, options: Options, own_code: str | None) -> int:
    """Train a stored run again, as a study of that one run. Return the exit status."""
    stored = find_run(location, run_id)
    row = stored.row
    record = next((record for record in read_records(stored.folder) if record.name == row["study"]), None)
    with TemporaryDirectory(prefix="cbmsweep-copy-") as scratch:
        copy = Path(scratch)
        if record and record.copy and stored.folder.below(record.copy).listing(""):
            source = stored.folder.below(record.copy)
            fs.copy_files(source.root, scratch, source_filesystem=source.files)
        if not own_code and (copy / STUDY_NAME_FILE).exists():
            own_code = str(copy / Path((copy / STUDY_NAME_FILE).read_text()).name)
        path = find_study(own_code).path if own_code else None

        entries = [entry for entry in (record.entries if record else ()) if entry.run_id == row["run_id"]]
        evaluation = {key: value for entry in entries for key, value in entry.config.items() if key.startswith("eval.")}
        config = _with_copied_files(stored.run_config().dotted() | evaluation, copy)
        if row.get("parent"):
            config[START_FROM] = _parent_of(stored)
        objective = tuple(row["objective_name"].split(","))
        study = StudyDescription(f"Run {row['run_id']} again.", [Arm(row["arm"], config)], seeds=1, objective=objective)
        options = options.changed(preset="quick", first_seed=row["seed"], data=options.data or _data_of(stored))
        result = sweep(StudyFile(f"repeat of {row['run_id']}", study, path), options)
    if not result.exit_status and not result.store.has_run(row["run_id"]):
        say("Note: The new run has another id, so its data, its code, a setting or its precision differs.")
    return result.exit_status


def _with_copied_files(config: dict[str, Any], copy: Path) -> dict[str, Any]:
    copies = {key: copy / copied_name(value) for key, value in config.items() if isinstance(value, str)}
    return config | {key: str(file) for key, file in copies.items() if file.exists()}


def _parent_of(stored: Stored) -> str:
    """Return the parent's address: in this store, which may have moved, or else where it was."""
    parent = stored.row["parent"]
    is_here = parent in stored.folder.run_ids()
    location = stored.folder.location if is_here else stored.row[START_FROM].rpartition("#")[0]
    return f"{location}#{parent}"


def _data_of(stored: Stored) -> Path | None:
    path = stored.row["data_path"]
    if path and not Path(path).exists():
        raise UserError(f"The run's data was at {path}, and isn't there. Give your copy of it with --data.")
    return Path(path) if path else None
