"""A user's own table: one row a sample, with an image path or `feature:` columns."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError, unknown
from cbmcore.data.dataset import TEST, TRAIN, VAL, Dataset, Variable
from cbmcore.data.inputs import ImageFiles, Inputs, Vectors
from cbmcore.data.source import DataSource, register_dataset
from cbmcore.data.table.column import MAX_CLASSES, Column
from cbmcore.data.text_table import fold, read_table

MAX_CONCEPTS = 2000
_SPLITS = {
    "train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST,
    "val": VAL, "valid": VAL, "validation": VAL, "dev": VAL,
}  # fmt: skip


@register_dataset("table")
class Table(DataSource):
    target: str = "label"
    """The attribute or column to predict."""
    image: str = "image"
    """The column of image paths, which are relative to the table."""
    split: str = "split"
    """The optional column that says train, val or test."""
    ignore: str = ""
    """Columns to leave out, separated by commas."""
    binary: str = ""
    """Columns to read as binary, whatever they look like."""
    categorical: str = ""
    """Columns to read as categories."""
    continuous: str = ""
    """Columns to read as numbers."""
    nuisances: str = ""
    """Further columns to treat as nuisances, beside those named `nuisance:...`."""
    unrelated: str = ""
    """The nuisances that the target does not depend on."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark. `auto` takes either, and stops where a comma could also group thousands."""
    encoding: str = "utf-8-sig"
    """The text encoding of a CSV or TSV file."""

    def read(self, path: Path | None) -> Dataset:
        if path is None or not path.is_file():
            raise UserError("Pass your table with --data FILE (.csv, .tsv, .xlsx or .parquet).")
        table = read_table(path, self.target, self.encoding)
        names = {fold(name): name for name in table.columns}

        def listed(key: str) -> list[str]:
            wanted = [fold(name) for name in getattr(self, key).split(",") if name.strip()]
            found = [name if name in names else f"nuisance:{name}" for name in wanted]
            for name, column in zip(wanted, found, strict=True):
                if column not in names:
                    raise unknown(f"column in data.{key}:", name, table.columns)
            return found

        def column(key: str) -> Column:
            return Column(names[key], table.columns[names[key]], table.lines, self.decimal)

        kinds = {key: kind for kind in ("binary", "categorical", "continuous") for key in listed(kind)}

        def variables(keys: list[str]) -> tuple[tuple[Variable, ...], Array]:
            values, found = np.empty((len(table.lines), len(keys)), np.float32, order="F"), []
            for j, key in enumerate(keys):
                cells = column(key)
                name = cells.name.split(":", 1)[1].strip() if key.startswith("nuisance:") else cells.name
                variable, values[:, j] = cells.read(name, kinds.get(key) or cells.kind())
                group = name.split("::")[0] if "::" in name else ""
                found.append(replace(variable, group=group, task_related=key not in unrelated))
            return tuple(found), values

        (target_key,), unrelated = listed("target"), listed("unrelated")
        for key in ("image", "split"):
            if key in self.identity():
                listed(key)
        special = {target_key, fold(self.image), fold(self.split), *listed("ignore")}
        rest = [key for key in names if key not in special]
        features = [key for key in rest if key.startswith("feature:")]
        extra = listed("nuisances") + unrelated
        nuisances = [key for key in rest if key.startswith("nuisance:") or key in extra]
        taken = {*features, *nuisances}
        concepts = [key for key in rest if key not in taken]
        if not 0 < len(concepts) <= MAX_CONCEPTS:
            raise UserError(
                f"{path} has {len(concepts):,} concept columns; it needs 1 to {MAX_CONCEPTS:,}. "
                "Input columns are named feature:NAME."
            )

        images = column(fold(self.image)) if fold(self.image) in names.keys() - listed("ignore") else None
        target, labels = _target(column(target_key), kinds.get(target_key))
        has_split = fold(self.split) in names.keys() - listed("ignore")
        return Dataset(
            _inputs(path, images, [column(key) for key in features], len(labels)),
            *variables(concepts),
            target,
            labels,
            _split(column(fold(self.split))) if has_split else np.full(len(labels), TRAIN),
            *variables(nuisances),
        )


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
