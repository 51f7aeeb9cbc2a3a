"""What it costs to ask an expert for each concept."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from cbmcore.config.digests import file_digest
from cbmcore.config.errors import UserError, unknown
from cbmcore.data.dataset import Variable
from cbmcore.data.words import fold
from cbmcore.runtime.arrays import Array

Costs = tuple[tuple[str, float], ...]
"""By the name of a concept or a group."""


def read_costs(file: str) -> Costs:
    """Read a table with the columns `concept` and `cost`. An empty file name gives no costs."""
    if file and not Path(file).is_file():
        raise UserError(f"eval.costs={file} must be a table with the columns concept and cost.")
    return _read(Path(file), file_digest(Path(file))) if file else ()


@lru_cache(maxsize=8)
def _read(path: Path, content: str) -> Costs:
    from cbmcore.data.tables.column import Column
    from cbmcore.data.tables.formats.parsers import read_table
    from cbmcore.data.tables.formats.text_table import Layout

    table = read_table(path, Layout(["concept", "cost"]))
    names = {fold(name): name for name in table.columns}
    if not {"concept", "cost"} <= names.keys():
        raise UserError(f"{path} needs the columns concept and cost. It has: {', '.join(table.columns)}.")
    concepts, costs = (Column.of(table, names[name]) for name in ("concept", "cost"))
    is_bad = ~(np.isfinite(costs.numbers) & (costs.numbers > 0))
    if is_bad.any():
        raise costs.error(is_bad, "is no positive number.")
    is_empty = np.array(concepts.texts) == ""
    if is_empty.any():
        raise concepts.error(is_empty, "is empty, and each cost needs a concept.")
    keys = [fold(text) for text in concepts.texts]
    is_repeated = (concepts.counts > 1) | np.array([keys.count(key) > 1 for key in keys])
    if is_repeated.any():
        raise concepts.error(is_repeated, "has more than one cost.")
    return tuple(sorted((keys[i], float(costs.numbers[j])) for i, j in zip(concepts.codes, costs.codes, strict=True)))


def cost_of_each(costs: Costs, concepts: tuple[Variable, ...]) -> Array:
    """Return each concept's cost [K]. A group's cost is shared among its concepts, and an unlisted concept costs 1."""
    listed = dict(costs)
    groups = [fold(concept.group) for concept in concepts]
    shares = {group: listed[group] / groups.count(group) for group in groups if group in listed}
    pairs = zip(concepts, groups, strict=True)
    return np.array([listed.get(fold(concept.name), shares.get(group, 1)) for concept, group in pairs], np.float32)


def check_costs(costs: Costs, variables: tuple[Variable, ...]) -> None:
    names = {fold(name) for variable in variables for name in (variable.name, variable.group) if name}
    for name, _ in costs:
        if name not in names:
            raise unknown("concept in eval.costs:", name, names)
