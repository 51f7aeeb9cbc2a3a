"""What a model looks at: feature vectors, or the images and texts that the folders beside this file define."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeVar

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


OneInput = Vectors | ImageArray | ImageFiles | Texts
FEATURES = "features"
"""The name of the part that holds a table's columns of features."""


@dataclass(frozen=True, eq=False)
class InputPart:
    """One of a case's inputs: a view, its text, or its features."""

    name: str
    given: OneInput
    """Of only the rows that have it."""
    is_present: Array
    """[N]"""

    def take(self, rows: Array) -> Self:
        places = np.cumsum(self.is_present) - 1
        is_present = self.is_present[rows]
        return type(self)(self.name, self.given.take(places[rows][is_present]), is_present)

    def spread(self, values: Iterable[object], missing: object = None) -> list[Any]:
        """Turn a value for each row that has this part into one for every row."""
        remaining = iter(values)
        return [next(remaining) if is_present else missing for is_present in self.is_present]


@dataclass(frozen=True, eq=False)
class SeveralInputs:
    """A dataset's inputs, where each case has several: first its views, then any text, and then any features."""

    parts: tuple[InputPart, ...]

    def __len__(self) -> int:
        return len(self.parts[0].is_present)

    def take(self, rows: Array) -> Self:
        return type(self)(tuple(part.take(rows) for part in self.parts))

    @cached_property
    def fingerprint(self) -> str:
        return digest(*(key for part in self.parts for key in (part.given.fingerprint, part.is_present)))

    @cached_property
    def contents(self) -> list[str]:
        """A key of each case."""
        return [digest(*keys) for keys in zip(*(part.spread(part.given.contents) for part in self.parts), strict=True)]


Inputs = OneInput | SeveralInputs
Kind = TypeVar("Kind", Vectors, ImageFiles, Texts)


def parts_of(inputs: Inputs) -> tuple[InputPart, ...]:
    """Return a case's inputs. A lone input is one part without a name."""
    if isinstance(inputs, SeveralInputs):
        return inputs.parts
    return (InputPart("", inputs, np.ones(len(inputs), bool)),)


def inputs_of_type(inputs: Inputs, kind: type[Kind]) -> list[tuple[InputPart, Kind]]:
    """Return the parts that hold this type of input, each with that input."""
    return [(part, part.given) for part in parts_of(inputs) if isinstance(part.given, kind)]


def with_views(inputs: Inputs, views: Iterable[ImageFiles]) -> Inputs:
    """Replace the image files of each view, in their order."""
    remaining = iter(views)
    parts = [replace(p, given=next(remaining)) if isinstance(p.given, ImageFiles) else p for p in parts_of(inputs)]
    return SeveralInputs(tuple(parts)) if isinstance(inputs, SeveralInputs) else parts[0].given


def input_kind(inputs: Inputs) -> str:
    """Return `features`, `text`, `images` or `several`."""
    return {Vectors: "features", Texts: "text", SeveralInputs: "several"}.get(type(inputs), "images")


def input_names(inputs: Inputs) -> tuple[str, ...]:
    """Return the names of the columns that the features came from, or a lone text."""
    if isinstance(inputs, Texts):
        return (inputs.column,)
    return tuple(name for _, vectors in inputs_of_type(inputs, Vectors) for name in vectors.names)


def decimal_mark(inputs: Inputs) -> str:
    return next((vectors.decimal for _, vectors in inputs_of_type(inputs, Vectors)), "auto")


def samples_of(inputs: Inputs) -> list[Any]:
    """Return each row's input as an export takes it: a file, a text or a vector, or a mapping of those by name."""
    assert not isinstance(inputs, ImageArray)
    if isinstance(inputs, SeveralInputs):
        columns = {part.name: part.spread(samples_of(part.given)) for part in inputs.parts}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return list(inputs.samples() if isinstance(inputs, ImageFiles) else inputs.values)


def input_hashes(inputs: Inputs) -> Array:
    """Return [N, H] 48 bits of the hashes by which a sample is known again: its input's, and each of its views'."""
    columns = [inputs.contents]
    if isinstance(inputs, SeveralInputs):
        for part, view in inputs_of_type(inputs, ImageFiles):
            columns.append([key or whole for key, whole in zip(part.spread(view.contents), columns[0], strict=True)])
    return np.array([[int(key[:12], 16) for key in keys] for keys in columns], np.int64).T
