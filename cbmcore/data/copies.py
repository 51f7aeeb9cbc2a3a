"""Keeping identical inputs in one split. A model that has seen a test input can score on it by memory alone."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from cbmcore.base.arrays import Array
from cbmcore.base.cache import cached_json, digest, file_stamp
from cbmcore.base.errors import UserError
from cbmcore.data.dataset import SPLITS, TEST, VAL, Dataset
from cbmcore.data.inputs import ImageFiles, Inputs, Texts, Vectors, key_of

_LEAST_DISTINCT = 20
_INDEPENDENT = "If the rows are independent all the same, add --set data.group=none."


def with_copies_together(dataset: Dataset, keeps_its_split: bool) -> Dataset:
    """Make identical inputs one subject. Where the given split separates them, leave the later split's copies out."""
    first = first_copies(dataset.inputs)
    is_repeated = np.bincount(first, minlength=len(first))[first] > 1
    if not is_repeated.any():
        return dataset
    distinct = np.count_nonzero(first == np.arange(len(first)))
    if distinct < min(_LEAST_DISTINCT, len(first) / 2):
        raise UserError(
            f"The {len(first):,} rows have only {distinct} different inputs, too few to test on unseen ones. "
            + _INDEPENDENT
        )
    if keeps_its_split:
        earliest = np.full(len(first), TEST)
        np.minimum.at(earliest, first, dataset.split)
        if (is_late := dataset.split > earliest[first]).any():
            dataset = _without_late_copies(dataset, is_late)
            first = first[~is_late]
            is_repeated = np.bincount(first)[first] > 1
        is_cut = not {VAL, TEST} <= set(np.unique(dataset.split))
        if not is_repeated[is_cut | (dataset.split == TEST)].any():
            return dataset
    note = f"{is_repeated.sum():,} rows have the same input as another row. Such rows stay in one split. {_INDEPENDENT}"
    return replace(dataset, groups=same_subjects(first, dataset.groups), has_copies=True).noting(note)


def _without_late_copies(dataset: Dataset, is_late: Array) -> Dataset:
    counts = []
    for split in (VAL, TEST):
        late = is_late[dataset.split == split]
        if len(late) and late.all():
            raise UserError(
                f"Every {SPLITS[split]} row has the same input as a row of an earlier split. {_INDEPENDENT}"
            )
        counts += [f"{late.sum():,} of {len(late):,} {SPLITS[split]} rows"] if late.any() else []
    note = f"{' and '.join(counts)} have the same input as a row of an earlier split, and are left out of the scores."
    return replace(dataset.take(np.flatnonzero(~is_late)), has_copies=True).noting(note)


def same_subjects(first: Array, groups: Array | None) -> Array:
    """Subjects that share an input become one."""
    if groups is None:
        return first
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    size = groups.max() + 1 + first.max() + 1
    links = coo_array((np.ones(len(first), bool), (groups, groups.max() + 1 + first)), (size, size))
    return connected_components(links, directed=False)[1][groups]


def first_copies(inputs: Inputs) -> Array:
    """[N] for each row, the first row with the same input."""
    first = np.arange(len(inputs))
    if isinstance(inputs, Vectors) and inputs.values.size:
        hashes = _row_hashes(inputs.values)
        ordered = np.sort(hashes)
        rows = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
        keys: Iterable[object] = (row.tobytes() for row in np.asarray(inputs.values[rows], np.float32) + 0)
    elif isinstance(inputs, Texts):
        rows, keys = np.arange(len(inputs)), inputs.values
    elif isinstance(inputs, ImageFiles):
        rows = np.flatnonzero(inputs.present())
        keys = _file_keys(inputs.take(rows).paths())
    else:
        return first
    seen: dict[object, int] = {}
    first[rows] = [seen.setdefault(key, row) for key, row in zip(keys, rows.tolist(), strict=True)]
    return first


def _row_hashes(values: Array) -> Array:
    factors = np.random.default_rng(0).integers(2**63, size=values.shape[1], dtype=np.uint64) | 1
    blocks = np.array_split(values, values.size // 2**20 + 1)
    # Adding 0 makes -0.0 the same as 0.0.
    return np.concatenate([(np.ascontiguousarray(block, np.float32) + 0).view(np.uint32) @ factors for block in blocks])


def _file_keys(paths: list[Path]) -> list[str]:
    """Only files of one size can be the same, so the others aren't read."""
    stamps = [file_stamp(path) for path in paths]
    sizes = Counter(size for _, size, _, _ in stamps)

    def keys() -> list[str]:
        pairs = zip(paths, stamps, strict=True)
        return [key_of(path.read_bytes()) if sizes[stamp[1]] > 1 else str(stamp[1]) for path, stamp in pairs]

    return cached_json(f"copies/{digest(stamps)}.json", keys)
