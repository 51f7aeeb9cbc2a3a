"""A described table as a dataset."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError, some
from cbmcore.data.copies import first_copies
from cbmcore.data.dataset import SPLITS, TRAIN, Dataset, Variable
from cbmcore.data.inputs import ImageFiles, Inputs, Texts, Vectors
from cbmcore.data.leaks import equals_target
from cbmcore.data.ratings import Ratings
from cbmcore.data.table.answer_rates import read_answer_rates
from cbmcore.data.table.assembly import Samples, assemble, columns_in, layout_of, second_labelling
from cbmcore.data.table.column import Column
from cbmcore.data.table.description import SPLIT_WORDS, Cells, Description
from cbmcore.data.table.features import number_features, word_features
from cbmcore.data.table.findings import Findings
from cbmcore.data.table.folders import beside_their_tables
from cbmcore.data.table.raters import by_sample, from_rows_of_raters, rater_order, with_second_labelling
from cbmcore.data.table.roles import Overrides, Roles, Use
from cbmcore.data.table.structured import embedded_images
from cbmcore.data.table.subjects import numbers_rows, subject_columns
from cbmcore.data.table.variables import drops_rows, kept_rows, read_target, read_variables
from cbmcore.data.table_formats import read_table
from cbmcore.data.text_table import is_text
from cbmcore.data.words import first_match, fold

MAX_CONCEPTS, _MOST_CODES = 2000, 12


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
        dataset, first_rows = self._rows(), None
        if self._roles.rater:
            samples = self._sample_of_each_row(dataset.inputs)
            dataset = from_rows_of_raters(dataset, samples, self._column(self._roles.rater))
            first_rows = np.sort(np.unique(samples, return_index=True)[1])
        if self._description.second_labelling:
            second = self._second_labelling(dataset)
            dataset = with_second_labelling(dataset, second if first_rows is None else second.take(first_rows))
        return replace(dataset, answer_rates=self._answer_rates(dataset))

    def _rows(self) -> Dataset:
        """Read each row as a sample. In a table of raters, the rows' own targets are in its `ratings`."""
        roles, findings = self._roles, self._findings
        if not roles.least_concepts <= len(roles.concepts) <= MAX_CONCEPTS:
            raise UserError(
                f"The table has {len(roles.concepts):,} concept columns; it needs 1 to {MAX_CONCEPTS:,}. "
                "Input columns are named feature:NAME."
            )
        for use in (roles.target, *roles.concepts, *roles.nuisances):
            if drops_rows(use.cells):
                kept = kept_rows(self._column(use.column), use.cells, use is roles.target, findings)
                self._samples.keep(kept, f"the drops in '{use.column}'")
        target, given = read_target(self._column(roles.target.column), roles.target.cells, findings, bool(roles.rater))
        labels = np.nan_to_num(given)
        inputs, split = self._inputs(), self._split()
        if roles.finds_subjects and not self._mistakes:
            self._find_subjects(target, labels, inputs)
        groups = self._groups()
        concepts = self._variables(roles.concepts, partial(self._is_no_concept, target, labels))
        nuisances = self._variables(roles.nuisances)
        if self._mistakes:
            more = [f"... and {len(self._mistakes) - 50} more columns."] if len(self._mistakes) > 50 else []
            raise UserError("\n".join(self._mistakes[:50] + more))
        if not roles.least_concepts <= len(concepts[0]) <= MAX_CONCEPTS:
            raise UserError(f"The table's columns make {len(concepts[0]):,} concepts; it needs 1 to {MAX_CONCEPTS:,}.")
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
            ratings=Ratings(concepts[1][:, None], given[:, None]) if roles.rater else None,
            is_from_text=True,
            subgroups=tuple(map(self._subgroup, roles.subgroups)),
            has_independent_rows=roles.has_independent_rows,
        )

    def _variables(
        self, uses: list[Use], is_left_out: Callable[[Use, Variable, Array], bool] = lambda *read: False
    ) -> tuple[tuple[Variable, ...], Array]:
        """The columns as variables, and their values. Mistakes are kept, so that one message names them all."""
        variables, columns = [], []
        for use in uses:
            try:
                for variable, values in read_variables(use.name, self._column(use.column), use.cells, self._findings):
                    if not is_left_out(use, variable, values):
                        variables.append(replace(variable, task_related=use.task_related))
                        columns.append(values.astype(np.float32, copy=False))
            except UserError as error:
                self._mistakes.append(str(error))
        return tuple(variables), _side_by_side(columns, len(self._samples.table), "F")

    def _is_no_concept(self, target: Variable, labels: Array, use: Use, variable: Variable, values: Array) -> bool:
        if use.column == self._roles.target.column and equals_target(variable, values, target, labels):
            self._findings.notes.append(f"'{variable.name}' is the target itself, so it is no concept.")
            return True
        if use.cells.kind is None and numbers_rows(variable, values):
            self._roles.other[use.column] = "row number"
            keep = f"--set 'data.continuous={use.column}' keeps it"
            self._findings.notes.append(f"'{use.column}' only numbers the rows, so it is no concept. {keep}.")
            return True
        return False

    def _subgroup(self, name: str) -> tuple[Variable, Array]:
        """Many numbers, such as ages, are continuous. Anything else is a set of categories."""
        column = self._column(name)
        is_amount = len(column.spellings) > _MOST_CODES and not np.isnan(column.numbers[~column.missing]).any()
        return column.read(name, "continuous" if is_amount else "categorical")

    def _sample_of_each_row(self, inputs: Inputs) -> Array:
        """Give the rows of one sample one number: by the column that names samples, or else by their input."""
        if self._roles.sample:
            return self._column(self._roles.sample).codes
        if isinstance(inputs, ImageFiles):
            return np.unique(inputs.names, return_inverse=True)[1]
        if isinstance(inputs, Vectors) and not inputs.values.size:
            raise UserError(
                f"The column '{self._roles.rater}' names raters, but no input says which rows are one sample. Name the "
                f"column that does, in a description: `rater: {{column: {self._roles.rater}, sample: COLUMN}}`."
            )
        return first_copies(inputs)

    def _second_labelling(self, first: Dataset) -> Ratings:
        """Read each column as the first labelling's was. A concept that it lacks stays unknown."""
        other, keys, key_of_each_row = second_labelling(self._samples, self._description, self._root)
        decimal = self._description.decimal
        concepts = np.full((len(other.table), len(first.concepts)), np.nan, np.float32)
        place = {fold(concept.name): j for j, concept in enumerate(first.concepts)}
        for use in self._roles.concepts:
            if (name := other.find(use.column)) is None:
                continue
            like = first.concepts[place[fold(use.name)]] if fold(use.name) in place else None
            cells = use.cells.model_copy(update={"kind": like.kind}) if like else use.cells
            column = Column.of(other.table, name, decimal)
            for variable, values in read_variables(use.name, column, cells, Findings()):
                if (j := place.get(fold(variable.name))) is not None:
                    concepts[:, j] = _recoded(values, variable, first.concepts[j], column)

        targets = np.full(len(other.table), np.nan)
        if name := other.find(self._roles.target.column):
            column = Column.of(other.table, name, decimal)
            cells = self._roles.target.cells.model_copy(update={"kind": first.target.kind})
            variable, values = read_target(column, cells, Findings(), of_raters=True)
            targets = _recoded(values, variable, first.target, column)

        rater = other.find(self._roles.rater or "rater")
        order = rater_order(keys, Column.of(other.table, rater) if rater else None)
        by_key = (by_sample(values, keys, order, key_of_each_row.max() + 1) for values in (concepts, targets))
        return Ratings(*by_key).take(key_of_each_row)

    def _answer_rates(self, dataset: Dataset) -> Array | None:
        keys = self._description.answer_rates
        if keys is None:
            return None
        table = read_table(self._root / keys.table, layout_of(self._description, keys, [dataset.target.name]))
        left_out = [*self._samples.listed_classes, *self._samples.table.columns]
        return read_answer_rates(table, keys, dataset, self._description.decimal, left_out)

    def _inputs(self) -> Inputs:
        roles, samples = self._roles, self._samples
        if samples.images is not None:
            return ImageFiles(self._root, samples.images)
        if roles.image:
            names = [samples.name(name, "image") for name in columns_in(roles.image)]
            if len(names) == 1 and not is_text(samples.table.columns[names[0]]):
                return embedded_images(samples.table, names[0])
            paths = pc.replace_substring(samples.filled_in(roles.image, "image"), "\\", "/").to_numpy()
            return ImageFiles(
                self._root, beside_their_tables(paths, samples.split, self._description.table, self._root)
            )
        if roles.text:
            return Texts(np.array(samples.filled_in(f"{{{roles.text}}}", "text").to_pylist(), object), roles.text)
        columns: dict[str, Array] = {}
        for name in roles.features:
            try:
                columns |= self._features(name)
            except UserError as error:
                self._mistakes.append(str(error))
        if gaps := {name: count for name, values in columns.items() if (count := np.isnan(values).sum())}:
            self._findings.notes.append(
                f"{sum(gaps.values()):,} empty cell(s) of {some(map(repr, gaps))} are filled with the training mean. "
                "The model is also told which cells were empty."
            )
        features = tuple(columns)
        values = _side_by_side([columns.pop(name) for name in features], len(samples.table), "C")
        return Vectors(values, features, self._description.decimal)

    def _features(self, name: str) -> dict[str, Array]:
        """A column of words that `features` names gives one input a category."""
        features = number_features(self._samples.table, name, self._description.decimal)
        for feature, values in features.items():
            if np.isfinite(values).any() and not np.isinf(values).any():
                continue
            column = self._column(name)
            if column.missing.all() or np.isnan(values).all():
                raise UserError(f"The input '{feature}' is empty. Leave it out: --set 'data.ignore={name}'.")
            if feature == name and self._roles.has_named_features and not np.isfinite(values).any():
                return word_features(column)
            is_bad = np.isin(np.arange(len(column.counts)), column.codes[np.isinf(values)])
            raise column.error(is_bad, "is not a number. Correct the cell.")
        return features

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
        if self._roles.group is None:
            return None
        column, given = self._column(self._roles.group), self._description.group
        subjects = pc.utf8_lower(column.spellings)
        if given and given.pattern:
            try:
                subjects = pc.struct_field(
                    pc.extract_regex(column.spellings, f"(?P<subject>{given.pattern})"), "subject"
                )
            except pa.ArrowInvalid as error:
                raise UserError(f"group.pattern: {error}. Write any brackets as (?:...).") from None
        is_unnamed = pc.fill_null(pc.equal(subjects, ""), True).to_numpy(zero_copy_only=False) & ~column.missing
        if is_unnamed.any():
            raise column.error(is_unnamed, "names no subject by the `pattern` of `group`.")
        subjects = pc.replace_substring_regex(subjects, r"^(\d+)\.0$", r"\1")
        groups = pc.rank(subjects, tiebreaker="dense").to_numpy().astype(np.int64)[column.codes]
        if (blanks := np.flatnonzero(column.missing[column.codes])).size:
            self._findings.notes.append(f"{blanks.size:,} rows have no '{column.name}'. Each is a subject of its own.")
            groups[blanks] = groups.max() + 1 + np.arange(blanks.size)
        return groups

    def _find_subjects(self, target: Variable, labels: Array, inputs: Inputs) -> None:
        """Group by a column that plainly names subjects, and refuse if one may."""
        roles = self._roles
        names = [name for name, role in roles.other.items() if role in ("ignored", "unused", "join key")]
        names += [
            use.column for use in (*roles.concepts, *roles.nuisances) if use.cells == Cells(column=use.cells.column)
        ]
        if not (found := subject_columns(self._samples.table, names, target, labels, inputs)):
            return
        name = found[0].column.name
        if len(found) == 1 and found[0].is_plain:
            roles.group, roles.other[name] = name, "group"
            roles.concepts = [use for use in roles.concepts if use.column != name]
            self._findings.notes.append(
                f"{found[0]}. So it is taken to name subjects, and each stays in one split. If the rows are "
                "independent, add --set data.group=none."
            )
            return
        raise UserError(
            f"The column {'. The column '.join(map(str, found))}. If it names subjects, such as patients, one subject "
            f"in train and in test would inflate every score: add --set 'data.group={name}'. If the rows are "
            "independent, add --set data.group=none."
        )


def _recoded(values: Array, variable: Variable, like: Variable, column: Column) -> Array:
    """Categories by their numbers in another column."""
    if variable.kind != "categorical":
        return values
    matches = [first_match(word, list(like.values)) for word in variable.values]
    if None in matches:
        word = variable.values[matches.index(None)]
        row = int((values == matches.index(None)).argmax())
        raise UserError(f"{column.places[row]}, column '{column.name}': the first labelling has no value '{word}'.")
    codes = np.array([*(like.values.index(match or "") for match in matches), np.nan])
    return codes[np.nan_to_num(values, nan=-1).astype(int)]


def _side_by_side(columns: list[Array], rows: int, order: str) -> Array:
    """[rows, len(columns)]. The list is emptied on the way, so that no column is held twice."""
    values = np.empty((rows, len(columns)), np.float32, order="F" if order == "F" else "C")
    while columns:
        values[:, len(columns) - 1] = columns[-1]
        columns.pop()
    return values
