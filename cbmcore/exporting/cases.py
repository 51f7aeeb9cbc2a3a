"""A table of samples to predict, each with any corrections of its own. It is read as the training table was."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cbmcore.config.errors import UserError, unknown
from cbmcore.data.dataset import Variable
from cbmcore.data.inputs import samples_of
from cbmcore.data.tables.assembly import Samples, columns_in
from cbmcore.data.tables.column import Column, Findings
from cbmcore.data.tables.description import CONCEPT, ColumnRules, Description
from cbmcore.data.tables.formats.parsers import read_table, text_of
from cbmcore.data.tables.formats.text_table import Layout, TextTable, is_text
from cbmcore.data.tables.inputs import InputReader
from cbmcore.data.tables.trained import Trained
from cbmcore.data.tables.variables import as_described
from cbmcore.data.words import first_match, fold
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.preparation import Sample

CORRECTION = "correct:"


@dataclass(frozen=True)
class Cases:
    """The rows of a table to predict."""

    samples: list[Sample]
    corrections: dict[str, list[str]]
    """By concept, a cell a sample. An empty one is no correction."""
    carried: dict[str, list[str]]
    """The columns that are neither features nor corrections, such as an id."""
    input_columns: tuple[str, ...] = ()
    """Those of them that hold the texts or the images."""
    refusals: Mapping[int, UserError] = field(default_factory=dict)
    """By position, the rows that may be no samples."""
    table: TextTable | None = None

    def pairs(self, common: dict[str, str]) -> Iterator[tuple[Sample | UserError, dict[str, str]]]:
        for row, sample in enumerate(self.samples):
            own = {name: cells[row] for name, cells in self.corrections.items() if cells[row]}
            yield self.refusals.get(row, sample), common | own


def trained_of(model: Predictor) -> Trained:
    blueprint = model.deployed.blueprint
    return Trained(blueprint.reading, blueprint.concepts, blueprint.target, blueprint.reads, blueprint.input_names)


def read_cases(path: Path, model: Predictor, column: str | None = None, encoding: str = "utf-8-sig") -> Cases:
    """Read a table of samples to predict.

    Only a column called `correct:CONCEPT` corrects, so that a table's own annotations can't do so unnoticed.
    """
    trained = trained_of(model)
    decimal = model.deployed.blueprint.decimal
    has_one_column = model.reads in ("images", "text")
    if column and not has_one_column:
        reads = "features" if model.reads == "features" else "several inputs"
        raise UserError(f"--column names a column of paths or texts, and this model reads {reads}.")
    landmarks = [column] if column else trained.input_columns
    advice = "--column names the column of paths or texts." if has_one_column else ""
    layout = Layout(landmarks, encoding, least_columns=1, decimal=decimal, keeps_doubtful_rows=True)
    layout = replace(layout, encoding_flag="--encoding ", header_advice=advice)
    if model.reads == "text" and path.suffix.lower() == ".txt":
        lines = [line.strip() for line in text_of(path, layout).split("\n") if line.strip()]
        if not lines or set(map(fold, lines[0].split("\t"))).isdisjoint(map(fold, landmarks)):
            return Cases(list(lines), {}, {"text": lines}, ("text",))
    table = read_table(path, layout)
    reader = _input_reader(path, Samples(table), trained, column, decimal)
    inputs = reader.read()

    corrected = {name: _concept_of(name, trained, path) for name in table.columns if fold(name).startswith(CORRECTION)}
    corrections = {
        c.name: _answers(Column.of(table, name, decimal), trained.cells_of(c)) for name, c in corrected.items()
    }
    spent = {*corrected, *map(reader.header_of, reader.features)}
    carried = {name: cells.to_pylist() for name, cells in table.columns.items() if name not in spent and is_text(cells)}
    names = [*(columns_in(pattern)[0] for pattern in reader.description.image), reader.description.text or ""]
    input_columns = tuple(filter(None, map(reader.samples.find, names)))
    return Cases(samples_of(inputs), corrections, carried, input_columns, _refusals(table), table)


def own_labels(cases: Cases, model: Predictor) -> dict[Variable, tuple[str, list[str]]]:
    """Find the columns in which a table gives the model's target or concepts: each one's header, and its cells.

    The cells are read by the training table's description. An empty one is unknown.
    """
    if cases.table is None:
        return {}
    trained = trained_of(model)
    headers = {fold(header): header for header in cases.carried}
    found = {}
    for variable in (trained.target, *trained.concepts):
        rules = trained.cells_of(variable)
        names = (rules.column, variable.name, "label" if variable is trained.target else CONCEPT + variable.name)
        header = next((headers[fold(name)] for name in names if name and fold(name) in headers), None)
        if header:
            column = Column.of(cases.table, header, model.deployed.blueprint.decimal)
            found[variable] = header, _answers(column, rules)
    return found


def _input_reader(path: Path, samples: Samples, trained: Trained, column: str | None, decimal: str) -> InputReader:
    named = {"text" if trained.reads == "text" else "image": samples.name(column, "--column")} if column else {}
    given = Description.model_validate({"table": path.name, "target": trained.target.name, "decimal": decimal} | named)
    description = trained.with_inputs(given, samples, path.parent)
    return InputReader(samples, description, path.parent, trained.input_names, is_strict=False)


def _concept_of(header: str, trained: Trained, path: Path) -> Variable:
    concepts = {fold(concept.name): concept for concept in trained.concepts}
    name = fold(header)[len(CORRECTION) :]
    if name not in concepts:
        raise unknown(f"concept in {path.name}:", name, [concept.name for concept in trained.concepts])
    return concepts[name]


def _answers(column: Column, cells: ColumnRules) -> list[str]:
    """Return a column of corrections as text. An empty or unknown cell is no answer.

    A cell that the description doesn't cover stays, so that it costs only its own row.
    """
    values = cells.values
    if values is not None and cells.other is None:
        known = as_described(column, ColumnRules(unknown=cells.unknown, exact=cells.exact), Findings())
        texts = np.array(known.texts, object)[~known.missing]
        values = values | {text: text for text in texts if first_match(text, list(values)) is None}
    column = as_described(column, cells.model_copy(update={"values": values, "blank": None}), Findings())
    texts = np.array(column.texts, object)
    if cells.kind == "continuous":
        texts = np.where(np.isnan(column.numbers), texts, column.numbers.astype(str))
    return np.where(column.missing, "", texts)[column.codes].tolist()


def _refusals(table: TextTable) -> dict[int, UserError]:
    fix = "If it is a sample, correct its cells or move it between two others."
    return {row: UserError(f"It may be a row of {what}, and no sample. {fix}") for row, what in table.doubts.items()}
