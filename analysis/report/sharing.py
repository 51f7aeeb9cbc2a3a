"""Taking what is private out of results, before a report is made of them."""

import json
import re
from dataclasses import replace

import pandas as pd

from cbmcore.store.privacy import PATH, shareable, unmarked
from cbmcore.store.results import StoredResults


def for_sharing(results: StoredResults, locations: list[str]) -> StoredResults:
    """The results without absolute paths. Unless they show samples, they also lack the user's file names.

    `locations` are the folders that the results were read from.
    """
    runs = results.runs.copy()
    shown = unmarked if results.shows_samples else str
    for column in (column for column in runs if "." in column or column == "data_path"):
        paths = sorted(value for value in runs[column].dropna().unique() if shareable(value) != value)
        if paths:  # Numbered, so that configs which differ in a file still do.
            names = {path: f"{shareable(path)}{number}" for number, path in enumerate(paths, 1)}
            runs[column] = runs[column].replace(names)
    runs["command"] = "cbmsweep repeat . --run " + runs.run_id
    runs["data_notes"] = runs.data_notes.map(lambda text: json.dumps(shareable(list(map(shown, json.loads(text))))))
    runs["error"] = [_cause(error, status) for error, status in zip(runs.error, runs.status, strict=True)]

    folders = sorted({*locations, *(str(files.folder) for files in results.files.values())}, key=len, reverse=True)

    def without_folders(text: str) -> str:
        for record in results.records.values():
            text = text.replace(record.redo_command, shareable(record.redo_command))
        return shareable(re.sub("|".join(map(re.escape, folders)), PATH, text))

    records = {
        name: replace(record, entries=[replace(entry, config=shareable(entry.config)) for entry in record.entries])
        for name, record in results.records.items()
    }
    problems, notices = (list(map(without_folders, texts)) for texts in (results.problems, results.notices))
    return replace(results, runs=runs, records=records, problems=problems, notices=notices)


def _cause(error: str | None, status: str) -> str | None:
    """Reduce an error to its type, since its message may quote the data and its traceback has paths."""
    if pd.isna(error) or status == "diverged":
        return error
    kind = re.match(r"[\w.]+(?=:)", str(error))
    return f"{kind[0] + '. ' if kind else ''}`cbmsweep status` gives the cause."
