"""From a table's columns to a model's inputs. Training, `score`, `predict` and `serve` all read them here."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from cbmcore.config.errors import UserError, some
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.data.inputs import FEATURES, InputPart, SeveralInputs, Vectors
from cbmcore.data.tables.assembly import Samples, columns_in
from cbmcore.data.tables.column import Column, Findings
from cbmcore.data.tables.description import FEATURE, IMAGE, TEXT, Box, ColumnRules, Description
from cbmcore.data.tables.folders import beside_their_tables
from cbmcore.data.tables.formats.text_table import is_text
from cbmcore.data.tables.structured import embedded_images, fields_in, structures, vectors_in
from cbmcore.data.tables.variables import as_described, refuse_codes_for_unknown
from cbmcore.data.texts.inputs import Texts
from cbmcore.data.words import fold
from cbmcore.runtime.arrays import Array


def view_names(patterns: Sequence[str]) -> list[str]:
    """Name each view after its column, or number them where they share one."""
    names = [_without_prefix(columns_in(pattern)[0]) for pattern in patterns]
    return names if len(set(names)) == len(names) else [f"view {number}" for number in range(1, len(names) + 1)]


def _without_prefix(column: str) -> str:
    return fold(column).removeprefix(IMAGE).removeprefix(TEXT)


@dataclass
class InputReader:
    """Reads the inputs that a description names, whose columns are spelt as the table spells them."""

    samples: Samples
    description: Description
    root: Path
    trained_features: Sequence[str] | None = None
    """For a trained model: its features, in its order."""
    is_strict: bool = True
    """If not, a bad cell gives inf or an empty text, and so costs only its own row."""

    def __post_init__(self) -> None:
        self.features: dict[str, ColumnRules] = {}
        """How each column of features was read, with the categories of one that holds words."""

    def read(self) -> ImageFiles | Texts | Vectors | SeveralInputs:
        description = self.description
        has_several = len(description.image) + bool(description.text) + bool(description.features) > 1
        has_images = bool(description.image) or self.samples.images is not None
        if description.box and (has_several or not has_images):
            raise UserError("`box` crops images, and needs a table with one image for each row and no other input.")
        if has_several:
            return self._several()
        if self.samples.images is not None:
            return ImageFiles(self.root, self.samples.images)
        if description.image:
            boxes = self._boxes(description.box) if description.box else None
            return replace(self._images(description.image[0], self.is_strict), boxes=boxes)
        return self._texts(description.text, self.is_strict) if description.text else self._vectors()

    def _several(self) -> SeveralInputs:
        """Read a case's views, text and features. An empty cell is a view or a text that the case lacks."""
        description = self.description
        parts = []
        for name, pattern in zip(view_names(description.image), description.image, strict=True):
            is_present = self._is_filled(columns_in(pattern), "image")
            parts.append(InputPart(name, self._images(pattern, False).take(np.flatnonzero(is_present)), is_present))
        if description.text:
            is_present = self._is_filled([description.text], "text")
            texts = self._texts(description.text, False).take(np.flatnonzero(is_present))
            parts.append(InputPart(_without_prefix(description.text), texts, is_present))
        has_input = np.any([part.is_present for part in parts], 0)
        if description.features:
            vectors = self._vectors()
            has_input |= ~np.isnan(vectors.values).all(1)
            parts.append(InputPart(FEATURES, vectors, np.ones(len(vectors), bool)))
        if self.is_strict and not has_input.all():
            place = next(iter(self.samples.table.places.values()))[int(has_input.argmin())]
            raise UserError(f"{place} has no input at all. {(~has_input).sum():,} row(s) are like it. Delete them.")
        if len({part.name for part in parts}) < len(parts):
            raise UserError(f"Two inputs have the same name: {some(part.name for part in parts)}. Rename a column.")
        return SeveralInputs(tuple(parts))

    def _is_filled(self, names: list[str], key: str) -> Array:
        """Return [N] whether a row has a value in each of these columns."""
        columns = [self._column(self.samples.name(name, key)) for name in names]
        return ~np.any([column.missing[column.codes] for column in columns], 0)

    def _texts(self, name: str, needs_every_cell: bool) -> Texts:
        texts = self.samples.filled_in(f"{{{name}}}", "text", needs_every_cell)
        return Texts(np.array(texts.to_pylist(), object), name)

    def _images(self, pattern: str, needs_every_cell: bool) -> ImageFiles:
        samples = self.samples
        names = [samples.name(name, "image") for name in columns_in(pattern)]
        if len(names) == 1 and not is_text(samples.table.columns[names[0]]):
            return embedded_images(samples.table, names[0])
        cells = pc.replace_substring(samples.filled_in(pattern, "image", needs_every_cell), "\\", "/")
        paths = beside_their_tables(cells.to_numpy(), samples.split, self.description.table, self.root)
        for row in np.flatnonzero(~pc.string_is_ascii(cells).to_numpy()):  # macOS and Linux compose é differently.
            spellings = (paths[row], *(unicodedata.normalize(form, paths[row]) for form in ("NFC", "NFD")))
            paths[row] = next((path for path in spellings if (self.root / path).is_file()), paths[row])
        return ImageFiles(self.root, paths)

    def _boxes(self, box: Box) -> Array:
        columns = [self._column(self.samples.name(name, "box")) for name in box.columns]
        for column in columns:
            if np.isnan(column.numbers).any():
                raise column.error(np.isnan(column.numbers), "is no number, and every row needs its box.")
        corners = np.stack([column.numbers[column.codes] for column in columns], 1)
        if box.width:
            corners[:, 2:] += corners[:, :2]
        if corners.max() <= 2:
            raise UserError("`box` takes pixels, and these columns hold fractions. Multiply them by the image's size.")
        empty = np.flatnonzero((corners[:, 2:] <= np.maximum(corners[:, :2], 0)).any(1))
        if empty.size:
            raise UserError(
                f"{columns[0].places[empty[0]]}: its box ends before it starts, and so do {empty.size - 1:,} more. If "
                "the columns hold a size, write `box: {left: X, top: Y, width: W, height: H}`."
            )
        return np.hstack([np.floor(corners[:, :2]), np.ceil(corners[:, 2:])]).astype(np.int64)

    def _column(self, name: str) -> Column:
        return Column.of(self.samples.table, name, self.description.decimal)

    def header_of(self, name: str) -> str | None:
        return self.samples.find(name) or self.samples.find(FEATURE + name)

    def _vectors(self) -> Vectors:
        columns: dict[str, Array] = {}
        mistakes = []
        for name, cells in self.description.features.items():
            try:
                columns |= self._features(name, cells) if self.header_of(name) else {}
            except UserError as error:
                mistakes.append(str(error))
        if mistakes:
            raise UserError(some(mistakes, 50, "\n"))
        if self.trained_features:
            columns = self._as_trained({fold(name): values for name, values in columns.items()}, self.trained_features)
        names = tuple(columns)
        values = np.empty((len(self.samples.table), len(columns)), np.float32)
        for place, name in enumerate(names):
            values[:, place] = columns.pop(name)  # Popped, so that no column is held twice.
        return Vectors(values, names, self.description.decimal)

    def _as_trained(self, found: dict[str, Array], names: Sequence[str]) -> dict[str, Array]:
        """Put the features in a trained model's order.

        One such as `colour=red` may also have a column of its own, as the labelling page writes it.
        """
        for name in names:
            if fold(name) not in found and self.header_of(name):
                found[fold(name)] = self._features(name, ColumnRules())[name]
        missing = [name for name in names if fold(name) not in found]
        if missing:
            raise UserError(f"The table lacks {len(missing)} of the model's features: {some(missing)}.")
        return {name: found[fold(name)] for name in names}

    def _features(self, name: str, cells: ColumnRules) -> dict[str, Array]:
        """Read one column: as one feature [N], one for each place of a vector, or one for each word."""
        header = self.header_of(name) or name
        self.features[name] = cells
        vectors = vectors_in(self.samples.table, header)
        if vectors is not None:
            return {f"{name}[{place}]": values for place, values in enumerate(vectors.T)}
        column = as_described(self._column(header), cells, Findings())
        is_training = self.trained_features is None
        if is_training and column.missing.all():
            raise UserError(f"The input '{name}' is empty. Leave it out: --set 'data.ignore={name}'.")
        parsed = structures(column)
        has_only_words = is_training and parsed is None and np.isnan(column.numbers).all()
        if cells.categories or cells.kind == "categorical" or (has_only_words and not fold(name).startswith(FEATURE)):
            return self._words(name, column if cells.unknown is not None else replace(column, unknown=()), cells)
        features = {}
        for field, numbers in ({name: column} if parsed is None else fields_in(name, column, parsed)).items():
            if is_training:
                refuse_codes_for_unknown(numbers, cells, is_feature=True)
            is_bad = ~(np.abs(numbers.numbers) < 1e38) & ~numbers.missing
            features[field] = self._checked(numbers, numbers.numbers, is_bad, "is not a number. Correct the cell.")
        return features

    def _words(self, name: str, column: Column, cells: ColumnRules) -> dict[str, Array]:
        """Give one feature `COLUMN=WORD` for each category. They are all NaN where a cell is empty."""
        words = cells.categories or column.read(name, "categorical")[0].values
        self.features[name] = cells.model_copy(update={"categories": words})
        is_word = np.array(column.keys)[:, None] == np.array([column.key(word) for word in words])
        is_bad = ~is_word.any(1) & ~column.missing
        problem = f"is none of the model's words: {some(words, 10)}."
        values = np.where(column.missing[:, None], np.nan, is_word)
        return {f"{name}={word}": self._checked(column, values[:, i], is_bad, problem) for i, word in enumerate(words)}

    def _checked(self, column: Column, values: Array, is_bad: Array, problem: str) -> Array:
        """Spread a value for each spelling to one for each row. A bad one is refused, or becomes inf."""
        if self.is_strict and is_bad.any():
            raise column.error(is_bad, problem)
        return np.where(is_bad, np.inf, values).astype(np.float32)[column.codes]
