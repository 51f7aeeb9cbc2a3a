"""Finding a concept or a feature that is the target under another name, which makes a study's results void."""

from functools import lru_cache

import numpy as np

from cbmcore.base.arrays import Array
from cbmcore.data.dataset import Dataset, Variable
from cbmcore.data.inputs import Vectors

_SCREENED_ROWS, _LEAST_ROWS = 1000, 20


def equals_target(variable: Variable, values: Array, target: Variable, labels: Array) -> bool:
    """Whether each determines the other, on the rows where the variable is known."""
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
    values, labels = values[known], labels[known]
    if len(values) < 2:
        return False
    if variable.kind == target.kind == "continuous" and values.std() > 0 and labels.std() > 0:
        return abs(np.corrcoef(values, labels)[0, 1]) <= 0.9999
    pairs = len(np.unique(values.astype(float) + 1j * labels))
    return not pairs == len(np.unique(values)) == len(np.unique(labels))


@lru_cache(maxsize=4)
def void_reasons(dataset: Dataset) -> tuple[str, ...]:
    """What makes every result on this data meaningless, each as a sentence with its fix."""
    reasons = []
    for concept, values in zip(dataset.concepts, dataset.concept_values.T, strict=True):
        if equals_target(concept, values, dataset.target, dataset.labels):
            reasons.append(
                f"The concept '{concept.name}' equals the target, so correcting it gives the answer away. Leave it out."
            )
    if isinstance(dataset.inputs, Vectors):
        for place, values in enumerate(dataset.inputs.values.T):
            feature = Variable(dataset.inputs.names[place] if dataset.inputs.names else str(place), "continuous")
            if equals_target(feature, values, dataset.target, dataset.labels):
                reasons.append(
                    f"The input '{feature.name}' equals the target, so a model only copies it. Leave it out."
                )
    return tuple(reasons[:3]) + ((f"{len(reasons) - 3} more columns equal the target.",) if len(reasons) > 3 else ())
