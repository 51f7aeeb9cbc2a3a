"""The notes in `OUT/children/`, by which a store knows of other stores whose runs start from its own."""

import json
from contextlib import suppress

from cbmcore.config.digests import digest
from cbmcore.config.errors import ResultsError, without_credentials
from cbmcore.store.folder import Folder
from cbmcore.store.reading import pending_records, read_records
from cbmcore.store.schema import FORMAT_VERSION

_FOLDER = "children"


def note_child(parents_location: str, child: Folder) -> None:
    location = without_credentials(child.location)
    note = json.dumps({"format_version": FORMAT_VERSION, "store": location})
    with suppress(ResultsError):  # A store that can't be written to can't be cleaned from here either.
        Folder(parents_location).write(f"{_FOLDER}/{digest(location)}.json", note.encode())


def needed_as_parents(folder: Folder) -> set[str]:
    """Return the runs that a study starts from, in this store or in another that has left a note here."""
    needed: set[str] = set()
    notes = [json.loads(folder.read(f"{_FOLDER}/{info.base_name}")) for info in folder.listing(_FOLDER)]
    for store in (folder, *(Folder(note["store"]) for note in notes)):
        try:
            records = [*read_records(store), *pending_records(store)]
        except ResultsError as error:
            raise ResultsError(f"Runs in {store} start from runs in {folder}, and it can't be read. {error}") from None
        needed.update(run_id for record in records for run_id in record.parents)
    return needed
