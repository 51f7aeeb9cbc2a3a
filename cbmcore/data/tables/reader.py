"""A described table as a dataset."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbmcore.config.errors import UserError, some
from cbmcore.data.checks.copies import first_copies
from cbmcore.data.checks.leaks import equals_target
from cbmcore.data.dataset import SPLITS, TRAIN, Dataset, Variable
from cbmcore.data.inputs import Inputs, Vectors, parts_of
from cbmcore.data.ratings import Ratings, without_hedges
from cbmcore.data.tables.answer_rates import read_answer_rates
from cbmcore.data.tables.assembly import Samples, assemble, layout_of
from cbmcore.data.tables.column import Column, Findings
from cbmcore.data.tables.description import SPLIT_WORDS, Description
from cbmcore.data.tables.formats.parsers import read_table
from cbmcore.data.tables.formats.text_table import is_text
from cbmcore.data.tables.inputs import InputReader
from cbmcore.data.tables.raters import from_rows_of_raters, read_second_labelling, with_second_labelling
from cbmcore.data.tables.roles import ColumnUse, Overrides, Roles
from cbmcore.data.tables.times import time_ranks
from cbmcore.data.tables.trained import Trained, reading_of
from cbmcore.data.tables.unassigned import Role, described, is_named_like_a_subject, likely_role, repeated_rows
from cbmcore.data.tables.variables import (
    class_order,
    code_for_unknown,
    drops_rows,
    kept_rows,
    read_target,
    read_variables,
)
from cbmcore.data.words import first_match
from cbmcore.runtime.arrays import Array

MAX_CONCEPTS = 2000
_MOST_CODES = 12
_NEGLIGIBLE_REPEATS = 0.05


def read_dataset(
    description: Description,
    root: Path,
    overrides: Overrides | None = None,
    trained: Trained | None = None,
    advice: str = "",
) -> Dataset:
    """Read a table whose paths start from `root`.

    For a `trained` model, only its own inputs, concepts and target are read. `advice` ends the message about columns
    without a role.
    """
    findings = Findings()
    samples = assemble(description, root, findings, ["label", *trained.description.class_columns] if trained else [])
    if trained:
        description = trained.adapted(description, samples, root)
    roles = Roles(description, overrides or Overrides(), samples, is_trained=bool(trained))
    return _Reader(description, root, samples, roles, findings, trained, advice).read()


class _Reader:
    """Turns the columns of one table into a dataset's inputs, variables, split and subjects."""

    def __init__(
        self,
        description: Description,
        root: Path,
        samples: Samples,
        roles: Roles,
        findings: Findings,
        trained: Trained | None,
        advice: str,
    ) -> None:
        inputs = {"image": roles.image, "text": roles.text, "features": roles.features}
        self._description = description.model_copy(update=inputs)
        self._root = root
        self._samples = samples
        self._roles = roles
        self._findings = findings
        self._trained = trained
        self._advice = advice
        self._inputs = InputReader(samples, self._description, root, trained.input_names if trained else None)
        self._mistakes: list[str] = []
        self._without_role: list[str] = []

    def _column(self, name: str) -> Column:
        return Column.of(self._samples.table, name, self._description.decimal)

    def read(self) -> Dataset:
        dataset = self._rows()
        first_rows = np.arange(len(dataset))
        if self._roles.rater:
            samples = self._sample_of_each_row(dataset.inputs)
            dataset = from_rows_of_raters(dataset, samples, self._column(self._roles.rater))
            first_rows = np.sort(np.unique(samples, return_index=True)[1])
        if self._description.second_labelling:
            second = read_second_labelling(self._samples, self._description, self._root, self._roles, dataset)
            dataset = with_second_labelling(dataset, second.take(first_rows))
        return replace(dataset, answer_rates=self._answer_rates(dataset), reading=self._reading(dataset))

    def _rows(self) -> Dataset:
        """Read each row as a sample. In a table of raters, the rows' own targets are in its `ratings`."""
        roles = self._roles
        findings = self._findings
        self._check_count(len(roles.concepts))
        for use in (roles.target, *roles.concepts, *roles.nuisances):
            if drops_rows(use.cells):
                kept = kept_rows(self._column(use.column), use.cells, use is roles.target, findings)
                self._samples.keep(kept, f"the drops in '{use.column}'")
        cells = roles.target.cells
        if self._description.image_folders and cells.kind is None:
            cells = cells.model_copy(update={"kind": "categorical"})
        target, given = read_target(self._column(roles.target.column), cells, findings, of_raters=bool(roles.rater))
        labels = np.nan_to_num(given)
        concepts, answers = self._variables(roles.concepts, target, labels)
        nuisances, nuisance_values = self._variables(roles.nuisances, target, labels)
        self._refuse_mistakes()
        self._check_count(len(concepts))
        concept_values = without_hedges(answers, [concept.kind == "binary" for concept in concepts])
        has_hedges = concept_values is not answers
        inputs = self._inputs.read()
        time = self._description.time
        findings.notes += _notes_on_gaps(inputs)
        split = self._split()
        groups, subject_names = self._subjects()
        return Dataset(
            inputs,
            concepts,
            concept_values,
            target,
            labels,
            split,
            nuisances,
            without_hedges(nuisance_values, [nuisance.kind == "binary" for nuisance in nuisances]),
            notes=tuple(findings.notes),
            groups=groups,
            cautions=tuple(findings.warnings),
            other_columns=roles.other,
            is_from_text=True,
            has_independent_rows=roles.has_independent_rows,
            subgroups=tuple(map(self._subgroup, roles.subgroups)),
            comparators=tuple((name, self._comparator(name)) for name in roles.comparators),
            class_order=class_order(target, cells),
            subject_names=subject_names,
            row_numbers=next(iter(self._samples.table.places.values())).lines,
            ratings=Ratings(answers[:, None], given[:, None]) if roles.rater or has_hedges else None,
            times=time_ranks(self._column(roles.time), time.format) if time and roles.time else None,
        )

    def _check_count(self, concepts: int) -> None:
        if concepts > MAX_CONCEPTS or (concepts == 0 and not self._trained):
            raise UserError(
                f"The table has {concepts:,} concepts; it needs 1 to {MAX_CONCEPTS:,}. Input columns are named "
                "feature:NAME."
            )

    def _variables(self, uses: list[ColumnUse], target: Variable, labels: Array) -> tuple[tuple[Variable, ...], Array]:
        """Read columns as variables with their values. Mistakes are kept, so that one message names them all."""
        variables = []
        columns = []
        for use in uses:
            try:
                column = self._column(use.column)
                role = None if use.is_declared else likely_role(column, target.values)
                if role:
                    self._without_role.append(described(column, role))
                    continue
                for variable, values in read_variables(use.name, column, use.cells, self._findings):
                    if use.column == self._roles.target.column and equals_target(variable, values, target, labels):
                        self._findings.notes.append(f"'{variable.name}' is the target itself, so it is no concept.")
                        continue
                    variables.append(replace(variable, task_related=use.task_related))
                    columns.append(values.astype(np.float32, copy=False))
            except UserError as error:
                self._mistakes.append(str(error))
        values = np.empty((len(self._samples.table), len(columns)), np.float32, order="F")
        while columns:  # Emptied on the way, so that no column is held twice.
            values[:, len(columns) - 1] = columns[-1]
            columns.pop()
        return tuple(variables), values

    def _refuse_mistakes(self) -> None:
        lines = self._without_role + self._subjects_without_a_group()
        if lines:
            heading = (
                f"{len(lines)} column(s) need a role. A column is a concept unasked only if it is binary, or has a few "
                "values that many rows share. A description's key, or the prefix `concept:` in the header, settles it."
            )
            self._mistakes.insert(0, "\n  ".join([heading, some(lines, 200, "\n  ")]) + f"\n{self._advice}")
        if self._mistakes:
            raise UserError(some(self._mistakes, 50, "\n").strip())

    def _subjects_without_a_group(self) -> list[str]:
        """Describe each unread column that is named like a subject and repeats its values."""
        if self._description.group or self._description.image_folders or self._trained:
            return []
        lines = []
        for name, role in self._roles.other.items():
            is_unread = role in ("unused", "ignored", "join key") and is_text(self._samples.table.columns[name])
            if is_unread and is_named_like_a_subject(name) and not self._roles.rater:
                column = self._column(name)
                if repeated_rows(column) > (0 if role == "unused" else _NEGLIGIBLE_REPEATS * len(column.codes)):
                    keys = f"--set 'data.group={name}' says so, and data.group=none that the rows are independent."
                    lines.append(f"{described(column, Role.SUBJECT)} {keys}")
        return lines

    def _reading(self, dataset: Dataset) -> dict[str, object]:
        """Return what a model stores of how this table was read."""
        concepts = {}
        for use in self._roles.concepts:
            listed = [c.name.removeprefix(f"{use.name}::") for c in dataset.concepts if c.group == use.name != c.name]
            concepts[use.name] = use.cells.model_copy(update={"column": use.column, "categories": tuple(listed)})
        target = self._roles.target.cells.model_copy(update={"categories": dataset.class_order})
        read = {"target": target, "concepts": concepts, "features": self._inputs.features}
        return reading_of(self._description.model_copy(update=read))

    def _subgroup(self, name: str) -> tuple[Variable, Array]:
        """Read a subgroup's column. Many numbers, such as ages, are continuous, and anything else is categorical."""
        column = self._column(name)
        is_amount = len(column.spellings) > _MOST_CODES and column.holds_numbers
        return column.read(name, "continuous" if is_amount else "categorical")

    def _comparator(self, name: str) -> Array:
        column = self._column(name)
        is_no_score = np.isnan(column.numbers) | (np.arange(len(column.counts)) == code_for_unknown(column, True))
        if is_no_score.any():
            raise column.error(is_no_score, "is no score, and data.comparators needs a number in every row.")
        return column.numbers[column.codes]

    def _sample_of_each_row(self, inputs: Inputs) -> Array:
        """Give the rows of one sample one number: by the column that names samples, or else by their input."""
        if self._roles.sample:
            return self._column(self._roles.sample).codes
        if isinstance(inputs, Vectors) and not inputs.values.size:
            raise UserError(
                f"The column '{self._roles.rater}' names raters, but no input says which rows are one sample. Name the "
                f"column that does, in a description: `rater: {{column: {self._roles.rater}, sample: COLUMN}}`."
            )
        return first_copies(inputs)

    def _answer_rates(self, dataset: Dataset) -> Array | None:
        keys = self._description.answer_rates
        if keys is None:
            return None
        table = read_table(self._root / keys.table, layout_of(self._description, keys, [dataset.target.name]))
        left_out = [*self._samples.listed_classes, *self._samples.table.columns]
        return read_answer_rates(table, keys, dataset, self._description.decimal, left_out)

    def _split(self) -> Array:
        if self._samples.split is not None or self._roles.split is None:
            return np.full(len(self._samples.table), TRAIN) if self._samples.split is None else self._samples.split
        column = self._column(self._roles.split)
        given = self._description.split
        words = given.values if given and given.values else SPLIT_WORDS
        matches = [first_match(text, list(words)) for text in column.texts]
        if None in matches:
            fix = "Say what it means in a description, as in `split: {column: fold, values: {0: train, 1: test}}`."
            raise column.error(np.array([match is None for match in matches]), f"is not train, val or test. {fix}")
        return np.array([SPLITS.index(words[match or ""]) for match in matches])[column.codes]

    def _subjects(self) -> tuple[Array, Array] | tuple[None, None]:
        """Return each row's subject as a number, and as a name. The order of the rows decides neither."""
        if self._roles.group is None:
            return None, None
        column = self._column(self._roles.group)
        given = self._description.group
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
        blanks = np.flatnonzero(column.missing[column.codes])
        if blanks.size:
            self._findings.notes.append(f"{blanks.size:,} rows have no '{column.name}'. Each is a subject of its own.")
            groups[blanks] = groups.max() + 1 + np.arange(blanks.size)
        return groups, np.where(column.missing, "", subjects.to_numpy(zero_copy_only=False))[column.codes]


def _notes_on_gaps(inputs: Inputs) -> list[str]:
    notes = []
    for part in parts_of(inputs):
        if not part.is_present.all():
            notes.append(f"{(~part.is_present).sum():,} row(s) have no '{part.name}'. The model is told which.")
        if isinstance(part.given, Vectors) and part.given.gaps:
            names = some(repr(part.given.names[place]) for place in part.given.gaps)
            notes.append(
                f"{np.isnan(part.given.values).sum():,} empty cell(s) of {names} "
                "are filled with the training mean. The model is also told which cells were empty."
            )
    return notes
