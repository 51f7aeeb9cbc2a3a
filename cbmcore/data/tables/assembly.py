"""From a description's files to one table with a row a sample: stacked, split, joined, filtered."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbmcore.config.errors import UserError, some, unknown
from cbmcore.data.dataset import SPLITS, TRAIN
from cbmcore.data.tables.column import Column, Findings, text_cells
from cbmcore.data.tables.description import ONE_CLASS_A_SAMPLE, Description, File, Join
from cbmcore.data.tables.folders import images_by_class
from cbmcore.data.tables.formats import containers
from cbmcore.data.tables.formats.parsers import read_table
from cbmcore.data.tables.formats.text_table import Layout, Places, TextTable, check_size
from cbmcore.data.tables.split_lists import row_numbers
from cbmcore.data.words import first_match, fold
from cbmcore.runtime.arrays import Array
from cbmcore.store.privacy import private

HEADER_ADVICE = (
    "--set data.target=NAME names the column to predict, and `columns:` in a description names the columns of a file "
    "without a header."
)
_FIELD = r"\{([^{}]+)\}"


def columns_in(pattern: str) -> list[str]:
    return re.findall(_FIELD, pattern)


@dataclass
class Samples:
    """A table with one row a sample, while it is being stacked, joined and filtered."""

    table: TextTable
    split: Array | None = None
    """[N] if the files, and not a column, say it."""
    images: Array | None = None
    """[N] paths, if they come from class folders."""
    keys: list[str] = field(default_factory=list)
    """The columns that were joined on."""
    listed_classes: list[str] = field(default_factory=list)
    """The target's values before any row was left out, if there are rates or folders to match them with."""

    def take(self, rows: Array) -> None:
        check_size("The table", len(rows), 0)
        self.table = self.table.take(rows)
        self.split = None if self.split is None else self.split[rows]
        self.images = None if self.images is None else self.images[rows]

    def keep(self, mask: Array, why: str) -> None:
        if not mask.any():
            raise UserError(f"No row is left after {why}.")
        if not mask.all():
            self.take(np.flatnonzero(mask))

    def find(self, name: str) -> str | None:
        """Return a column's name as the table spells it, or None if it has no such column."""
        if name in self.table.columns:
            return name
        return {fold(header): header for header in self.table.columns}.get(fold(name))

    def name(self, name: str, key: str) -> str:
        """Return a column's name as the table spells it. The description's `key` requires that column."""
        found = self.find(name)
        if found is None:
            raise unknown(f"column in {key}:", name, self.table.columns)
        return found

    def filled_in(self, pattern: str, key: str, is_strict: bool = True) -> pa.ChunkedArray:
        """Return [N] the pattern with each row's cells in the place of its `{COLUMN}`s."""
        pieces = re.split(_FIELD, pattern)
        for i in range(1, len(pieces), 2):
            name = self.name(pieces[i], key)
            pieces[i] = text_cells(self.table, name)
            row = pc.index(pieces[i], "").as_py() if is_strict else -1
            if row >= 0:
                raise UserError(f"{self.table.places[name][row]}, column '{name}' is empty, and `{key}` needs it.")
        return pc.binary_join_element_wise(*pieces, "")


def assemble(description: Description, root: Path, findings: Findings, landmarks: Sequence[str] = ()) -> Samples:
    """Read a description's files into one table. `landmarks` are further names by which its header may be known."""
    _require_files(description, root)
    samples = _stacked(description, root, landmarks)
    if description.split and description.split.rows:
        _refuse_a_first_row_without_target(samples, description.target.column or "")
        _split_by_lists(samples, description.split.rows, root, findings)
    if description.class_columns:
        join_class_columns(samples, description.class_columns)
    target = samples.find(description.target.column or "")
    if target and (description.answer_rates or description.image_folders):
        samples.listed_classes = Column.of(samples.table, target).texts
    filters = dict(description.where)
    for join in description.join:
        for name in [name for name in filters if samples.find(name)]:  # A row that is left out needs no match.
            _filter(samples, name, filters.pop(name), findings)
        _join(
            samples, join, read_table(root / join.table, layout_of(description, join, columns_in(join.key))), findings
        )
    for name, values in filters.items():
        _filter(samples, name, values, findings)
    if description.image_folders is not None:
        classes = Column.of(samples.table, samples.name(description.target.column or "", "target"))
        rows, paths, split = images_by_class(root, description.image_folders, classes, samples.listed_classes, findings)
        samples.take(rows)
        samples.images = paths
        if split is not None:
            samples.split = split
    findings.notes += samples.table.notes
    return samples


def _require_files(description: Description, root: Path) -> None:
    missing = [name for name in description.files() if not containers.exists(root / name)]
    if description.image_folders is not None and not (root / description.image_folders).is_dir():
        missing.append(description.image_folders)
    if missing:
        raise UserError(f"{len(missing)} file(s) are missing from {root}: {', '.join(missing)}.")


def layout_of(description: Description, file: File, landmarks: list[str]) -> Layout:
    return Layout(
        landmarks,
        file.encoding or description.encoding or "utf-8-sig",
        file.sheet,
        file.columns,
        decimal=description.decimal,
        encoding_flag="" if file is not description and file.encoding else "--set data.encoding=",
        header_advice=HEADER_ADVICE,
        skip_rows=file.skip_rows,
    )


def _stacked(description: Description, root: Path, more_landmarks: Sequence[str]) -> Samples:
    landmarks = [*(description.class_columns or [description.target.column or ""]), *more_landmarks]
    for join in description.join:  # The target may be in a joined table.
        landmarks += columns_in(join.matches or join.key)
    files = description.table
    tables = [read_table(root / file, layout_of(description, description, landmarks)) for file in files.values()]
    if len(tables) == 1:
        return Samples(tables[0])
    check_size("All splits together", sum(map(len, tables)), 0)
    by_key = [{fold(name): cells for name, cells in table.columns.items()} for table in tables]
    shared = [name for name in tables[0].columns if all(fold(name) in table for table in by_key)]
    notes = [note for table in tables for note in table.notes]
    lacking = sorted({key for table in by_key for key in table} - set(map(fold, shared)))
    if lacking:
        notes.append(f"{len(lacking)} column(s) aren't in every split's table, and were left out: {some(lacking)}.")
    columns = {name: pa.chunked_array([c for table in by_key for c in table[fold(name)].chunks]) for name in shared}
    file = np.repeat(np.arange(len(tables), dtype=np.int8), list(map(len, tables)))
    lines = np.concatenate([next(iter(table.places.values())).lines for table in tables])
    table = TextTable(columns, dict.fromkeys(columns, Places(tuple(files.values()), file, lines)), tuple(notes))
    return Samples(table, np.array([SPLITS.index(split) for split in files])[file])


def _refuse_a_first_row_without_target(samples: Samples, target: str) -> None:
    name = samples.find(target)
    if name:
        column = Column.of(samples.table, name)
        if column.missing[column.codes[0]] and column.counts[column.missing].sum() == 1:
            problem = (
                "may be a row of units, which would shift the numbers in `split`. Delete the row, or give it a class."
            )
            raise column.error(column.missing, problem)


def join_class_columns(samples: Samples, names: tuple[str, ...]) -> None:
    """Replace the columns of ticks by one column `class`."""
    table = samples.table
    found = [samples.name(name, "target") for name in names]
    ticks = np.stack([Column.of(table, name).read(name, "binary")[1] == 1 for name in found], 1)
    places = table.places[found[0]]
    odd = np.flatnonzero(ticks.sum(1) != 1)
    if odd.size:
        raise UserError(f"{places[odd[0]]} ticks {ticks[odd[0]].sum()} of the target's columns. {ONE_CLASS_A_SAMPLE}")
    for name in found:
        del table.columns[name], table.places[name]
    table.columns["class"] = pa.chunked_array([pa.array(found).take(ticks.argmax(1))])
    table.places["class"] = places


def _split_by_lists(samples: Samples, files: dict[str, str], root: Path, findings: Findings) -> None:
    rows = len(samples.table)
    split = np.full(rows, -1 if "train" in files else TRAIN)
    times = np.zeros(rows, int)
    for name, file in files.items():
        listed = row_numbers(root / file, findings)
        outside = listed[(listed < 0) | (listed >= rows)]
        if outside.size:
            raise UserError(
                f"{file} lists {outside.size:,} row(s) out of range, such as {outside[0]}. The table's rows are "
                f"numbered from 0 to {rows - 1:,}."
            )
        times += np.bincount(listed, minlength=rows)
        twice = np.flatnonzero(times > 1)
        if twice.size:
            raise UserError(f"{file} lists {twice.size:,} row(s) twice, or that another list has, such as {twice[0]}.")
        split[listed] = SPLITS.index(name)
    samples.split = split
    unlisted = np.flatnonzero(split < 0)
    if unlisted.size:
        findings.warnings.append(
            f"{unlisted.size:,} rows are in no list of `split`, and were left out, such as row {unlisted[0]}."
        )
    samples.keep(split >= 0, "`split`")


def _filter(samples: Samples, name: str, wanted: tuple[str, ...], findings: Findings) -> None:
    column = Column.of(samples.table, samples.name(name, "where"))
    matches = [first_match(text, list(wanted)) for text in column.texts]
    for value in wanted:
        if not any(first_match(text, [value]) is not None for text in column.texts):
            raise unknown(f"value in where.{name}:", value, column.texts)
    kept = np.array([match is not None for match in matches])[column.codes]
    if not kept.all():
        findings.notes.append(f"`where` dropped {(~kept).sum():,} rows whose '{column.name}' is not {some(wanted)}.")
    samples.keep(kept, "`where`")


def _as_keys(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Normalise the keys of a join, since a spreadsheet may have written the id 7 as 7.0."""
    return pc.replace_substring_regex(cells, r"^(\d+)\.0$", r"\1")


def _join(samples: Samples, join: Join, table: TextTable, findings: Findings) -> None:
    other = Samples(table)
    keys = [other.name(name, f"the join of {join.table}") for name in columns_in(join.key)]
    key = ", ".join(keys)
    pattern = join.matches or join.key
    ours = _as_keys(samples.filled_in(pattern, "join"))
    theirs = _as_keys(other.filled_in(join.key, "join"))
    counted = pc.value_counts(theirs.filter(pc.is_in(theirs, pc.unique(ours))))
    repeated = counted.filter(pc.greater(counted.field("counts"), 1))
    if len(repeated):
        value, count = repeated[0].as_py().values()
        raise UserError(
            f"Joining {join.table} would multiply rows: {len(repeated):,} value(s) of '{key}' are in it more than "
            f"once, such as '{value}' ({count} times). Make the table with repeats the main one."
        )
    rows = pc.fill_null(pc.index_in(ours, theirs.combine_chunks()), -1).to_numpy()
    lost = (rows < 0).sum()
    if lost:
        example = f"such as '{ours[int(rows.argmin())].as_py()}'"
        if join.unmatched is None:
            raise UserError(
                f"Joining {join.table} would lose {lost:,} of {len(rows):,} rows, whose '{key}' isn't in it, "
                f"{example}. To drop them, put `unmatched: drop` in the join."
            )
        findings.notes.append(
            f"{lost:,} rows have no match in {private(f'{join.table}, {example}')}, and were dropped."
        )
        samples.keep(rows >= 0, f"joining {join.table}")
    added = table.take(rows[rows >= 0])
    samples.keys += [*keys, *(samples.name(name, "join") for name in columns_in(pattern))]
    for name, cells in added.columns.items():
        same = samples.find(name)
        if same is None:
            samples.table.columns[name] = cells
            samples.table.places[name] = added.places[name]
        elif name not in keys and not cells.equals(samples.table.columns[same]):
            qualified = f"{Path(join.table).name}:{name}"
            samples.table.columns[qualified] = cells
            samples.table.places[qualified] = added.places[name]
            findings.warnings.append(
                f"The tables of a join differ in the column '{name}'. The joined one is {private(repr(qualified))}."
            )
    findings.notes += added.notes
    check_size("The joined table", 0, len(samples.table.columns))


def second_labelling(samples: Samples, description: Description, root: Path) -> tuple[Samples, Array, Array]:
    """Read the rows of a second labelling that match a sample.

    It also returns the number of each such row's key, and that of each sample's.
    """
    second = description.second_labelling
    assert second is not None
    other = Samples(read_table(root / second.table, layout_of(description, second, columns_in(second.key))))
    ours, theirs = (_as_keys(side.filled_in(second.key, "second_labelling")) for side in (samples, other))
    keys = pc.unique(ours)
    matches = pc.fill_null(pc.index_in(theirs, keys), -1).to_numpy()
    if (matches < 0).all():
        raise UserError(f"No row of {second.table} has the key of a sample, such as '{ours[0].as_py()}'.")
    other.take(np.flatnonzero(matches >= 0))
    return other, matches[matches >= 0], pc.index_in(ours, keys).to_numpy()
