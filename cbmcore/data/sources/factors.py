"""The Minimal CBM protocol for rendered sets: the label is a lookup of concepts and task nuisances."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cbmcore.data.dataset import TRAIN, Dataset, Variable
from cbmcore.data.images.inputs import ImageArray
from cbmcore.runtime.arrays import Array

Role = Literal["concept", "task nuisance", "unrelated nuisance", "target"]


@dataclass(frozen=True)
class Factor:
    """One property that a rendered image varies in, such as its floor's hue."""

    name: str
    size: int
    role: Role


def lookup_dataset(
    factors: tuple[Factor, ...],
    values: Array,
    seed: int,
    key: str,
    size: int,
    read: Callable[[Array], Iterable[Array]],
) -> Dataset:
    """Filter images whose factor indices are `values` [N, factors].

    All combinations of concepts and task nuisances are shuffled and cut into one equal block per class. An
    image is kept if its own class is the class of its combination.
    """

    def having(*roles: Role) -> list[int]:
        return [j for j, factor in enumerate(factors) if factor.role in roles]

    def variables(columns: list[int]) -> tuple[Variable, ...]:
        chosen = [factors[j] for j in columns]
        return tuple(Variable.numbered(f.name, f.size, f.role != "unrelated nuisance") for f in chosen)

    (target,) = having("target")
    deciding = having("concept", "task nuisance")
    shape = [factors[j].size for j in deciding]
    combinations = int(np.prod(shape))
    table = np.random.default_rng(seed).permutation(combinations) * factors[target].size // combinations
    rows = np.flatnonzero(table[np.ravel_multi_index(tuple(values[:, deciding].T), shape)] == values[:, target])
    concepts = having("concept")
    nuisances = having("task nuisance", "unrelated nuisance")
    return Dataset(
        inputs=ImageArray(key, size, rows, read),
        concepts=variables(concepts),
        concept_values=values[rows][:, concepts],
        target=variables([target])[0],
        labels=values[rows, target],
        split=np.full(len(rows), TRAIN),
        nuisances=variables(nuisances),
        nuisance_values=values[rows][:, nuisances],
    )


def pick_rows(rows: Array, total: int, read: Callable[[int, int], Array], step: int = 4096) -> Iterable[Array]:
    """Stream the wanted rows out of a large file, calling `read(start, stop)` on consecutive blocks."""
    for start in range(0, int(rows[-1]) + 1, step):
        block = read(start, min(start + step, total))
        first, last = np.searchsorted(rows, [start, start + step])
        if last > first:
            yield block[rows[first:last] - start]
