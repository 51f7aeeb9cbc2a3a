"""From the values of a variable as one table codes them to the codes of another table, or of a trained model."""

import re

import numpy as np

from cbmcore.config.errors import UserError, some
from cbmcore.data.dataset import Variable
from cbmcore.data.words import NUMBER, same_value, truth_value
from cbmcore.runtime.arrays import Array


def recoded(values: Array, variable: Variable, like: Variable, owner: str) -> Array:
    """Return the values in the codes of `like`. A value that it lacks is refused, in the name of its `owner`."""
    if variable.kind == like.kind != "categorical":
        return values
    is_known = ~np.isnan(values)
    distinct, places = np.unique(values[is_known], return_inverse=True)
    words = [variable.values[int(value)] if variable.values else f"{value:g}" for value in distinct]
    codes = [code_of(word, like) for word in words]
    unknown_names = [word for word, code in zip(words, codes, strict=True) if code is None]
    if unknown_names:
        known = some(like.values, 20) if like.values else "yes and no" if like.kind == "binary" else "numbers"
        raise UserError(
            f"'{variable.name}' has values that {owner} doesn't know: {some(unknown_names)}. It knows {known}."
        )
    converted = np.full(values.shape, np.nan)
    converted[is_known] = np.array(codes, float)[places]
    return converted


def code_of(word: str, variable: Variable) -> float | None:
    """Return the number that stands for a word, or None if the variable has no such value."""
    if variable.kind == "binary":
        return truth_value(word)
    if variable.kind == "continuous":
        return float(word) if re.match(NUMBER, word.strip()) and np.isfinite(float(word)) else None
    match = same_value(word, variable.values)
    return None if match is None else variable.values.index(match)
