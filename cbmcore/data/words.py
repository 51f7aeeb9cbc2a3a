"""How people spell names, yes and no, numbers and unknown values."""

import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-", "–", "—")
TRUE = ("true", "yes", "y", "+")
FALSE = ("false", "no", "n", "-")
HEDGES = {"probably yes": 0.75, "probably no": 0.25}
"""A person's unsure answers to a binary concept, each with the share of a yes that it counts as."""
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def fold(text: str) -> str:
    """Normalise a name or value by removing its letter case and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).replace(": ", ":").replace(" :", ":").casefold()


def canonical(text: str) -> str:
    """Return one spelling for `Robin`, ` robin` and `robin.`, and one for `1`, `1.0` and `+1,00`."""
    text = fold(text).replace("−", "-").removesuffix(".")
    whole = re.fullmatch(r"\+?(-?\d+)([.,]0{1,2})?", text)
    return whole[1] if whole else text


def truth_value(text: str) -> float | None:
    """Return 1 or 0 for the usual spellings of a binary value, a fraction for a hedge, and otherwise None."""
    text = fold(text)
    if re.match(NUMBER, text):
        return {1: 1.0, 0: 0.0, -1: 0.0}.get(float(text))  # type: ignore[call-overload]
    return 1.0 if text in TRUE else 0.0 if text in FALSE else HEDGES.get(text)


def same_value(text: str, values: Sequence[str]) -> str | None:
    """Return the value that is spelt as the text, or else one that means the same."""
    return text if text in values else next((value for value in values if canonical(value) == canonical(text)), None)


def first_match(text: str, patterns: Sequence[str]) -> str | None:
    """Return the same value among a description's patterns, or else the first whose `*` fit it. `**` is a star."""
    fitting = (pattern for pattern in patterns if "*" in pattern and _fits(fold(text), fold(pattern)))
    same = same_value(text, patterns)
    return next(fitting, None) if same is None else same


def _fits(text: str, pattern: str) -> bool:
    return fnmatchcase(text, re.sub(r"[?\[]|\*\*", lambda found: f"[{found[0]}]", pattern))


def listed(names: str) -> list[str]:
    """Split the value of a key such as `data.ignore` at its commas."""
    return [name.strip() for name in names.split(",") if name.strip()]
