"""Which samples and subjects have shaped a model's weights, as hashes."""

from dataclasses import astuple, dataclass
from typing import Self

import numpy as np

from cbmcore.data.dataset import TEST, TRAIN, VAL, Dataset
from cbmcore.data.inputs import input_hashes
from cbmcore.runtime.arrays import Array


@dataclass(frozen=True)
class Exposure:
    """The sorted hashes of the inputs and the named subjects that a model was trained or tuned on."""

    trained: Array
    trained_subjects: Array
    seen: Array
    """The training and the validation inputs together."""
    seen_subjects: Array

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        inputs = input_hashes(dataset.inputs)
        subjects = _subject_hashes(dataset)
        hashes = []
        for splits in ([TRAIN], [TRAIN, VAL]):
            rows = np.isin(dataset.split, splits)
            hashes += [np.unique(inputs[rows]), np.setdiff1d(subjects[rows], [0])]
        return cls(*hashes)

    def __or__(self, other: Self) -> Self:
        return type(self)(*map(np.union1d, astuple(self), astuple(other)))

    def leaked_rows(self, dataset: Dataset) -> tuple[int, int]:
        """Count a dataset's validation rows that the model was trained on, and its test rows that it has seen."""
        inputs = input_hashes(dataset.inputs)
        subjects = _subject_hashes(dataset)
        is_trained = np.isin(inputs, self.trained).any(1) | np.isin(subjects, self.trained_subjects)
        is_seen = np.isin(inputs, self.seen).any(1) | np.isin(subjects, self.seen_subjects)
        return int(is_trained[dataset.split == VAL].sum()), int(is_seen[dataset.split == TEST].sum())


def _subject_hashes(dataset: Dataset) -> Array:
    """Return [N] the hash of each row's subject, or 0 where it has no name."""
    is_named = dataset.subject_hashes is not None and dataset.groups is not None
    return np.asarray(dataset.subject_hashes) if is_named else np.zeros(len(dataset), np.int64)
