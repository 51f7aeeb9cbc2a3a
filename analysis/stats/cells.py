"""A figure over seeds, and what the seeds allow us to claim."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import numpy as np

SPREAD = "Cells are the mean ± sample standard deviation over seeds, with (n)."
MISSING, NOT_APPLICABLE = "missing", "n/a"
_ROUNDING = 1e-5  # Two float32 percentages can differ by this much and mean the same.


@dataclass(frozen=True)
class Cell:
    values: dict[str, float]
    """By run id. The runs differ only in their seed."""
    scale: float = 100
    digits: int = 1
    bold: bool = False

    @property
    def mean(self) -> float:
        return fmean(self.values.values()) * self.scale

    @property
    def sd(self) -> float | None:
        if len(self.values) < 2:
            return None
        mean = self.mean
        return math.sqrt(
            sum((value * self.scale - mean) ** 2 for value in self.values.values()) / (len(self.values) - 1)
        )

    def __str__(self) -> str:
        spread = "" if self.sd is None else f" ± {self.sd:.{self.digits}f}"
        return f"{self.mean:z.{self.digits}f}{spread} ({len(self.values)})"


class Rounded(float):
    """Shown with all its digits, so that a column lines up: 0.60 under 0.64."""

    digits: int

    def __new__(cls, value: float, digits: int) -> Self:
        number = super().__new__(cls, round(value, digits))
        number.digits = digits
        return number


def mark_winner(column: Sequence[object], higher_is_better: bool = True) -> list[object]:
    """Bold the best cell only if Welch's t-test puts it ahead of every other at the 5% level."""
    from scipy.special import stdtr

    def beats(best: Cell, other: Cell) -> bool:
        if best.sd is None or other.sd is None or math.isclose(best.mean, other.mean):
            return False
        first, second = best.sd**2 / len(best.values), other.sd**2 / len(other.values)
        if first + second < 1e-20:
            return True
        freedom = (first + second) ** 2 / (first**2 / (len(best.values) - 1) + second**2 / (len(other.values) - 1))
        return 2 * stdtr(freedom, -abs(best.mean - other.mean) / math.sqrt(first + second)) < 0.05

    cells = [cell for cell in column if isinstance(cell, Cell)]
    if len(cells) < 2:
        return list(column)
    best = (max if higher_is_better else min)(cells, key=lambda cell: cell.mean)
    wins = all(beats(best, other) for other in cells if other is not best)
    return [replace(best, bold=True) if wins and cell is best else cell for cell in column]


@dataclass(frozen=True)
class Difference:
    """The mean of seed-by-seed differences, with its 95% t interval."""

    mean: float
    low: float | None
    high: float | None
    run_ids: tuple[str, ...]

    @classmethod
    def paired(cls, first: Cell, second: Cell, seed_of: dict[str, int]) -> "Difference | str":
        from scipy.special import stdtrit

        by_seed = {seed_of[run_id]: run_id for run_id in second.values}
        pairs = [(run_id, by_seed[seed_of[run_id]]) for run_id in first.values if seed_of[run_id] in by_seed]
        if not pairs:
            return MISSING
        gaps = first.scale * np.array([first.values[a] - second.values[b] for a, b in pairs])
        ids = tuple(run_id for pair in pairs for run_id in pair)
        if len(gaps) < 2:
            return cls(gaps.mean(), None, None, ids)
        reach = stdtrit(len(gaps) - 1, 0.975) * gaps.std(ddof=1) / math.sqrt(len(gaps))
        return cls(gaps.mean(), gaps.mean() - reach, gaps.mean() + reach, ids)

    @property
    def bold(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > _ROUNDING or self.high < -_ROUNDING)

    def __str__(self) -> str:
        interval = "" if self.low is None or self.high is None else f" [{_signed(self.low)}, {_signed(self.high)}]"
        return f"{_signed(self.mean)}{interval} ({len(self.run_ids) // 2})"


def _signed(value: float) -> str:
    """To one decimal, or as many as show which side of 0 it is on."""
    digits = math.ceil(-math.log10(abs(value))) if _ROUNDING < abs(value) < 0.05 else 1
    return f"{value:+z.{digits}f}"
