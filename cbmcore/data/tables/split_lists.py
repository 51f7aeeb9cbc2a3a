"""Reading the files that list each split's row numbers."""

import re
from pathlib import Path

import numpy as np

from cbmcore.config.errors import UserError, some
from cbmcore.data.files import read_text
from cbmcore.data.tables.column import Findings
from cbmcore.data.words import NUMBER, canonical
from cbmcore.runtime.arrays import Array
from cbmcore.store.privacy import private


def row_numbers(path: Path, findings: Findings) -> Array:
    """Read a file of row numbers, one a line below any header. Words may follow in other columns."""
    numbers: list[int] = []
    above = []
    with_words = []
    for place, line in enumerate(read_text(path).splitlines(), 1):
        text = line.strip(' ,;\t|"')
        if not text:
            continue
        number = _row_number(text)
        if number is not None:
            numbers.append(number)
            if re.search(r"[,;|\t].*[^\W\d]", text):
                with_words.append(number)
        elif numbers or re.fullmatch(r"[-\d\s.,;]+", text):
            raise UserError(f"{path}, line {place}: '{line[:40]}' is not one row number.")
        else:
            above.append(f"'{text[:40]}'")
    if not numbers:
        raise UserError(f"{path} lists no row numbers.")
    if len(numbers) > 1 and with_words == numbers[:1]:
        raise UserError(
            f"{path}: the line that starts with {numbers[0]} may be a title or a row number. Delete it, or its words."
        )
    if len(above) > 1:
        findings.warnings.append(
            f"{len(above)} lines were taken for a title and header: {private(f'{some(above)} in {path.name}')}."
        )
    return np.array(numbers)


def _row_number(line: str) -> int | None:
    """Parse `7`, `7,0`, `7,checked` or NumPy's `7.0e+00`. A line with a second number is ambiguous, and gives None."""
    cells = re.split(r"[,;|]", canonical(line.replace("\t", ";")))
    first, *others = (cell.strip(' "') for cell in cells)
    if not re.match(NUMBER, first) or any(re.match(NUMBER, cell) for cell in others):
        return None
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", first):  # The point may be a thousands mark.
        return None
    number = float(first)
    return int(number) if number.is_integer() and abs(number) < 1e15 else None
