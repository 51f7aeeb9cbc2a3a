"""Results on their way to the store, as plain data. Training needs these, and no pyarrow."""

from typing import Any, NamedTuple

Row = dict[str, Any]
"""A run's columns in `runs`."""


class Rows(NamedTuple):
    """Some rows of a result table."""

    table: str
    columns: dict[str, Any]
    """A scalar stands for a constant column."""
