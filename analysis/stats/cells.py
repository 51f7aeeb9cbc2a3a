"""A value over seeds, and what the seeds and the test samples allow us to claim."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from statistics import fmean
from typing import Self

import pandas as pd

from cbmcore.store.uncertainty import Estimate, SampleScores, holm, over_seeds, over_seeds_and_samples

_ROUNDING = 1e-5  # Two float32 percentages can differ by this much and mean the same.


class Absent(StrEnum):
    """Why a cell has no value. It prints as a table shows it."""

    MISSING = "missing"
    NOT_APPLICABLE = "n/a"


@dataclass(frozen=True)
class Cell:
    """One metric of one config over its seeds: a cell of a table."""

    values: dict[str, float]
    """By run id. The runs differ only in their seed."""
    scale: float = 100
    digits: int = 1
    seed_of: Mapping[str, int] = field(default_factory=dict)
    scores_of: Callable[[str], SampleScores | None] = field(default=lambda run_id: None, compare=False)
    """Gives a run's score on each test sample, if those were stored."""
    p_value: float | None = None
    """Set on the best cell of a column: of its not being ahead of every other."""
    bold: bool = False
    shows_count: bool = True
    shows_spread: bool = True
    """Without it, only the mean is printed."""
    shows_interval: bool = False
    """Whether it is printed with its 95% interval, in the place of its spread and count."""
    is_rate: bool = False
    """Whether it lies from 0 to 1, as an accuracy does."""
    most_samples: float = math.inf
    """For a rate that averages over classes: how many samples it is worth, which a rare class holds down."""

    @cached_property
    def ends(self) -> tuple[float, float]:
        """The ends of the mean's 95% interval. They are NaN without the samples' scores."""
        scores = [found for found in map(self.scores_of, self.values) if found is not None]
        if len(scores) < len(self.values):
            return math.nan, math.nan
        estimate = over_seeds_and_samples(scores)
        if self.is_rate:
            low, high = estimate.rate_interval(self.most_samples)
            return low * self.scale, high * self.scale
        return self.mean - estimate.half_width * self.scale, self.mean + estimate.half_width * self.scale

    def interval(self) -> "Interval":
        return Interval(*self.ends, self.digits)

    @cached_property
    def mean(self) -> float:
        return fmean(self.values.values()) * self.scale

    @cached_property
    def sd(self) -> float | None:
        if len(self.values) < 2:
            return None
        mean = self.mean
        return math.sqrt(
            sum((value * self.scale - mean) ** 2 for value in self.values.values()) / (len(self.values) - 1)
        )

    @property
    def plain(self) -> str:
        """The mean alone, as a sentence gives it."""
        return f"{self.mean:z.{self.digits}f}{'%' if self.scale == 100 else ''}"

    def __str__(self) -> str:
        if self.shows_interval:
            mean, low, high = (f"{value:z.{self.digits}f}" for value in (self.mean, *self.ends))
            return mean if math.isnan(self.ends[0]) else f"{mean} ({low}{' to ' if low[0] == '-' else '–'}{high})"
        if not self.shows_spread:
            return f"{self.mean:z.{self.digits}f}"
        spread = "" if self.sd is None else f" ± {self.sd:.{self.digits}f}"
        return f"{self.mean:z.{self.digits}f}{spread}" + (f" ({len(self.values)})" if self.shows_count else "")


class Rounded(float):
    """A number that is printed with a fixed count of decimals, so that 0.60 lines up under 0.64."""

    digits: int

    def __new__(cls, value: float, digits: int) -> Self:
        number = super().__new__(cls, round(value, digits))
        number.digits = digits
        return number


@dataclass(frozen=True)
class Interval:
    """A 95% interval as a table's cell. It prints as nothing if it is unknown."""

    low: float
    high: float
    digits: int = 1

    def __bool__(self) -> bool:
        return not math.isnan(self.low) and not math.isnan(self.high)

    def __str__(self) -> str:
        if not self:
            return ""
        low, high = (f"{end:z.{self.digits}f}" for end in (self.low, self.high))
        return f"{low} or more" if math.isinf(self.high) else f"{low} to {high}"


@dataclass(frozen=True)
class Difference:
    """The mean of the differences between runs of one seed, with its 95% interval."""

    mean: float
    low: float | None
    high: float | None
    run_ids: tuple[str, ...]
    p_value: float | None = None
    """None if no claim can be made: there is one seed, or the interval leaves out the sampling of test samples."""
    bold: bool = False

    @classmethod
    def paired(cls, first: Cell | Absent, second: Cell | Absent) -> "Difference | Absent":
        """Subtract the second cell from the first, seed by seed. If either is absent, so is the result."""
        if isinstance(first, Absent):
            return first
        if isinstance(second, Absent):
            return second
        pairs = _pairs(first, second)
        if not pairs:
            return Absent.MISSING
        ids = tuple(run_id for pair in pairs for run_id in pair)
        by_seeds = over_seeds([first.values[a] - second.values[b] for a, b in pairs])
        mean = first.scale * by_seeds.mean
        if len(pairs) < 2:
            return cls(mean, None, None, ids)
        complete = _with_samples(first, second, pairs)
        half_width = first.scale * (complete or by_seeds).half_width
        return cls(mean, mean - half_width, mean + half_width, ids, complete.p_value if complete else None)

    @property
    def is_of_seeds_alone(self) -> bool:
        return self.low is not None and self.p_value is None

    def __str__(self) -> str:
        interval = "" if self.low is None or self.high is None else f" [{signed(self.low)}, {signed(self.high)}]"
        return f"{signed(self.mean)}{interval}{'*' if self.is_of_seeds_alone else ''} ({len(self.run_ids) // 2})"


def _pairs(first: Cell, second: Cell) -> list[tuple[str, str]]:
    """Pair the ids of the runs that share a seed."""
    by_seed = {second.seed_of[run_id]: run_id for run_id in second.values}
    return [(run_id, by_seed[first.seed_of[run_id]]) for run_id in first.values if first.seed_of[run_id] in by_seed]


def _with_samples(first: Cell, second: Cell, pairs: list[tuple[str, str]]) -> Estimate | None:
    differences = []
    for first_id, second_id in pairs:
        ours = first.scores_of(first_id)
        theirs = second.scores_of(second_id)
        if ours is None or theirs is None or len(ours.scores) != len(theirs.scores):
            return None
        differences.append(SampleScores(ours.scores - theirs.scores, ours.groups))
    estimate = over_seeds_and_samples(differences)
    samples = min(estimate.groups, first.most_samples)
    return replace(estimate, least_variance=1 / samples**2) if first.is_rate else estimate


def lead_p_value(first: Cell, second: Cell) -> float | None:
    """Return the p-value of the first cell's runs being no better than the second's on other test samples.

    It is about these very runs, so their seeds add no uncertainty. It is None without the samples' scores.
    """
    pairs = _pairs(first, second)
    estimate = _with_samples(first, second, pairs) if pairs else None
    if estimate is None:
        return None
    if estimate.mean <= 0:
        return 1.0
    return replace(estimate, seeds=2, spread=0.0, from_samples_alone=0.0).p_value


def mark_winner(column: Sequence[object], higher_is_better: bool = True) -> list[object]:
    """Give the best cell the p-value of its weakest lead. `with_bold` then decides.

    A two-sided test against every rival also pays for having picked the best of them.
    """
    sign = 1 if higher_is_better else -1
    cells = sorted((cell for cell in column if isinstance(cell, Cell)), key=lambda cell: -sign * cell.mean)
    if len(cells) < 2:
        return list(column)
    p_value = 0.0
    for rival in cells[1:]:
        lead = Difference.paired(cells[0], rival)
        if isinstance(lead, Absent) or lead.p_value is None:
            return list(column)
        p_value = max(p_value, lead.p_value if sign * lead.mean > 0 else 1.0)
        if p_value > 0.05:
            break
    return [replace(cells[0], p_value=p_value) if cell is cells[0] else cell for cell in column]


def with_bold(cells: pd.DataFrame) -> pd.DataFrame:
    """Bold the winners and the differences that stand, by Holm's method over all the claims of one table."""
    flat = cells.to_numpy(object).flatten()
    claims = [i for i, value in enumerate(flat) if isinstance(value, Cell | Difference) and value.p_value is not None]
    for i, stands in zip(claims, holm([flat[i].p_value for i in claims]), strict=True):
        flat[i] = replace(flat[i], bold=stands)
    return pd.DataFrame(flat.reshape(cells.shape), columns=cells.columns, dtype=object)


def signed(value: float) -> str:
    """Format a difference to one decimal, or to as many as show which side of 0 it is on."""
    digits = math.ceil(-math.log10(abs(value))) if _ROUNDING < abs(value) < 0.05 else 1
    return f"{value:+z.{digits}f}"
