"""Finding a table's images in folders: one folder a class, one a split, or beside each split's table."""

from pathlib import Path

import numpy as np

from cbmcore.config.errors import UserError, some
from cbmcore.data.dataset import SPLITS
from cbmcore.data.images.decoding import ImageSearch, is_hidden
from cbmcore.data.tables.column import Column, Findings
from cbmcore.data.tables.description import SPLIT_WORDS
from cbmcore.data.words import fold
from cbmcore.runtime.arrays import Array


def _folders_in(folder: Path) -> list[Path]:
    return [inner for inner in sorted(folder.iterdir()) if inner.is_dir() and not is_hidden(inner)]


def _split_of(folder: Path) -> str | None:
    return SPLIT_WORDS.get(fold(folder.name))


def images_by_class(
    root: Path, top: str, classes: Column, listed: list[str], findings: Findings
) -> tuple[Array, Array, Array | None]:
    """List the images in class folders: each one's row in the table, its path below `root`, and any split.

    `listed` has every class of the table, with those that a filter has left out.
    """
    if (classes.counts > 1).any():
        raise classes.error(classes.counts > 1, "has several rows. With `image_folders`, the table has one a class.")
    names = [classes.texts[code] for code in classes.codes]
    row_of = {fold(name): row for row, name in enumerate(names)} | {name: row for row, name in enumerate(names)}
    folders = _folders_in(root / top)
    by_split = any(map(_split_of, folders)) and not any(fold(folder.name) in row_of for folder in folders)
    found = []
    unlisted = []
    search = ImageSearch()
    for folder in folders:
        split = _split_of(folder) if by_split else "train"
        for inner in _folders_in(folder) if by_split and split else [folder]:
            row = row_of.get(inner.name, row_of.get(fold(inner.name)))
            if row is None and fold(inner.name) in map(fold, listed):
                continue
            if row is None or split is None:
                unlisted.append(inner.relative_to(root / top).as_posix())
            else:
                files = (file.relative_to(root / top).as_posix() for file in search.below(inner))
                found += [(SPLITS.index(split), row, f"{top}/{file}") for file in files]
    findings.notes += search.notes()
    if not found:
        raise UserError(f"{root / top} has no folder of images for any class. It should have: {some(names, 20)}.")
    splits, rows, paths = zip(*sorted(found, key=lambda image: image[:2]), strict=True)
    empty = [names[row] for row in sorted(set(range(len(names))) - set(rows))]
    if empty:
        findings.warnings.append(f"{len(empty)} class(es) have no images in `image_folders`: {some(empty, 50)}.")
    if unlisted:
        raise UserError(
            f"{len(unlisted)} folder(s) of `image_folders` have no row in the table: {some(unlisted, 50)}. Give each "
            "a row, which `where` can then leave out, or move it away."
        )
    return np.array(rows), np.array(paths, object), np.array(splits) if by_split else None


def beside_their_tables(paths: Array, split: Array | None, tables: dict[str, str], root: Path) -> Array:
    """Prefix each table's paths with that table's folder, if none leads to a file from the description's."""
    paths = paths.copy()
    for name, table in tables.items():
        rows = (
            np.arange(len(paths)) if split is None or len(tables) == 1 else np.flatnonzero(split == SPLITS.index(name))
        )
        folder = Path(table).parent
        tried = paths[rows[:: len(rows) // 50 + 1]]
        if not any((root / path).is_file() for path in tried) and any((root / folder / p).is_file() for p in tried):
            paths[rows] = [(folder / path).as_posix() for path in paths[rows]]
    return paths


def split_tables(folder: Path) -> dict[str, str]:
    """Find the one table in each of a folder's `train`, `valid` and `test`. It is empty for another layout."""
    tables = {}
    for inner in _folders_in(folder):
        found = [file for file in inner.iterdir() if file.suffix.lower() in (".csv", ".jsonl", ".parquet")]
        found = [file for file in found if not file.name.startswith(".")]
        split = _split_of(inner)
        if split and len(found) == 1:
            tables[split] = found[0].relative_to(folder).as_posix()
        elif split:
            return {}
    return {split: tables[split] for split in SPLITS if split in tables} if "train" in tables else {}
