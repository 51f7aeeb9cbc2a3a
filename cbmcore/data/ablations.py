"""Data ablations: less training data, fewer or wrong concept labels, and noisy test images.

Validation never changes.
"""

from dataclasses import replace

import numpy as np

from cbmcore.config.errors import UserError
from cbmcore.data.dataset import UNUSED, Dataset
from cbmcore.data.inputs import input_kind
from cbmcore.data.splits import places, strata, subjects


def with_train_fraction(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Keep a share of each class's training subjects, and at least one. A smaller share is a subset of a larger one.

    The other rows stay in the dataset, so that all shares have one feature cache and one numbering of samples.
    """
    rows = dataset.rows("train")
    groups = rows if dataset.groups is None else dataset.groups[rows]
    subject, _, stratum = subjects(groups, strata(dataset)[rows])
    place, size = places(stratum, [seed, UNUSED])
    is_kept = (place < np.maximum(np.round(size * fraction), 1))[subject]
    split = dataset.split.copy()
    split[rows[~is_kept]] = UNUSED
    return replace(dataset, split=split).noting(f"{is_kept.sum():,} of the {len(rows):,} training samples are used.")


def with_concept_fraction(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Keep the concept labels of only a share of the training rows. A smaller share is a subset of a larger one.

    The classes take turns, so that a rare one has labels as soon as a common one does.
    """
    rows = dataset.rows("train")
    rng = np.random.default_rng([seed, len(dataset)])
    place, _ = places(strata(dataset)[rows], [seed, UNUSED + 1])
    count = max(round(fraction * len(rows)), 1)
    values = dataset.concept_values.copy()
    values[rows[np.lexsort((rng.random(len(rows)), place))[count:]]] = np.nan
    note = f"{count:,} of the {len(rows):,} training samples keep their concept labels."
    return replace(dataset, concept_values=values).noting(note)


def with_concept_noise(dataset: Dataset, chance: float, seed: int) -> Dataset:
    """Make each training concept label wrong with some chance.

    A wrong value is another category, or another sample's number. A larger chance spoils the same cells and more.
    """
    rows = dataset.rows("train")
    values = dataset.concept_values.copy()
    for j, concept in enumerate(dataset.concepts):
        slips, picks = np.random.default_rng([seed, j]).random((2, len(rows)))
        column = values[rows, j]
        known = column[~np.isnan(column)]
        if concept.kind != "continuous":
            size = max(concept.width, 2)
            wrong = (column + 1 + np.floor(picks * (size - 1))) % size
        else:
            wrong = known[(picks * len(known)).astype(int)] if len(known) else column
        values[rows, j] = np.where((slips < chance) & ~np.isnan(column), wrong, column)
    return replace(dataset, concept_values=values).noting(
        f"Each training concept is made wrong with chance {chance:g}."
    )


def with_test_noise(dataset: Dataset, share: float) -> Dataset:
    if input_kind(dataset.inputs) != "images":
        raise UserError(f"data.test_noise spoils images, and this data holds {input_kind(dataset.inputs)}.")
    return replace(dataset, test_noise=share).noting(f"Salt-and-pepper noise covers {share:g} of each test image.")
