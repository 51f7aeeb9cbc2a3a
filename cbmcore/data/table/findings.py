"""What the reader merged, dropped or reinterpreted. Each kind is said once, with its cases and how to say otherwise."""

from collections import defaultdict
from enum import Enum

from cbmcore.base.errors import some

_IN_A_DESCRIPTION = "under the column in a description, which `cbmsweep describe --write FILE.yaml` drafts."


class Guess(Enum):
    """A kind of guess that the reader makes: what it did, and how to tell it otherwise."""

    MERGED = "Spellings were merged", "To keep them apart, put `exact: true`"
    SAME_NUMBER = "Spellings were read as one number", "If they are codes, put `kind: categorical`"
    FEW_NUMBERS = "The target was read as an amount", "If it holds classes, put `kind: categorical`"
    UNKNOWN = "Cells were taken for unknown", "If they are values, put `unknown: []`"
    NOT_UNKNOWN = "Cells that may mean unknown were read as values", "If they mean that, list them in `unknown: [...]`"
    SIGNS = "+ and - were read as yes and no", "If - means unknown, put `unknown: ['-']`"
    BLANK = "Blank cells were taken for unknown, which leaves a constant", "If a blank means no, put `blank: 0`"
    LISTS = "Lists were split into one binary concept a value", "To keep them whole, put `kind: categorical`"
    TICKED_TARGET = "Blank cells of the target were taken for the class 0", "To drop those rows, put `other: drop`"


class Findings:
    """The notes and warnings that are gathered while a table is read."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        """Of what the user asked for."""
        self._warnings: list[str] = []
        self._guesses: dict[Guess, list[str]] = defaultdict(list)

    def guessed(self, guess: Guess, case: str) -> None:
        self._guesses[guess].append(case)

    def warn(self, text: str) -> None:
        self._warnings.append(text)

    @property
    def warnings(self) -> tuple[str, ...]:
        lines = []
        for guess, cases in self._guesses.items():
            done, otherwise = guess.value
            lines.append(f"{done}: {some(cases, 10)}. {otherwise} {_IN_A_DESCRIPTION}")
        return (*lines, *self._warnings)
