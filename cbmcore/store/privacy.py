"""Keeping a user's paths and file names out of what they send to others: a report or an export."""

import re
from typing import Any

# Unicode's marks around quoted text. They have no width.
_START = "\u2068"
_END = "\u2069"
_LOCATION = r"(?:hf:)?(?:\w+://|/|~/|[A-Za-z]:\\)"
_QUOTED_PATH = re.compile(rf"""(['"])([\w.]+=)?{_LOCATION}(?:'"'"'|\\.|.)*?\1(?!"'")""")
_BARE_PATH = re.compile(rf"(?<![^\s=(,]){_LOCATION}[^\s,)]+")
PATH = "PATH"


def private(text: object) -> str:
    """Mark the part of a note that names the user's files or rows."""
    return f"{_START}{text}{_END}"


def unmarked(note: str) -> str:
    """Return a note in full, without its privacy marks, for the user's own terminal."""
    return note.replace(_START, "").replace(_END, "")


def is_path(value: object) -> bool:
    return isinstance(value, str) and re.match(_LOCATION, value) is not None


def shareable(value: Any) -> Any:
    """Remove absolute paths and the parts marked private from a text, or from nested lists and dicts of texts."""
    if isinstance(value, dict):
        return {key: shareable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [shareable(inner) for inner in value]
    if not isinstance(value, str):
        return value
    if is_path(value):
        return f"hf:{PATH}" if value.startswith("hf:") else PATH
    text = re.sub(f"{_START}.*?{_END}", "…", value, flags=re.DOTALL)
    return _BARE_PATH.sub(PATH, _QUOTED_PATH.sub(rf"\1\2{PATH}\1", text))
