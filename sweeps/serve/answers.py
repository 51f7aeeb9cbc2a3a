"""Keeping what a person says: at once in a journal, and from there in a table to train on.

The journal `LABELS.answers.jsonl` has a header line and then one line an answer. A later line replaces an earlier one
on the same sample and concept. A sample is known by the hash of its content.
"""

import json
import re
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from cbmcore.config.errors import UserError
from cbmcore.data.tables.description import CONCEPT
from cbmcore.data.words import fold
from cbmcore.store.output import Output
from cbmcore.store.spreadsheets import defused

FORMAT_VERSION = 1
LABEL = "label"
CANT_TELL = ""


@dataclass
class SampleAnswers:
    """What a person has said of one sample."""

    concepts: dict[str, str] = field(default_factory=dict)
    """By name: a value, or `CANT_TELL`."""
    label: str | None = None

    def note(self, concept: str | None, value: str | None) -> None:
        """Without a concept, the value is the class. Without a value, the answer is taken back."""
        if concept is None:
            self.label = value
        elif value is None:
            self.concepts.pop(concept, None)
        else:
            self.concepts[concept] = value

    @property
    def corrections(self) -> dict[str, str]:
        return {name: value for name, value in self.concepts.items() if value != CANT_TELL}


class Answers:
    """The answers on the rows of one table. `rows` has each sample's columns, and `keys` its hash.

    `headers` has the header of each concept whose column isn't called by its name.
    """

    def __init__(
        self, path: Path, rows: pd.DataFrame, keys: list[str], output: Output, headers: dict[str, str] | None = None
    ) -> None:
        self._headers = {fold(name): header for name, header in (headers or {}).items()}
        self.path = path
        self._rows = rows
        self._keys = keys
        self._output = output
        self._journal = path.with_suffix(".answers.jsonl")
        self.said: dict[str, SampleAnswers] = defaultdict(SampleAnswers)
        self.latest: str | None = None
        self.problem = ""
        """Why the table can't be written just now. The journal has every answer all the same."""
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1)
        self._is_stale = False
        output.check(path)
        self._read_journal()
        self._write_soon()

    def _read_journal(self) -> None:
        if not self._journal.exists():
            self._output.write_file(self._journal, b'{"cbmsweep_answers": %d}\n' % FORMAT_VERSION)
        header, *lines = self._journal.read_bytes().split(b"\n")
        version = re.fullmatch(rb'\{"cbmsweep_answers": (\d+)\}\r?', header)
        if not version:
            raise UserError(f"{self._journal} holds no answers of cbmsweep. Give another --labels.")
        if int(version[1]) > FORMAT_VERSION:
            raise UserError(f"{self._journal} was written by a newer cbmsweep. Upgrade to continue it.")
        for line in lines:
            with suppress(ValueError):  # A kill may have cut a line short.
                self._note(**json.loads(line))
        unknown_names = self.said.keys() - set(self._keys)
        if unknown_names:
            raise UserError(
                f"{self._journal} has answers on {len(unknown_names):,} sample(s) that this data lacks, and "
                f"{self.path.name} would lose them. Give another --labels."
            )

    def _note(self, sample: str, concept: str | None, value: str | None) -> None:
        self.said[sample].note(concept, value)
        self.latest = sample

    def add(self, sample: str, concept: str | None, value: str | None) -> None:
        with self._lock:
            line = json.dumps({"sample": sample, "concept": concept, "value": value})
            self._output.append(self._journal, f"\n{line}".encode())
            self._note(sample, concept, value)
        self._write_soon()

    def _write_soon(self) -> None:
        self._is_stale = True
        self._writer.submit(self._write)

    def _write(self) -> None:
        with self._lock:
            if not self._is_stale:
                return
            self._is_stale = False
            said = deepcopy(self.said)
        try:
            table = self._table(said)
            if len(table) or self.path.exists():
                self._output.write_file(self.path, table.to_csv(index=False, lineterminator="\n").encode())
            self.problem = ""
        except (UserError, OSError) as error:
            self.problem = f"{self.path.name} can't be written: {error} Your answers are safe in {self._journal.name}."

    def _table(self, said: dict[str, SampleAnswers]) -> pd.DataFrame:
        """The rows that have a class, and the columns that have a value."""
        table = self._rows.copy()
        names = {fold(name).removeprefix(CONCEPT): name for name in self._rows}
        for row, key in enumerate(self._keys):
            if key in said:
                cells = said[key].concepts | ({} if said[key].label is None else {LABEL: said[key].label or ""})
                for name, value in cells.items():
                    table.loc[row, names.get(fold(name), name)] = value
        table = table.fillna("")
        table = table[table[LABEL] != ""]
        table = table.loc[:, (table != "").any() | (table.columns == LABEL)]
        return table.map(defused).rename(columns=lambda name: defused(self._headers.get(fold(name), name)))

    def close(self) -> None:
        self._writer.shutdown()
