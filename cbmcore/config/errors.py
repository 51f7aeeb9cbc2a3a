"""The exceptions that are shown to a user without a traceback."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""


class Unavailable(UserError):
    """A download that failed. It is no fault of a config, and may succeed later."""


class ResultsError(UserError):
    """Results that can't be read or written. The message names the cause and the fix."""


class Damaged(ResultsError):
    """A stored file that is missing or can't be parsed. A read that fails is no damage."""


class NewerFormat(ResultsError):
    """A file that a later release wrote. It must be left alone."""


def unknown(what: str, name: str, valid: Iterable[str]) -> UserError:
    """Build the error for a misspelt name, which suggests the nearest valid one."""
    names = sorted(valid)
    near = get_close_matches(name, names, n=1)
    hint = f"Did you mean '{near[0]}'?" if near else f"Choose from: {some(names, 20)}."
    return UserError(f"Unknown {what} '{name}'. {hint}")


def some(items: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """Join the first few items for a message, and say how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + more


def without_credentials(text: str) -> str:
    """Remove the user name and password from a URI, or from a message that holds one."""
    return re.sub(r"://[^?\s]*@", "://", text)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 run` or `1,200 runs`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
