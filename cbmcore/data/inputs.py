"""What a model looks at: feature vectors, or the images and texts that the folders beside this file define."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from cbmcore.config.digests import bytes_digest, digest
from cbmcore.data.images.inputs import ImageArray, ImageFiles
from cbmcore.data.texts.inputs import Texts
from cbmcore.runtime.arrays import Array


@dataclass(frozen=True, eq=False)
class Vectors:
    """A dataset's inputs, as rows of numbers."""

    values: Array
    """[N, F], with NaN where a value is missing."""
    names: tuple[str, ...] = ()
    """The table's column for each, or `COLUMN=VALUE` for one that is 1 where a column has that value."""
    decimal: str = "auto"
    """The decimal mark of that table, as `data.decimal`."""

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Array) -> Self:
        return replace(self, values=self.values[rows])

    @cached_property
    def gaps(self) -> tuple[int, ...]:
        """The columns with a missing value."""
        return tuple(np.flatnonzero(np.isnan(self.values).any(0)).tolist())

    @cached_property
    def fingerprint(self) -> str:
        return digest(np.asarray(self.values, np.float32))

    @cached_property
    def contents(self) -> list[str]:
        """A key of each row."""
        values = np.asarray(self.values, np.float32) + 0  # Adding 0 makes -0.0 the same as 0.0.
        return [bytes_digest(row.tobytes()) for row in np.where(np.isnan(values), np.float32("nan"), values)]


Inputs = Vectors | ImageArray | ImageFiles | Texts


def input_kind(inputs: Inputs) -> str:
    """Return `features`, `text` or `images`."""
    if isinstance(inputs, Vectors):
        return "features"
    return "text" if isinstance(inputs, Texts) else "images"


def input_names(inputs: Inputs) -> tuple[str, ...]:
    """Return the names of the columns that features or texts came from."""
    if isinstance(inputs, Vectors):
        return inputs.names
    return (inputs.column,) if isinstance(inputs, Texts) else ()


def input_hashes(inputs: Inputs) -> Array:
    """Return 48 bits of each input's hash [N]."""
    return np.array([int(key[:12], 16) for key in inputs.contents], np.int64)
