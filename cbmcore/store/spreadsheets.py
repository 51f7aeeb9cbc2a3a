"""Keeping a user's text from becoming a formula in a CSV file, in a way that our own reader undoes."""

import re

DEFUSED = r"^'('*[=+\-@\t\r])"
"""The start of a cell that has been given an apostrophe. The group is what it started with before."""
_FORMULA = r"'*[=+\-@\t\r]"
_HARMLESS = r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-]"


def defused(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    Numbers and lone signs stay as they are.
    """
    if isinstance(value, str) and re.match(_FORMULA, value) and not re.fullmatch(_HARMLESS, value):
        return f"'{value}"
    return value
