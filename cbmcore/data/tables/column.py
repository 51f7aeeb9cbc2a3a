"""Deciding what a column of text holds, and refusing to guess when that is unclear."""

import json
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbmcore.config.errors import UserError
from cbmcore.data.dataset import Variable
from cbmcore.data.tables.formats.text_table import Places, TextTable, is_text
from cbmcore.data.words import FALSE, MISSING, NUMBER, TRUE, canonical, truth_value
from cbmcore.runtime.arrays import Array

MAX_CATEGORIES = 200
MAX_CLASSES = 20_000
FEW = 64
"""A column with at most so many different values may hold codes."""


def text_cells(table: TextTable, name: str) -> pa.ChunkedArray:
    """A column as text. A list or a record becomes JSON."""
    cells = table.columns[name]
    if is_text(cells):
        return cells
    try:
        return pa.chunked_array([["" if cell is None else json.dumps(cell) for cell in cells.to_pylist()]], pa.string())
    except TypeError:
        raise UserError(
            f"Column '{name}' holds {cells.type}. If those are the images, add --set 'data.image={name}'. Otherwise "
            f"leave it out: --set 'data.ignore={name}'."
        ) from None


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a table, as text.

    Everything is worked out once for each of its V distinct spellings, and not for each of its N cells.
    """

    name: str
    spellings: pa.Array
    """[V]"""
    codes: Array
    """[N] each cell's spelling."""
    places: Places
    decimal: str = "auto"
    unknown: tuple[str, ...] = MISSING
    exact: bool = False

    @classmethod
    def of(cls, table: TextTable, name: str, decimal: str = "auto") -> Self:
        encoded = pc.dictionary_encode(text_cells(table, name).combine_chunks())
        return cls(name, encoded.dictionary, encoded.indices.to_numpy(), table.places[name], decimal)

    def respelt(self, texts: list[str]) -> Self:
        """Return the column with a new text for each spelling."""
        encoded = pc.dictionary_encode(pa.array(texts, pa.string()))
        return replace(self, spellings=encoded.dictionary, codes=encoded.indices.to_numpy()[self.codes])

    @cached_property
    def texts(self) -> list[str]:
        return self.spellings.to_pylist()

    @cached_property
    def counts(self) -> Array:
        """How many cells have each spelling [V]."""
        return np.bincount(self.codes, minlength=len(self.spellings))

    def error(self, where: Array, problem: str) -> UserError:
        """Return an error that points to the first cell whose spelling is in the mask [V]."""
        row = int(where[self.codes].argmax())
        count = self.counts[where].sum()
        cell = f"{self.places[row]}, column '{self.name}': '{self.spellings[self.codes[row]].as_py()[:60]}'"
        return UserError(f"{cell} {problem}" + (f" ({count:,} rows are like it.)" if count > 1 else ""))

    @cached_property
    def missing(self) -> Array:
        """Which spellings mean unknown [V]."""
        if len(self.spellings) > 4 * MAX_CLASSES:
            words = pa.array(["", *(word.lower() for word in self.unknown)])
            return pc.is_in(pc.utf8_lower(self.spellings), words).to_numpy(zero_copy_only=False)
        unknown = {"", *map(self.key, self.unknown)}
        # A feature has as many spellings as rows. A number can mean unknown only if the user says that one does.
        may_be = ~self._matches(NUMBER) | any(re.match(NUMBER, word) for word in unknown)
        is_missing = np.zeros(len(may_be), bool)
        is_missing[may_be] = [self.key(text) in unknown for text in self.spellings.filter(may_be).to_pylist()]
        return is_missing

    def key(self, text: str) -> str:
        """Return a spelling's key. Spellings with one key are one value."""
        return text if self.exact else canonical(text)

    @cached_property
    def keys(self) -> list[str]:
        return list(map(self.key, self.texts))

    def _matches(self, pattern: str, texts: pa.Array | None = None) -> Array:
        return pc.match_substring_regex(self.spellings if texts is None else texts, pattern).to_numpy(
            zero_copy_only=False
        )

    @cached_property
    def numbers(self) -> Array:
        """[V] float64, NaN where a spelling is not a number or means unknown."""
        text = pc.replace_substring(self.spellings, "−", "-")
        comma = self._matches(r"^[+-]?[\d.]*,\d+([eE][+-]?\d+)?$", text)
        if self.decimal == "auto" and comma.any():
            grouped = self._matches(r"^[+-]?[1-9]\d{0,2},\d{3}$", text)
            if self._matches(r"\.").any() or grouped[comma].all():
                fix = "Save it without thousands marks or, in training, say which: --set data.decimal=comma or point."
                raise self.error(comma, f"may hold a decimal or a thousands comma. {fix}")
        has_comma = self.decimal == "comma" or (self.decimal == "auto" and comma.any())
        mark, grouping = (",", r"\.") if has_comma else (".", ",")
        if self.decimal != "auto":
            is_grouped = self._matches(rf"^[+-]?\d{{1,3}}({grouping}\d{{3}})+([{mark}]\d*)?$", text)
            text = pc.if_else(is_grouped, pc.replace_substring_regex(text, grouping, ""), text)
        text = pc.replace_substring(text, mark, ".")
        is_number = self._matches(NUMBER, text) & ~self.missing
        return pc.if_else(is_number, text, None).cast(pa.float64()).to_numpy(zero_copy_only=False)

    @property
    def holds_numbers(self) -> bool:
        """Whether every known value is a number."""
        return bool((self._matches(NUMBER) | self._matches(r"^[+-]?\d+,\d+$") | self.missing).all())

    @cached_property
    def words(self) -> tuple[list[str], Array]:
        """The sorted keys of the known values, and each spelling's position among them (-1: unknown)."""
        if len(self.spellings) > 4 * MAX_CLASSES:
            raise UserError(
                f"Column '{self.name}' has {len(self.spellings):,} distinct values. {self._advice_to_leave_out}"
            )
        known = {key for key, missing in zip(self.keys, self.missing, strict=True) if not missing}
        words = sorted(known, key=lambda word: (float(word) if re.match(NUMBER, word) else np.inf, word))
        position = {word: i for i, word in enumerate(words)}
        return words, np.array([position.get(key, -1) for key in self.keys])

    @property
    def _advice_to_leave_out(self) -> str:
        return (
            f"If it is an id or free text, leave it out: --set 'data.ignore={self.name}'. If it names each row's "
            f"subject: --set 'data.group={self.name}'."
        )

    @property
    def _advice_to_retype(self) -> str:
        return (
            f"Correct or empty the cell, list it under the column's `unknown` in a description, or give the column's "
            f"type: --set 'data.categorical={self.name}'."
        )

    def kind(self, target: bool = False) -> str:
        """Judge by the values whether the column is binary, categorical or continuous."""
        if self.missing.all():
            raise UserError(f"Column '{self.name}' is empty. Leave it out: --set 'data.ignore={self.name}'.")
        if len(self.spellings) <= FEW and not target and self._is_binary():
            return "binary"
        text = np.isnan(self.numbers) & ~self.missing
        if not text.any():
            whole = (self.numbers[~self.missing] % 1 == 0).all()
            return "categorical" if target and whole else "continuous"
        known = self.counts[~self.missing].sum()
        looks_numeric = self._matches(r"^[-+(−$€£']*\s*\d[\d\s.,'’]*\s*[%$€£)-]?$")
        # Among codes such as 250.0 and V10, text is no slip of the hand.
        has_codes = (
            target and len(self.spellings) <= known / 10 and self.counts[text & ~looks_numeric].sum() > known / 10
        )
        if self.counts[looks_numeric].sum() >= known / 2 and not has_codes:
            raise self.error(text, f"is not a plain number, in a column of numbers. {self._advice_to_retype}")
        return "categorical"

    def _is_binary(self) -> bool:
        """Return whether every value means yes or no. Refuse a column in which only most of them do."""
        words, positions = self.words
        truths = [truth_value(word) for word in words]
        if "0" in words and "-1" in words:
            if set(words) <= {"-1", "0", "1"}:
                raise self.error(
                    positions == words.index("-1"), f"beside 0 may mean no or unknown. {self._advice_to_retype}"
                )
        elif None not in truths:
            return True
        is_letters = all(len(word) == 1 and word.isalpha() for word in words)
        if set(words) & set(TRUE) and set(words) & set(FALSE) and None in truths and not is_letters:
            raise self.error(positions == truths.index(None), f"is neither yes nor no. {self._advice_to_retype}")
        return False

    def read(self, name: str, kind: str, most: int = MAX_CATEGORIES) -> tuple[Variable, Array]:
        """Return the column as a variable, with its values [N]. An unknown value is NaN."""
        if kind == "continuous":
            bad = ~(np.abs(self.numbers) < 1e38) & ~self.missing
            if bad.any():
                raise self.error(bad, "is not a number. Correct the cell.")
            return Variable(name, "continuous"), self.numbers[self.codes]
        words, positions = self.words
        if kind == "binary":
            truths = [truth_value(word) for word in words]
            if None in truths:
                raise self.error(positions == truths.index(None), "is not binary: use 0/1, -1/1, true/false or yes/no.")
            return Variable(name), np.array([*truths, np.nan], np.float32)[positions][self.codes]
        if len(words) > most:
            limit = f"Column '{self.name}' has {len(words):,} categories; the limit is {most:,}."
            raise UserError(f"{limit} {self._advice_to_leave_out}")
        values = np.where(positions < 0, np.nan, positions)[self.codes]
        return Variable(name, "categorical", self._commonest_spellings()), values

    def _commonest_spellings(self) -> tuple[str, ...]:
        """Name each value by its commonest spelling.

        A whole number goes by its key, since one program writes 1 where another writes 1.0.
        """
        words, positions = self.words
        names = {positions[i]: self.texts[i] for i in np.argsort(self.counts, kind="stable")}
        return tuple(word if re.match(NUMBER, word) else names[i] for i, word in enumerate(words))


@dataclass
class Findings:
    """The notes and warnings that are gathered while a table is read."""

    notes: list[str] = field(default_factory=list)
    """What was done, as the user asked or the manual says."""
    warnings: list[str] = field(default_factory=list)
    """What may be right, and only the user can know."""
