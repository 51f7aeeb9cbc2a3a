"""Putting a table's rows in the order of a column of times."""

import warnings
from contextlib import suppress

import numpy as np

from cbmcore.data.tables.column import Column
from cbmcore.runtime.arrays import Array


def time_ranks(column: Column, date_format: str | None) -> Array:
    """Return [N] each row's rank in time, from numbers or dates. Equal times have one rank."""
    if column.missing.any():
        raise column.error(column.missing, "is empty, and every row needs its time.")
    is_numeric = date_format is None and column.holds_numbers
    readings = [column.numbers] if is_numeric else _as_dates(column.texts, date_format)
    ranks = [np.unique(times, return_inverse=True)[1] for times in readings]
    fix = f"Give the form in a description, as in `time: {{column: {column.name}, format: '%d/%m/%Y'}}`."
    if not ranks:
        raise column.error(
            np.ones(len(column.texts), bool), f"starts a column that isn't all in one form of date. {fix}"
        )
    if (ranks[0] != ranks[-1]).any():
        raise column.error(readings[0] != readings[-1], f"may have its day or its month first. {fix}")
    return ranks[0][column.codes]


def _as_dates(texts: list[str], date_format: str | None) -> list[Array]:
    """Return each way to read all the texts: one for ISO dates, and otherwise with the day first and second."""
    import pandas as pd

    has_month_names = all(any(map(str.isalpha, text)) for text in texts)
    for form in [date_format] if date_format else ["ISO8601", "mixed" if has_month_names else None]:
        readings = []
        for is_day_first in (False, True):
            with suppress(ValueError, UserWarning), warnings.catch_warnings(action="ignore"):
                warnings.filterwarnings("error", "Could not infer format")
                readings.append(pd.to_datetime(texts, dayfirst=is_day_first, format=form, utc=True).asi8)
        if readings:
            return readings
    return []
