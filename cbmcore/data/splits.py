"""Cutting splits and folds: seeded and stratified by class, or else in order of time, and never through a subject."""

from dataclasses import replace

import numpy as np

from cbmcore.config.errors import UserError
from cbmcore.data.dataset import SPLITS, TEST, TRAIN, Dataset
from cbmcore.runtime.arrays import Array


def strata(dataset: Dataset) -> Array:
    return dataset.labels if dataset.is_classification else np.zeros(len(dataset), np.int64)


def places(strata: Array, seed: list[int]) -> tuple[Array, Array]:
    """Return for each row a random position within its stratum, and the stratum's size."""
    order = np.lexsort((np.random.default_rng(seed).random(len(strata)), strata))
    sizes = np.bincount(strata)
    place = np.empty(len(strata), np.int64)
    place[order] = np.arange(len(strata)) - (sizes.cumsum() - sizes)[strata[order]]
    return place, sizes[strata]


def cut(dataset: Dataset, into: int, fraction: float, seed: int) -> Dataset:
    """Move a share of train into another split. Unless that is by time, each class keeps a training sample."""
    rows = np.flatnonzero(dataset.split == TRAIN)
    if dataset.times is not None:
        moved = _latest(dataset.times[rows], rows if dataset.groups is None else dataset.groups[rows], fraction)
    elif dataset.groups is None:
        place, size = places(strata(dataset)[rows], [seed, into])
        moved = place < np.minimum(np.round(size * fraction), size - 1)
    else:
        moved = _whole_subjects(dataset.groups[rows], strata(dataset)[rows], fraction, [seed, into])
    split = dataset.split.copy()
    split[rows[moved]] = into
    return replace(dataset, split=split)


def _latest(times: Array, groups: Array, fraction: float) -> Array:
    """Return [N] a mask of about the latest `fraction`. A subject goes by its last time. Ties stay together."""
    last = np.full(groups.max() + 1, -np.inf)
    np.maximum.at(last, groups, times)
    starts, counts = np.unique(last[groups], return_counts=True)
    if len(starts) < 2:
        raise UserError("The subjects that are left to train on all have one `time`, so no split can be cut by it.")
    moved_from_each = counts[::-1].cumsum()[::-1][1:]
    return last[groups] >= starts[1 + np.abs(moved_from_each - fraction * len(times)).argmin()]


def subjects(groups: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Return each row's subject [N], and each subject's number of rows and stratum [S].

    A subject may have several classes. It counts as its rarest, which is the one that a split could most easily lack.
    """
    _, subject, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    rarity = np.argsort(np.argsort(np.bincount(labels), kind="stable"))
    stratum = np.full(len(sizes), rarity.size)
    np.minimum.at(stratum, subject, rarity[labels])
    return subject, sizes, stratum


def _whole_subjects(groups: Array, labels: Array, fraction: float, seed: list[int]) -> Array:
    """Return a mask [N] of whole subjects that hold about `fraction` of each class.

    Each class's rounding error is carried over to the next class.
    """
    subject, sizes, stratum = subjects(groups, labels)
    order = np.lexsort((np.random.default_rng(seed).random(len(sizes)), stratum))
    chosen = np.zeros(len(sizes), bool)
    owed = 0.0
    for members in np.split(order, np.flatnonzero(np.diff(stratum[order])) + 1):
        owed += fraction * sizes[members].sum()
        candidates = members[:-1]
        taken = candidates[sizes[candidates].cumsum() - sizes[candidates] / 2 <= owed]
        chosen[taken] = True
        owed -= sizes[taken].sum()
    return chosen[subject]


def with_fold(dataset: Dataset, folds: int, fold: int, seed: int) -> Dataset:
    """Make one of several folds of all rows the test split, and the other folds train."""
    groups = np.arange(len(dataset)) if dataset.groups is None else dataset.groups
    subject, sizes, stratum = subjects(groups, strata(dataset))
    if len(sizes) < folds:
        raise UserError(f"data.folds={folds}, but the data has only {len(sizes)} subjects.")
    # Subjects are dealt out to the folds and back again, stratum by stratum and the larger ones first.
    order = np.lexsort((np.random.default_rng([seed, folds]).random(len(sizes)), -np.log2(sizes).round(), stratum))
    turn = np.argsort(order) % (2 * folds)
    is_tested = (np.minimum(turn, 2 * folds - 1 - turn) == fold)[subject]
    note = f"Each replicate tests on one of {folds} folds"
    note += ", which take the place of the data's own split." if (dataset.split != TRAIN).any() else "."
    return replace(dataset, split=np.where(is_tested, TEST, TRAIN)).noting(note)


def refuse_broken_groups(dataset: Dataset) -> None:
    if dataset.groups is None:
        return
    present = np.zeros((dataset.groups.max() + 1, len(SPLITS)), bool)
    present[dataset.groups, dataset.split] = True
    broken = present.sum(1) > 1
    if broken.any():
        column = next((f" of '{name}'" for name, role in dataset.other_columns.items() if role == "group"), "")
        raise UserError(
            f"The given split has {broken.sum():,} of the {len(present):,} subjects{column}, with "
            f"{broken[dataset.groups].sum():,} rows, in more than one split. That would inflate every score. To split "
            "by subject in its place, add --set data.folds=5. If the rows are independent, add --set data.group=none."
        )
