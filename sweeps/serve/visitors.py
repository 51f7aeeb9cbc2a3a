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
from typing import Any

from pydantic import Base64Bytes, BaseModel, Field

from cbmcore.config.errors import UserError
from cbmcore.data.images.inputs import Region, open_image
from cbmcore.data.tables.description import FEATURE
from cbmcore.exporting.cases import read_cases, trained_of
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.preparation import PreparedSample, Sample
from sweeps.serve.journal import Sheet
from sweeps.serve.pile import headers_of, input_headers, views_of
from sweeps.serve.views import Case

MOST_MEGABYTES = 50
_MOST_LETTERS = 20_000
_MOST_CASES = 200
_FORM = "form.csv"
_LONGEST_SIDE = 2400


class Upload(BaseModel):
    """A visitor's file."""

    name: str = Field(max_length=300)
    content: Base64Bytes


class SampleRequest(BaseModel):
    """What a visitor has put into the form: images by the name of their view, a text, and features by column."""

    images: dict[str, Upload] = {}
    text: str = Field("", max_length=_MOST_LETTERS)
    cells: dict[str, str] = {}


@dataclass(frozen=True)
class FormField:
    """One input of the form for a row of features."""

    column: str
    label: str
    choices: tuple[str, ...]
    """Empty for a number."""


@dataclass(frozen=True)
class GivenCase:
    """A visitor's sample, with their answers."""

    case: Case
    pictures: dict[int, bytes]
    prepared: PreparedSample
    sheet: Sheet = field(default_factory=dict)


class GivenCases:
    """The newest samples that visitors have given. Each is known by a random key, which only its visitor has."""

    def __init__(self, model: Predictor) -> None:
        self._model = model
        self._cases: OrderedDict[str, GivenCase] = OrderedDict()
        self.lock = threading.Lock()
        """Held by whoever runs the model's encoder."""

    def __getitem__(self, key: str) -> GivenCase:
        given = self._cases.get(key)
        if given is None:
            raise UserError("The server no longer has this sample. Please give it again.")
        return given

    def add(self, sent: SampleRequest) -> Case:
        with TemporaryDirectory(prefix="cbmsweep-") as folder:
            files = {view: _saved(upload, Path(folder)) for view, upload in sent.images.items()}
            try:
                sample = self._sample(sent, files, Path(folder))
                pictures = {place: picture_of(self._model, sample, place) for place in views_of(self._model, sample)}
                with self.lock:
                    prepared = self._model.prepare(sample)
                    (encoded,) = self._model.encode_prepared([prepared], [sample])
            except UserError as error:
                message = str(error).replace(str(Path(folder) / _FORM), "The form")
                for view, file in files.items():
                    message = message.replace(str(file), sent.images[view].name)
                raise UserError(message) from None
        name = ", ".join(upload.name for upload in sent.images.values()) or "Your sample"
        case = Case(secrets.token_hex(), name, sample, encoded, {})
        with self.lock:
            self._cases[case.key] = GivenCase(case, pictures, prepared)
            if len(self._cases) > _MOST_CASES:
                self._cases.popitem(last=False)
        return case

    def _sample(self, sent: SampleRequest, files: dict[str, Path], folder: Path) -> Sample:
        parts: dict[str, Any] = {}
        for part in self._model.preparer.parts:
            if part.reads == "features":
                parts[part.name] = self._features(sent.cells, folder)
            else:
                parts[part.name] = files.get(part.name) if part.reads == "images" else sent.text.strip() or None
        return parts if self._model.reads == "several" else parts[""]

    def _features(self, cells: Mapping[str, str], folder: Path) -> Sample:
        """Read the form as `predict` reads a table."""
        row = {"row": "form"} | dict.fromkeys(input_headers(self._model)[: len(self._model.preparer.parts) - 1], "")
        row |= {field.column: cells.get(field.column, "") for field in form_fields(self._model)}
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_ALL).writerows([row, row.values()])
        (folder / _FORM).write_text(text.getvalue(), "utf-8")
        sample = read_cases(folder / _FORM, self._model).samples[0]
        return self._model.preparer.split(sample)[-1][1]  # type: ignore[return-value]


def _saved(upload: Upload, folder: Path) -> Path:
    """Write an upload under a name of ours, with its own suffix."""
    if len(upload.content) > MOST_MEGABYTES * 2**20:
        raise UserError(f"{upload.name} is over the limit of {MOST_MEGABYTES} MB.")
    suffix = Path(upload.name).suffix[:10]
    file = folder / (secrets.token_hex(4) + (suffix if suffix[1:].isalnum() else ""))
    file.write_bytes(upload.content)
    return file


def form_fields(model: Predictor) -> list[FormField]:
    """Return a field for each feature. The features that one column of words gave share a field."""
    last = model.preparer.parts[-1]
    if last.reads != "features":
        return []
    described = trained_of(model).description.features
    column_of = {f"{column}={word}": column for column, rules in described.items() for word in rules.categories}
    fields = {}
    for name in model.deployed.blueprint.input_names or headers_of(model, last):
        column = column_of.get(name, name)
        rules = described.get(column)
        choices = tuple(rules.values or rules.categories) if rules else ()
        fields[column] = FormField(column, column.removeprefix(FEATURE), choices)
    return list(fields.values())


def picture_of(model: Predictor, sample: Sample, place: int) -> bytes:
    """Return one of a sample's images as the model decodes it, as a JPEG without its metadata."""
    file = views_of(model, sample).get(place)
    preprocessing = file and model.preparer.parts[place].preprocessing
    if not preprocessing or not isinstance(file, Path | Region):
        raise UserError("This sample has no such image.")
    image = open_image(file, preprocessing.decoding)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.info.clear()
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
