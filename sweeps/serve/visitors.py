"""Samples that visitors give the page themselves: a file, a text or a form. Nothing of them is saved."""

import csv
import io
import secrets
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from cbmcore.config.errors import UserError
from cbmcore.data.images.inputs import Region, open_image
from cbmcore.data.tables.description import FEATURE
from cbmcore.exporting.cases import read_cases, trained_of
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.preparation import Sample
from sweeps.serve.journal import Sheet
from sweeps.serve.pile import input_headers
from sweeps.serve.views import Case

MOST_MEGABYTES = 50
_MOST_CASES = 200
_LONGEST_SIDE = 2400


@dataclass(frozen=True)
class Field:
    """One input of the form for a row of features."""

    column: str
    label: str
    choices: tuple[str, ...]
    """Empty for a number."""


@dataclass(frozen=True)
class GivenCase:
    """A visitor's sample, with their answers."""

    case: Case
    picture: bytes
    sheet: Sheet = field(default_factory=dict)


class GivenCases:
    """The newest samples that visitors have given. Each is known by a random key, which only its visitor has."""

    def __init__(self, model: Predictor) -> None:
        self._model = model
        self._cases: OrderedDict[str, GivenCase] = OrderedDict()
        self._lock = threading.Lock()

    def __getitem__(self, key: str) -> GivenCase:
        given = self._cases.get(key)
        if given is None:
            raise UserError("The server no longer has this sample. Please give it again.")
        return given

    def add_image(self, name: str, content: bytes) -> Case:
        with TemporaryDirectory(prefix="cbmsweep-") as folder:
            file = Path(folder) / f"upload{Path(name).suffix if Path(name).suffix[1:].isalnum() else ''}"[:40]
            file.write_bytes(content)
            try:
                return self._add(name, file, picture_of(self._model, file))
            except UserError as error:
                raise UserError(str(error).replace(str(file), name)) from None

    def add_text(self, text: str) -> Case:
        return self._add("Your text", text)

    def add_row(self, cells: Mapping[str, str]) -> Case:
        """Read the form as `predict` reads a table."""
        columns = [field.column for field in form_fields(self._model)]
        text = io.StringIO()
        rows = [["row", *columns], ["form", *(cells.get(column, "") for column in columns)]]
        csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
        with TemporaryDirectory(prefix="cbmsweep-") as folder:
            table = Path(folder) / "form.csv"
            table.write_text(text.getvalue(), "utf-8")
            try:
                sample = read_cases(table, self._model).samples[0]
            except UserError as error:
                raise UserError(str(error).replace(str(table), "The form")) from None
        return self._add("Your row", sample)

    def _add(self, name: str, sample: Sample, picture: bytes = b"") -> Case:
        with self._lock:
            case = Case(secrets.token_hex(), name, sample, self._model.encode(sample), {})
            self._cases[case.key] = GivenCase(case, picture)
            if len(self._cases) > _MOST_CASES:
                self._cases.popitem(last=False)
        return case


def form_fields(model: Predictor) -> list[Field]:
    """Return a field for each feature. The features that one column of words gave share a field."""
    if model.reads != "features":
        return []
    described = trained_of(model).description.features
    column_of = {f"{column}={word}": column for column, rules in described.items() for word in rules.categories}
    fields = {}
    for name in model.deployed.blueprint.input_names or input_headers(model):
        column = column_of.get(name, name)
        rules = described.get(column)
        choices = tuple(rules.values or rules.categories) if rules else ()
        fields[column] = Field(column, column.removeprefix(FEATURE), choices)
    return list(fields.values())


def picture_of(model: Predictor, sample: Sample) -> bytes:
    """Return an image as the model decodes it, as a JPEG without its metadata."""
    preprocessing = model.deployed.blueprint.preprocessing
    if not preprocessing or not isinstance(sample, Path | Region):
        raise UserError("This sample is no image.")
    image = open_image(sample, preprocessing.decoding)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.info.clear()
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
