"""Keeping the table of labels up to date with the journal. It has a row for each sample and rater."""

import asyncio
import csv
import io
import sqlite3
import time
from functools import lru_cache
from pathlib import Path

from cbmcore.config.digests import bytes_digest
from cbmcore.config.errors import UserError, some
from cbmcore.exporting.predictor import Predictor
from cbmcore.store.output import Output
from cbmcore.store.spreadsheets import defused
from sweeps.engine.display import say
from sweeps.serve.journal import Journal, Sheet, Sheets
from sweeps.serve.pile import RATER, Pile, input_headers
from sweeps.serve.questions import LABEL, Questionnaire
from sweeps.serve.saved_rows import SavedRow, mends, place_of, read_saved_rows

_LEAST_PAUSE = 0.5  # Seconds between two writes.
_PAUSE_FOR_EACH_SECOND = 4  # So that a large table takes at most a fifth of the server's time.
_defused = lru_cache(maxsize=10_000)(defused)


class LabelTable:
    """The CSV file that training reads. It holds the samples that someone has given a class.

    Before each write, whatever has been changed in the file by hand goes into the journal. Its rows of samples that
    aren't in the pile stay.
    """

    def __init__(
        self, path: Path, model: Predictor, questionnaire: Questionnaire, pile: Pile, journal: Journal
    ) -> None:
        self.path = path
        self.problem = ""
        """Why the table can't be written just now. The journal has every answer all the same."""
        self._model = model
        self._questionnaire = questionnaire
        self._pile = pile
        self._journal = journal
        self._places = {key: place_of(pile.sample(key), path.parent) for key in pile.keys}
        self._known_images = journal.images()
        self._other_rows: dict[str, dict[str, SavedRow]] = {}
        self._hash_on_disk = ""
        self._last_written = -1
        self._take_in_the_file()

    def _hash_of_the_file(self) -> str:
        return bytes_digest(self.path.read_bytes()) if self.path.exists() else ""

    def _take_in_the_file(self) -> None:
        file_hash = self._hash_of_the_file()
        if file_hash and file_hash != self._hash_on_disk:
            rows = read_saved_rows(self.path, self._model, self._questionnaire, self._known_images)
            self._keep_other_rows(rows)
            if file_hash not in self._journal.tables():
                self._take_in_mends(rows)
                self._journal.begin_table(file_hash, self._journal.last_answer, {})
        self._hash_on_disk = file_hash

    def _keep_other_rows(self, rows: list[SavedRow]) -> None:
        places = set(self._places.values()) - {""}
        others = [row for row in rows if row.key not in self._pile]
        replaced = {row.place for row in others} & places
        if replaced:
            say(f"Note: {len(replaced):,} image(s) have changed, so their answers no longer count: {some(replaced)}.")
        self._other_rows = {}
        for row in others:
            if row.place not in replaced:
                self._other_rows.setdefault(row.key, {})[row.rater] = row
        if self._other_rows:
            say(f"Note: {self.path.name} keeps its {len(self._other_rows):,} sample(s) that this data lacks.")

    def _take_in_mends(self, rows: list[SavedRow]) -> None:
        written = [self._journal.sheets_after(last_answer) for last_answer in self._journal.tables().values()]
        # A file that lacks a row may be an old copy from a spreadsheet, whose empty cells were never emptied.
        may_erase = any(self._has_every_row(rows, sheets) for sheets in written)
        answers = list(mends(rows, self._pile, written or [self._journal.sheets], may_erase))
        self._journal.add(answers)
        if answers:
            say(f"Note: {len(answers):,} cell(s) of {self.path.name} were new to its journal, and are kept.")

    def _has_every_row(self, rows: list[SavedRow], sheets: Sheets) -> bool:
        present = {(row.key, row.rater) for row in rows}
        keys = (key for key in sheets if key in self._pile)
        written = {(key, rater) for key in keys for rater, sheet in sheets[key].items() if sheet.get(LABEL)}
        return written <= present

    async def keep_up_to_date(self) -> None:
        """Write the table soon after each new answer, until this is cancelled."""
        while True:
            started = time.monotonic()
            await self.write()
            await asyncio.sleep(max(_LEAST_PAUSE, _PAUSE_FOR_EACH_SECOND * (time.monotonic() - started)))

    async def write(self) -> None:
        """Write the table if it lacks an answer. Requests are served in between its rows."""
        if self._last_written == self._journal.last_answer:
            return
        try:
            await self._write()
            self.problem = ""
        except (UserError, OSError, sqlite3.Error) as error:
            self.problem = f"{self.path.name} can't be written: {error} Answers are safe in {self._journal.path.name}."

    async def _write(self) -> None:
        self._take_in_the_file()
        last_answer = self._journal.last_answer
        sheets = dict(self._journal.sheets)
        rows = []
        images = {}
        for key in (*self._other_rows, *self._pile.keys):
            own_rows = self._rows_of(key, sheets)
            if any(row.get(LABEL) for row in own_rows):
                rows += own_rows
                place = self._places.get(key)
                if place and self._known_images.get(place) != key:
                    images[place] = key
                await asyncio.sleep(0)
        content = await self._as_csv(rows)
        if self._hash_of_the_file() != self._hash_on_disk:  # It was edited meanwhile. The next write takes that in.
            return
        if rows or self.path.exists():
            table_hash = bytes_digest(content)
            self._journal.begin_table(table_hash, last_answer, images)
            self._known_images |= images
            Output(overwrite=True).write_file(self.path, content)
            self._journal.end_table(table_hash)
            self._hash_on_disk = table_hash
        self._last_written = last_answer

    def _rows_of(self, key: str, sheets: Sheets) -> list[Sheet]:
        """Return a sample's rows without their empty cells. A rater who has given no class or concept has none."""
        saved = self._other_rows.get(key, {})
        own = {rater: row.cells for rater, row in saved.items()} or self._pile.own_sheets(key)
        answered = sheets.get(key, {})
        if not own and not answered:
            return []
        shared = next(iter(saved.values())).inputs if saved else self._pile.cells(key)
        rows = []
        for rater in own | answered:
            cells = shared | own.get(rater, {}) | answered.get(rater, {}) | {RATER: rater}
            row = {column: cell for column, cell in cells.items() if cell}
            if not self._questionnaire.by_column.keys().isdisjoint(row):
                rows.append(row)
        return rows

    async def _as_csv(self, rows: list[Sheet]) -> bytes:
        required = [*input_headers(self._model), RATER, LABEL]
        filled = dict.fromkeys(required)
        for row in rows:
            filled |= dict.fromkeys(row)
            await asyncio.sleep(0)
        concepts = [question.column for question in self._questionnaire.concepts if question.column in filled]
        ours = dict.fromkeys([*required, *concepts])
        columns = [*(column for column in filled if column not in ours), *ours]

        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(map(defused, columns))
        for row in rows:
            writer.writerow([_defused(row.get(column, "")) for column in columns])
            await asyncio.sleep(0)
        return text.getvalue().encode()
