"""Texts as the inputs of a dataset."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from cbmcore.config.digests import bytes_digest, digest
from cbmcore.runtime.arrays import Array


@dataclass(frozen=True, eq=False)
class Texts:
    """A dataset's inputs, as texts."""

    values: Array
    """[N] strings."""
    column: str = "text"

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Array) -> Self:
        return replace(self, values=np.asarray(self.values, object)[rows])

    @cached_property
    def fingerprint(self) -> str:
        return digest("texts", list(self.values))

    @cached_property
    def contents(self) -> list[str]:
        """A key of each text."""
        return [bytes_digest(text.encode()) for text in self.values]
