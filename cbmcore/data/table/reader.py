"""A described table as a dataset."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError, some
from cbmcore.data.dataset import SPLITS, TRAIN, Dataset, Variable
from cbmcore.data.inputs import ImageFiles, Inputs, Texts, Vectors
from cbmcore.data.table.assembly import Samples, assemble, second_labelling
from cbmcore.data.table.column import Column
from cbmcore.data.table.description import SPLIT_WORDS, Description
from cbmcore.data.table.findings import Findings
from cbmcore.data.table.roles import Overrides, Roles, Use
from cbmcore.data.table.variables import drops_rows, kept_rows, read_target, read_variables
from cbmcore.data.words import first_match, fold

MAX_CONCEPTS = 2000


def read_dataset(description: Description, root: Path, overrides: Overrides | None = None) -> Dataset:
    """`root` is the folder that the description's paths start from."""
    findings = Findings()
    samples = assemble(description, root, findings)
    return _Reader(description, root, samples, Roles(description, overrides or Overrides(), samples), findings).read()


class _Reader:
    """Turns the columns of one table into a dataset's inputs, variables, split and subjects."""

    def __init__(self, description: Description, root: Path, samples: Samples, roles: Roles, findings: Findings):
        self._description, self._root, self._samples = description, root, samples
        self._roles, self._findings = roles, findings
        self._mistakes: list[str] = []

    def _column(self, name: str) -> Column:
        return Column.of(self._samples.table, name, self._description.decimal)

    def read(self) -> Dataset:
        roles, findings = self._roles, self._findings
        if not 0 < len(roles.concepts) <= MAX_CONCEPTS:
            raise UserError(
                f"The table has {len(roles.concepts):,} concept columns; it needs 1 to {MAX_CONCEPTS:,}. "
                "Input columns are named feature:NAME."
            )
        for use in (roles.target, *roles.concepts, *roles.nuisances):
            if drops_rows(use.cells):
                kept = kept_rows(self._column(use.column), use.cells, use is roles.target, findings)
                self._samples.keep(kept, f"the drops in '{use.column}'")
        target, labels = read_target(self._column(roles.target.column), roles.target.cells, findings)
        inputs, split, groups = self._inputs(), self._split(), self._groups()
        if groups is None:
            self._suggest_groups(len(target.values))
        concepts, nuisances = self._variables(roles.concepts), self._variables(roles.nuisances)
        if self._mistakes:
            more = [f"... and {len(self._mistakes) - 50} more columns."] if len(self._mistakes) > 50 else []
            raise UserError("\n".join(self._mistakes[:50] + more))
        if len(concepts[0]) > MAX_CONCEPTS:
            raise UserError(f"The table's lists make {len(concepts[0]):,} concepts; the limit is {MAX_CONCEPTS:,}.")
        second = self._second_labels(concepts[0]) if self._description.second_labelling else None
        return Dataset(
            inputs,
            *concepts,
            target,
            labels,
            split,
            *nuisances,
            notes=tuple(findings.notes),
            groups=groups,
            cautions=findings.warnings,
            other_columns=roles.other,
            second_labels=second,
            is_from_text=True,
        )

    def _variables(self, uses: list[Use]) -> tuple[tuple[Variable, ...], Array]:
        """The columns as variables, and their values. Mistakes are kept, so that one message names them all."""
        variables, columns = [], []
        for use in uses:
            try:
                for variable, values in read_variables(use.name, self._column(use.column), use.cells, self._findings):
                    variables.append(replace(variable, task_related=use.task_related))
                    columns.append(values.astype(np.float32, copy=False))
            except UserError as error:
                self._mistakes.append(str(error))
        return tuple(variables), _side_by_side(columns, len(self._samples.table), "F")

    def _second_labels(self, concepts: tuple[Variable, ...]) -> Array:
        """Each column is read as the first labelling's was. A concept that it lacks stays unknown."""
        other, rows = second_labelling(self._samples, self._description, self._root)
        values = np.full((len(other.table) + 1, len(concepts)), np.nan, np.float32)  # Row −1 is for the unlabelled.
        place = {fold(concept.name): j for j, concept in enumerate(concepts)}
        for use in self._roles.concepts:
            if (name := other.find(use.column)) is None:
                continue
            first = concepts[place[fold(use.name)]] if fold(use.name) in place else None
            cells = use.cells.model_copy(update={"kind": first.kind}) if first else use.cells
            column = Column.of(other.table, name, self._description.decimal)
            for variable, second in read_variables(use.name, column, cells, Findings()):
                if (j := place.get(fold(variable.name))) is not None:
                    values[:-1, j] = _recoded(second, variable, concepts[j], column)
        self._findings.notes.append(f"{(rows >= 0).sum():,} samples have a second labelling.")
        return values[rows]

    def _inputs(self) -> Inputs:
        roles, samples = self._roles, self._samples
        if samples.images is not None:
            return ImageFiles(self._root, samples.images)
        if roles.image:
            paths = pc.replace_substring(samples.filled_in(roles.image, "image"), "\\", "/")
            return ImageFiles(self._root, np.array(paths.to_pylist(), object))
        if roles.text:
            return Texts(np.array(samples.filled_in(f"{{{roles.text}}}", "text").to_pylist(), object), roles.text)
        columns: dict[str, Array] = {}
        for name in roles.features:
            try:
                columns |= self._feature(self._column(name))
            except UserError as error:
                self._mistakes.append(str(error))
        names = tuple(columns)
        return Vectors(_side_by_side([columns.pop(name) for name in names], len(samples.table), "C"), names)

    def _feature(self, column: Column) -> dict[str, Array]:
        """A column of words that `features` names gives one input a category."""
        if self._roles.has_named_features and np.isnan(column.numbers).all():
            variable, values = replace(column, unknown=()).read(column.name, "categorical")
            return {f"{column.name}={word}": values == code for code, word in enumerate(variable.values)}
        if column.missing.any():
            raise column.error(column.missing, "is empty, which an input may not be. Fill it or delete the row.")
        return {column.name: column.read(column.name, "continuous")[1].astype(np.float32)}

    def _split(self) -> Array:
        if self._samples.split is not None or self._roles.split is None:
            return np.full(len(self._samples.table), TRAIN) if self._samples.split is None else self._samples.split
        column, given = self._column(self._roles.split), self._description.split
        words = given.values if given and given.values else SPLIT_WORDS
        matches = [first_match(text, list(words)) for text in column.texts]
        if None in matches:
            fix = "Say what it means in a description, as in `split: {column: fold, values: {0: train, 1: test}}`."
            raise column.error(np.array([match is None for match in matches]), f"is not train, val or test. {fix}")
        return np.array([SPLITS.index(words[match or ""]) for match in matches])[column.codes]

    def _groups(self) -> Array | None:
        """Numbered in the order of their names, so that the order of the rows doesn't decide the split."""
        if self._roles.group is None or self._description.group is None:
            return None
        column, pattern = self._column(self._roles.group), self._description.group.pattern
        subjects = pc.utf8_lower(column.spellings)
        if pattern:
            try:
                subjects = pc.struct_field(pc.extract_regex(column.spellings, f"(?P<subject>{pattern})"), "subject")
            except pa.ArrowInvalid as error:
                raise UserError(f"group.pattern: {error}. Write any brackets as (?:...).") from None
        is_unnamed = pc.fill_null(pc.equal(subjects, ""), True).to_numpy(zero_copy_only=False) | column.missing
        if is_unnamed.any():
            raise column.error(is_unnamed, "names no subject, and `group` needs one for every row.")
        subjects = pc.replace_substring_regex(subjects, r"^(\d+)\.0$", r"\1")
        return pc.rank(subjects, tiebreaker="dense").to_numpy()[column.codes]

    def _suggest_groups(self, classes: int) -> None:
        """Also for a column that is left out: its subjects would still be in train and in test."""
        unused = [name for name, role in self._roles.other.items() if role in ("ignored", "unused", "join key")]
        found = []
        for name in [*unused, *(use.column for use in (*self._roles.concepts, *self._roles.nuisances))]:
            column = self._column(name)
            if column.may_name_subjects and len(column.spellings) != classes:
                found.append(column)
        if found:
            columns = some(f"'{column.name}' ({len(column.spellings):,} of them)" for column in found)
            self._findings.warn(
                f"Ids repeat in {columns}. If they name subjects, rows of one subject may be in train and in test, "
                f"which inflates every score. Keep each in one split: --set 'data.group={found[0].name}'."
            )


def _recoded(values: Array, variable: Variable, like: Variable, column: Column) -> Array:
    """Categories by their numbers in another column."""
    if variable.kind != "categorical":
        return values
    matches = [first_match(word, list(like.values)) for word in variable.values]
    if None in matches:
        word = variable.values[matches.index(None)]
        raise UserError(f"{column.places.files[0]}, column '{column.name}': the first labelling has no value '{word}'.")
    codes = np.array([*(like.values.index(match or "") for match in matches), np.nan])
    return codes[np.nan_to_num(values, nan=-1).astype(int)]


def _side_by_side(columns: list[Array], rows: int, order: str) -> Array:
    """[rows, len(columns)]. The list is emptied on the way, so that no column is held twice."""
    values = np.empty((rows, len(columns)), np.float32, order="F" if order == "F" else "C")
    while columns:
        values[:, len(columns) - 1] = columns[-1]
        columns.pop()
    return values
