"""A user's own table: one row a sample, with an image path or `feature:` columns."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError, unknown
from cbmcore.data.dataset import TEST, TRAIN, VAL, Dataset, Variable
from cbmcore.data.files import fold
from cbmcore.data.inputs import ImageFiles, Inputs, Vectors
from cbmcore.data.table.column import MAX_CLASSES, Column
from cbmcore.data.text_table import TextTable, read_table

if TYPE_CHECKING:
    from cbmcore.data.table.source import Table

MAX_CONCEPTS = 2000
_SPLITS = {
    "train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST,
    "val": VAL, "valid": VAL, "validation": VAL, "dev": VAL,
}  # fmt: skip


def read_dataset(config: "Table", path: Path | None) -> Dataset:
    if path is None or not path.is_file():
        raise UserError("Pass your table with --data FILE (.csv, .tsv, .xlsx or .parquet).")
    roles = _Roles(config, read_table(path, config.target, config.encoding))
    if not 0 < len(roles.concepts) <= MAX_CONCEPTS:
        raise UserError(
            f"{path} has {len(roles.concepts):,} concept columns; it needs 1 to {MAX_CONCEPTS:,}. "
            "Input columns are named feature:NAME."
        )
    target, labels = _target(roles.column(roles.target), roles.kinds.get(roles.target))
    images = roles.column(roles.image) if roles.image else None
    inputs = _inputs(path, images, [roles.column(key) for key in roles.features], len(labels))
    concepts, concept_values = roles.variables(roles.concepts)
    split = _split(roles.column(roles.split)) if roles.split else np.full(len(labels), TRAIN)
    nuisances, nuisance_values = roles.variables(roles.nuisances)
    return Dataset(inputs, concepts, concept_values, target, labels, split, nuisances, nuisance_values)


class _Roles:
    """Which columns are the target, the inputs, the concepts and so on. A column's key is its folded name."""

    def __init__(self, config: "Table", table: TextTable) -> None:
        self._config, self._table = config, table
        self._names = {fold(name): name for name in table.columns}
        self.kinds = {key: kind for kind in ("binary", "categorical", "continuous") for key in self._listed(kind)}
        self.target = fold(config.target)
        self._unrelated = self._listed("unrelated")
        self._ignored = self._listed("ignore")
        self.image, self.split = self._optional("image"), self._optional("split")

        taken = {self.target, self.image, self.split, *self._ignored}
        declared = {*self._listed("nuisances"), *self._unrelated}
        self.features, self.nuisances, self.concepts = [], [], []
        for key in self._names:
            if key in taken:
                continue
            if key.startswith("nuisance:") or key in declared:
                self.nuisances.append(key)
            if key.startswith("feature:"):  # An input may be a nuisance too.
                self.features.append(key)
            elif key not in self.nuisances:
                self.concepts.append(key)

    def _listed(self, option: str) -> list[str]:
        """The columns that a `data.*` key lists. A nuisance may be named without its prefix."""
        keys = []
        for name in getattr(self._config, option).split(","):
            key = fold(name)
            if key in self._names:
                keys.append(key)
            elif f"nuisance:{key}" in self._names:
                keys.append(f"nuisance:{key}")
            elif key:
                raise unknown(f"column in data.{option}:", key, self._table.columns)
        return keys

    def _optional(self, option: str) -> str | None:
        """A column that may be absent under its default name, but not under one that the user gave."""
        if option in self._config.identity():
            self._listed(option)
        key = fold(getattr(self._config, option))
        return key if key in self._names and key not in self._ignored else None

    def column(self, key: str) -> Column:
        name = self._names[key]
        return Column(name, self._table.columns[name], self._table.lines, self._config.decimal)

    def variables(self, keys: list[str]) -> tuple[tuple[Variable, ...], Array]:
        """The columns as variables, and their values [N, len(keys)]."""
        variables = []
        values = np.empty((len(self._table.lines), len(keys)), np.float32, order="F")
        for j, key in enumerate(keys):
            column = self.column(key)
            name = column.name.split(":", 1)[1].strip() if key.startswith("nuisance:") else column.name
            variable, values[:, j] = column.read(name, self.kinds.get(key) or column.kind())
            group = name.split("::")[0] if "::" in name else ""
            variables.append(replace(variable, group=group, task_related=key not in self._unrelated))
        return tuple(variables), values


def _target(column: Column, kind: str | None) -> tuple[Variable, Array]:
    column.require_filled()
    guessed = kind is None
    kind = kind or column.kind(target=True)
    variable, labels = column.read(
        fold(column.name), "continuous" if kind == "continuous" else "categorical", MAX_CLASSES
    )
    if guessed and len(variable.values) > max(20, len(labels) / 10) and not np.isnan(column.numbers).any():
        raise UserError(
            f"Column '{column.name}' holds {len(variable.values):,} different whole numbers, which may be classes "
            f"or amounts. Say which: --set 'data.categorical={column.name}' or 'data.continuous={column.name}'."
        )
    return variable, labels


def _split(column: Column) -> Array:
    column.require_filled()
    variable, codes = column.read(column.name, "categorical")
    for code, word in enumerate(variable.values):
        if word not in _SPLITS:
            raise column.error(codes == code, "is not train, val or test.")
    return np.array([_SPLITS[word] for word in variable.values])[codes.astype(int)]


def _inputs(path: Path, images: Column | None, features: list[Column], rows: int) -> Inputs:
    if images and features:
        raise UserError(f"{path} has both images and feature: columns. Choose: --set 'data.ignore={images.name}'.")
    if images:
        images.require_filled()
        return ImageFiles(path.parent, np.array([name.replace("\\", "/") for name in images.cells.to_pylist()], object))
    values = np.empty((rows, len(features)), np.float32)
    while features:  # Popped, so that each column's parsed copy is freed.
        feature = features.pop()
        feature.require_filled()
        values[:, len(features)] = feature.read(feature.name, "continuous")[1]
    return Vectors(values)
