"""Deciding what a column of text holds, and refusing to guess when that is unclear."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError
from cbmcore.data.dataset import Variable
from cbmcore.data.files import fold
from cbmcore.data.table.words import FALSE, NUMBER, TRUE, truth_value

MAX_CATEGORIES = 200
MAX_CLASSES = 20_000
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-", "–", "—")


@dataclass(frozen=True)
class Column:
    name: str
    cells: pa.ChunkedArray
    lines: Array
    decimal: str

    def error(self, where: Array, problem: str) -> UserError:
        """An error at the first row of the mask."""
        row = int(where.argmax())
        return UserError(f"Row {self.lines[row]}, column '{self.name}': '{self.cells[row].as_py()}' {problem}")

    @cached_property
    def missing(self) -> Array:
        return pc.is_in(pc.utf8_lower(self.cells), pa.array(MISSING)).to_numpy()

    def require_filled(self) -> None:
        if self.missing.any():
            raise self.error(
                self.missing, "is empty, which only a concept or nuisance may be. Fill it or delete the row."
            )

    @cached_property
    def numbers(self) -> Array:
        """float64, NaN where a cell is not a number."""
        text = pc.replace_substring(self.cells, "−", "-")
        comma = pc.match_substring_regex(text, r"^[+-]?[\d.]*,\d+([eE][+-]?\d+)?$").to_numpy()
        if self.decimal == "auto" and comma.any():
            point = pc.match_substring(text, ".").to_numpy()
            grouped = pc.match_substring_regex(text, r"^[+-]?[1-9]\d{0,2},\d{3}$").to_numpy()
            if point.any() or grouped[comma].all():
                raise self.error(
                    comma,
                    "may hold a decimal or a thousands comma. Say which: --set data.decimal=comma or point.",
                )
        mark, grouping = (
            (",", r"\.") if self.decimal == "comma" or (self.decimal == "auto" and comma.any()) else (".", ",")
        )
        if self.decimal != "auto":
            grouped_cells = pc.match_substring_regex(text, rf"^[+-]?\d{{1,3}}({grouping}\d{{3}})+([{mark}]\d*)?$")
            text = pc.if_else(grouped_cells, pc.replace_substring_regex(text, grouping, ""), text)
        text = pc.replace_substring(text, mark, ".") if mark == "," else text
        return pc.if_else(pc.match_substring_regex(text, NUMBER), text, None).cast(pa.float64()).to_numpy()

    @cached_property
    def _words(self) -> tuple[list[str], Array]:
        """The distinct values, sorted and without letter case, and each row's position among them (-1: unknown)."""
        distinct = pc.unique(self.cells)
        if len(distinct) > 4 * MAX_CLASSES:
            raise UserError(f"Column '{self.name}' has {len(distinct):,} distinct values. {self._ignore}")
        folded = [_canonical(text) for text in distinct.to_pylist()]
        words = sorted(set(folded) - set(MISSING), key=lambda w: (float(w), w) if re.match(NUMBER, w) else (np.inf, w))
        position = {word: i for i, word in enumerate(words)}
        return words, np.array([position.get(word, -1) for word in folded])[
            pc.index_in(self.cells, distinct).to_numpy()
        ]

    @property
    def _ignore(self) -> str:
        return f"If it is an id or free text, leave it out: --set 'data.ignore={self.name}'."

    def kind(self, target: bool = False) -> str:
        """Binary, categorical or continuous, judging by the values."""
        if self.missing.all():
            raise UserError(f"Column '{self.name}' is empty. {self._ignore}")
        if pc.count_distinct(self.cells).as_py() <= 64 and not target:
            words, codes = self._words
            truths = [truth_value(word) for word in words]
            if "0" in words and "-1" in words:
                if set(words) <= {"-1", "0", "1"}:
                    raise self.error(codes == words.index("-1"), f"beside 0 may mean no or unknown. {self._retype}")
            elif None not in truths:
                return "binary"
            if set(words) & set(TRUE) and set(words) & set(FALSE):
                raise self.error(codes == truths.index(None), f"is neither yes nor no. {self._retype}")
        text = np.isnan(self.numbers) & ~self.missing
        if not text.any():
            whole = (self.numbers[~self.missing] % 1 == 0).all()
            return "categorical" if target and whole else "continuous"
        looks_numeric = pc.match_substring_regex(self.cells, r"^[-+(−$€£']*\s*\d[\d\s.,'’]*\s*[%$€£)-]?$").to_numpy()
        if looks_numeric.sum() >= (~self.missing).sum() / 2:
            raise self.error(text, f"is not a plain number, in a column of numbers. {self._retype}")
        return "categorical"

    @property
    def _retype(self) -> str:
        return f"Correct or empty the cell, or give the column's type: --set 'data.categorical={self.name}'."

    def read(self, name: str, kind: str, most: int = MAX_CATEGORIES) -> tuple[Variable, Array]:
        """The variable and its values, with NaN for unknown."""
        if kind == "continuous":
            if (bad := ~(np.abs(self.numbers) < 1e38) & ~self.missing).any():
                raise self.error(bad, "is not a number. Correct or empty the cell.")
            return Variable(name, "continuous"), self.numbers
        words, codes = self._words
        if kind == "binary":
            truths = [truth_value(word) for word in words]
            if None in truths:
                raise self.error(codes == truths.index(None), "is not binary: use 0/1, -1/1, true/false or yes/no.")
            return Variable(name), np.array([*truths, np.nan])[codes]
        if len(words) > most:
            raise UserError(
                f"Column '{self.name}' has {len(words):,} categories; the limit is {most:,}. {self._ignore}"
            )
        return Variable(name, "categorical", tuple(words)), np.where(codes < 0, np.nan, codes)


def _canonical(text: str) -> str:
    """One spelling for `Robin`, ` robin` and `robin.`, and for `1`, `1.0` and `+1,00`."""
    text = fold(text).replace("−", "-").removesuffix(".")
    whole = re.fullmatch(r"\+?(-?\d+)([.,]0{1,2})?", text)
    return whole[1] if whole else text
