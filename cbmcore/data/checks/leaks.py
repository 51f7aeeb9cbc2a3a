"""Finding a concept or a feature that is the target under another name, which makes a study's results void."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from cbmcore.config.errors import UserError, some
from cbmcore.data.dataset import Dataset, Variable
from cbmcore.data.inputs import Vectors, inputs_of_type
from cbmcore.runtime.arrays import Array

_SCREENED_ROWS = 1000
_LEAST_ROWS = 20
_LEAST_ROWS_A_VALUE = 10


def equals_target(variable: Variable, values: Array, target: Variable, labels: Array) -> bool:
    """Whether the variable and the target determine each other, on the rows where the variable is known."""
    step = len(values) // _SCREENED_ROWS + 1
    if step > 1 and _differ(variable, values[::step], target, labels[::step]):
        return False
    known = ~np.isnan(values)
    distinct = len(np.unique(labels[known]))
    # On a few rows, or with a class a row, anything that differs from row to row would pass.
    is_telling = known.sum() >= _LEAST_ROWS and (
        distinct <= known.sum() / 2 or variable.kind == target.kind == "continuous"
    )
    return bool(distinct > 1 and is_telling) and not _differ(variable, values, target, labels)


def _differ(variable: Variable, values: Array, target: Variable, labels: Array) -> bool:
    known = ~np.isnan(values)
    values = values[known]
    labels = labels[known]
    if len(values) < 2:
        return False
    if variable.kind == target.kind == "continuous" and values.std() > 0 and labels.std() > 0:
        return abs(np.corrcoef(values, labels)[0, 1]) <= 0.9999
    pairs = len(np.unique(values.astype(float) + 1j * labels))
    return not pairs == len(np.unique(values)) == len(np.unique(labels))


def decides_class(values: Array, labels: Array) -> bool:
    """Whether most rows have a value, many rows share each, and all rows with one value have one class."""
    for step in (len(values) // _SCREENED_ROWS + 1, 1):
        known = ~np.isnan(values[::step])
        some_values = values[::step][known]
        some_labels = labels[::step][known]
        distinct = len(np.unique(some_values))
        if len(np.unique(some_values.astype(float) + 1j * some_labels)) > distinct or distinct > known.sum() / 2:
            return False
    is_telling = known.mean() >= 0.5 and known.sum() >= max(_LEAST_ROWS, _LEAST_ROWS_A_VALUE * distinct)
    return bool(is_telling) and len(np.unique(some_labels)) > 1


def _columns(dataset: Dataset) -> Iterator[tuple[str, Variable, Array]]:
    """Yield the role, the variable and the values of each concept and feature."""
    for concept, values in zip(dataset.concepts, dataset.concept_values.T, strict=True):
        yield "concept", concept, values
    for _, vectors in inputs_of_type(dataset.inputs, Vectors):
        for place, values in enumerate(vectors.values.T):
            name = vectors.names[place] if vectors.names else str(place)
            yield "input", Variable(name, "continuous"), values


def refuse_giveaways(dataset: Dataset) -> None:
    """Refuse any concept or feature that is the target, or a finer division of its classes."""
    found = []
    for role, variable, values in _columns(dataset):
        is_finer = dataset.is_classification and decides_class(values, dataset.labels)
        if is_finer or equals_target(variable, values, dataset.target, dataset.labels):
            known = np.flatnonzero(~np.isnan(values))
            value = _value_name(variable, values[known[0]])
            label = _value_name(dataset.target, dataset.labels[known[0]])
            found.append(
                f"The {role} '{variable.name}' gives the target away in all {len(known):,} rows that have it: for "
                f"example, {value} always goes with {label}."
            )
    if found:
        raise UserError(
            some(found, 20, "\n") + " A model or a correction would only copy it. Leave it out with --set "
            "data.ignore=COLUMN. If it is meant to decide the class, add --set data.giveaways=keep."
        )


def _value_name(variable: Variable, value: float) -> str:
    return repr(variable.values[int(value)]) if variable.values else f"{value:g}"


@lru_cache(maxsize=4)
def void_reasons(dataset: Dataset) -> tuple[str, ...]:
    """Return what makes every result on this data meaningless, each as a sentence with its fix."""
    harms = {"concept": "correcting it gives the answer away", "input": "a model only copies it"}
    reasons = [
        f"The {role} '{variable.name}' equals the target, so {harms[role]}. Leave it out."
        for role, variable, values in _columns(dataset)
        if equals_target(variable, values, dataset.target, dataset.labels)
    ]
    if len(reasons) > 3:
        reasons = [*reasons[:3], f"{len(reasons) - 3} more columns equal the target."]
    return tuple(reasons)
