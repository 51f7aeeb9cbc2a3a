"""How people write yes, no and numbers."""

import re

from cbmcore.data.files import fold

TRUE, FALSE = ("true", "yes", "y"), ("false", "no", "n")
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def truth_value(text: str) -> float | None:
    """1 or 0 for the usual spellings of a binary value, else None."""
    text = fold(text)
    if re.match(NUMBER, text):
        return {1: 1.0, 0: 0.0, -1: 0.0}.get(float(text))  # type: ignore[call-overload]
    return 1.0 if text in TRUE else 0.0 if text in FALSE else None
