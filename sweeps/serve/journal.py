"""The journal: every answer with its sample, its rater and its time, in an SQLite file beside the table of labels.

Answers are only ever added. A later one replaces an earlier one of the same rater on the same sample and column. A
sample is known by the hash of its content, so its file may be moved.
"""

import json
import re
import secrets
import sqlite3
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from cbmcore.config.errors import UserError
from cbmcore.data.tables.description import CONCEPT
from sweeps.serve.questions import LABEL

FORMAT_VERSION = 2
UNNAMED_RATER = "(unnamed)"
"""Who gave the answers of format 1, which had no names."""
_SCHEMA = f"""
BEGIN;
CREATE TABLE answers (
    number INTEGER PRIMARY KEY, sample TEXT NOT NULL, rater TEXT NOT NULL, question TEXT NOT NULL, value TEXT,
    time TEXT NOT NULL, token TEXT NOT NULL UNIQUE
);
CREATE TABLE visits (rater TEXT, sample TEXT, opened REAL NOT NULL, UNIQUE (rater, sample));
CREATE TABLE images (place TEXT PRIMARY KEY, sample TEXT NOT NULL);
CREATE TABLE tables (hash TEXT PRIMARY KEY, last_answer INTEGER NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

Sheet = dict[str, str]
"""One rater's answers on one sample, by column."""
Sheets = dict[str, dict[str, Sheet]]
"""By sample, and then by rater."""


@dataclass(frozen=True)
class Answer:
    """What one rater says in one column of one sample. A value of None takes the earlier answer back."""

    sample: str
    rater: str
    column: str
    value: str | None
    token: str = field(default_factory=secrets.token_hex)
    """An answer that is sent twice has the same token, and is saved once."""
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))


class Journal:
    """The answers behind one table of labels. Only one process can have it open."""

    def __init__(self, labels: Path) -> None:
        self.path = labels.with_suffix(".answers.sqlite")
        earlier_answers = _read_format_1(labels.with_suffix(".answers.jsonl"))
        self._database = _open(self.path)
        self.sheets = self.sheets_after(self.last_answer)
        """A sample's entry is replaced and never changed, so a shallow copy is a snapshot."""
        self.add(earlier_answers)

    @staticmethod
    def exists(labels: Path) -> bool:
        return any(labels.with_suffix(suffix).exists() for suffix in (".answers.sqlite", ".answers.jsonl"))

    @property
    def last_answer(self) -> int:
        """The number of the newest answer, or 0."""
        return self._database.execute("SELECT coalesce(max(number), 0) FROM answers").fetchone()[0]

    def add(self, answers: Iterable[Answer]) -> None:
        """Save answers. They are on disk when this returns."""
        insert = "INSERT OR IGNORE INTO answers (sample, rater, question, value, time, token) VALUES (?, ?, ?, ?, ?, ?)"
        new_answers = []
        with self._database:
            for answer in answers:
                values = (answer.sample, answer.rater, answer.column, answer.value, answer.time, answer.token)
                if self._database.execute(insert, values).rowcount:
                    new_answers.append(answer)
        for answer in new_answers:
            _note(self.sheets, answer.sample, answer.rater, answer.column, answer.value)

    def sheets_after(self, last_answer: int) -> Sheets:
        """Return the answers as they stood when the one of that number had been given."""
        sheets: Sheets = {}
        query = "SELECT sample, rater, question, value FROM answers WHERE number <= ? ORDER BY number"
        for row in self._database.execute(query, (last_answer,)):
            _note(sheets, *row)
        return sheets

    def samples_answered_since(self, last_answer: int) -> set[str]:
        rows = self._database.execute("SELECT sample FROM answers WHERE number > ?", (last_answer,))
        return {sample for (sample,) in rows}

    def add_visit(self, rater: str, sample: str) -> None:
        upsert = (
            "INSERT INTO visits VALUES (?, ?, ?) ON CONFLICT (rater, sample) DO UPDATE SET opened = excluded.opened"
        )
        with self._database:
            self._database.execute(upsert, (rater, sample, time.time()))

    def visits(self) -> list[tuple[str, str, float]]:
        """Return each rater's samples in the order in which they were first opened, with the time of the last."""
        return self._database.execute("SELECT rater, sample, opened FROM visits ORDER BY rowid").fetchall()

    def images(self) -> dict[str, str]:
        """Return the sample that each path in the table stood for when it was written."""
        return dict(self._database.execute("SELECT place, sample FROM images"))

    def tables(self) -> dict[str, int]:
        """Return the hash of the table as it was last written, with the number of the last answer in it.

        After a kill during a write there are two, of which the file is one.
        """
        return dict(self._database.execute("SELECT hash, last_answer FROM tables"))

    def begin_table(self, table_hash: str, last_answer: int, images: Mapping[str, str]) -> None:
        with self._database:
            self._database.execute("INSERT OR REPLACE INTO tables VALUES (?, ?)", (table_hash, last_answer))
            self._database.executemany("INSERT OR REPLACE INTO images VALUES (?, ?)", images.items())

    def end_table(self, table_hash: str) -> None:
        with self._database:
            self._database.execute("DELETE FROM tables WHERE hash != ?", (table_hash,))

    def close(self) -> None:
        self._database.close()


def _note(sheets: Sheets, sample: str, rater: str, column: str, value: str | None) -> None:
    by_rater = sheets.get(sample, {})
    sheet = dict(by_rater.get(rater, {}))
    if value is None:
        sheet.pop(column, None)
    else:
        sheet[column] = value
    sheets[sample] = by_rater | {rater: sheet}


def _open(path: Path) -> sqlite3.Connection:
    """Open the file with a lock that lasts until it is closed, or its process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        database = sqlite3.connect(path, timeout=0, check_same_thread=False)
        database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise UserError(f"Another server has {path} open. Use its page, or give another --labels.") from None
        raise UserError(f"{path} can't be opened: {error}. Give another --labels.") from None
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if not database.execute("SELECT name FROM sqlite_master").fetchall():
        database.executescript(_SCHEMA)
    elif version != FORMAT_VERSION:
        database.close()
        raise _unknown_format(path, is_newer=version > FORMAT_VERSION)
    return database


def _read_format_1(path: Path) -> list[Answer]:
    """Read a header line, and then one JSON object for each answer. All get the file's time."""
    if not path.exists():
        return []
    header, *lines = path.read_bytes().split(b"\n")
    if not re.fullmatch(rb'\{"cbmsweep_answers": 1\}\r?', header):
        raise _unknown_format(path, is_newer=False)
    written = datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="milliseconds")
    answers = []
    for number, line in enumerate(lines):
        try:
            entry = json.loads(line)
        except ValueError:  # A kill may have cut a line short.
            continue
        column = LABEL if entry["concept"] is None else CONCEPT + entry["concept"]
        token = f"line {number} on {entry['sample']}"
        answers.append(Answer(entry["sample"], UNNAMED_RATER, column, entry["value"], token, written))
    return answers


def _unknown_format(path: Path, is_newer: bool) -> UserError:
    if is_newer:
        return UserError(f"{path} was written by a newer cbmsweep. Upgrade to continue it.")
    return UserError(f"{path} holds no answers of cbmsweep. Give another --labels.")
