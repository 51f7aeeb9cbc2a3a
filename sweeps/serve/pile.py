"""The samples of `serve --data`, with whatever their table already says of them."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

from cbmcore.config.digests import bytes_digest, digest
from cbmcore.config.errors import UserError
from cbmcore.data.images.decoding import ImageSearch
from cbmcore.data.images.inputs import Region
from cbmcore.data.tables.description import FEATURE, IMAGE, TEXT
from cbmcore.data.tables.raters import TABLE_RATER
from cbmcore.data.words import fold
from cbmcore.exporting.cases import Cases, own_labels, read_cases, trained_of
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.preparation import OneSample, Sample
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.runtime.progress import progress
from sweeps.engine.display import say
from sweeps.serve.journal import Sheet
from sweeps.serve.questions import Questionnaire

MOST_SAMPLES = 50_000
RATER = "rater"


class Pile:
    """The samples to label, each known by its key. Rows with the same input are one sample.

    `folder` is where the table of labels lies, from which its paths start.
    """

    def __init__(self, model: Predictor, questionnaire: Questionnaire, cases: Cases, folder: Path) -> None:
        self._model = model
        self._cases = cases
        self._folder = folder
        self.notes = [f"Row {row + 1} is left out. {error}" for row, error in cases.refusals.items()]
        self._rows: dict[str, list[int]] = {}
        for row, key in enumerate(_keys(model, cases.samples)):
            if row not in cases.refusals:
                self._rows.setdefault(key, []).append(row)
        self.keys = list(self._rows)

        labels = own_labels(cases, model)
        self._labels = [(questionnaire.by_variable[variable], cells) for variable, (_, cells) in labels.items()]
        described_rater = trained_of(model).description.rater
        rater_names = {RATER, fold(described_rater.column if described_rater else RATER)}
        rater_header = next((header for header in cases.carried if fold(header) in rater_names), "")
        self._raters = cases.carried.get(rater_header)
        used = {*cases.input_columns, rater_header, *(header for header, _ in labels.values())}
        self._carried = {header: cells for header, cells in cases.carried.items() if header not in used}

    def __contains__(self, key: str) -> bool:
        return key in self._rows

    def sample(self, key: str) -> Sample:
        return self._cases.samples[self._rows[key][0]]

    def name(self, key: str) -> str:
        """Return what a person would call the sample: its file's name, or its place in the table."""
        files = [Path(str(image)).name for image in views_of(self._model, self.sample(key)).values()]
        return ", ".join(files) or f"Row {self._rows[key][0] + 1}"

    def cells(self, key: str) -> Sheet:
        """Return the columns that are the same for all of a sample's raters: its input, and such as an id."""
        row = self._rows[key][0]
        carried = {header: cells[row] for header, cells in self._carried.items()}
        return carried | input_cells(self._model, self.sample(key), self._folder)

    def own_sheets(self, key: str) -> dict[str, Sheet]:
        """Return the classes and concepts that the table came with, by rater."""
        sheets: dict[str, Sheet] = {}
        for row in self._rows[key]:
            rater = (self._raters[row] if self._raters else "") or TABLE_RATER
            given = {question.column: question.spelling(cells[row]) for question, cells in self._labels if cells[row]}
            if rater in sheets and sheets[rater] != given:  # The table lists the sample twice, and disagrees.
                rater = f"{rater} row {row + 1}"
            if given:
                sheets[rater] = given
        return sheets


def read_samples(model: Predictor, data: Path, column: str | None, encoding: str) -> Cases:
    """Read a table, or find the images below a folder."""
    if data.is_file():
        cases = read_cases(data, model, column, encoding)
    elif data.is_dir() and model.reads == "images":
        search = ImageSearch()
        cases = Cases(list(islice(search.below(data), MOST_SAMPLES + 1)), {}, {})
        for note in search.notes():
            say(f"Note: {note}")
    else:
        accepted = "a table, or a folder of images" if model.reads == "images" else "a table"
        raise UserError(f"--data {data} must be {accepted}.")
    if not 0 < len(cases.samples) <= MOST_SAMPLES:
        raise UserError(f"{data} has {len(cases.samples):,} samples, and the page takes 1 to {MOST_SAMPLES:,}.")
    return cases


def _keys(model: Predictor, samples: list[Sample]) -> list[str]:
    if model.reads in ("text", "features"):
        return list(map(key_of, samples))
    with ThreadPoolExecutor() as pool:
        return list(progress(pool.map(key_of, samples), "Reading the files", len(samples)))


def key_of(sample: Sample) -> str:
    """Return the hash of a sample's content, or for a file that can't be read, of its path."""
    if isinstance(sample, Mapping):
        return digest(*(None if part is None else key_of(part) for part in sample.values()))
    if isinstance(sample, Region):
        return bytes_digest(f"{key_of(sample.path)} {sample.box}".encode())
    if isinstance(sample, Path):
        try:
            return bytes_digest(sample.read_bytes())
        except OSError:
            return bytes_digest(bytes(sample))
    return bytes_digest(sample.encode() if isinstance(sample, str) else np.asarray(sample, np.float32).tobytes())


def views_of(model: Predictor, sample: Sample) -> dict[int, OneSample]:
    """Return the images that a sample has, by their place among the model's inputs."""
    parts = enumerate(model.preparer.split(sample))
    return {place: given for place, (part, given) in parts if part.reads == "images" and given is not None}


def headers_of(model: Predictor, part: Pipeline) -> list[str]:
    """Return the columns of one of a model's inputs, under the names that `cbmsweep run custom` looks for."""
    if part.reads == "features":
        names = model.deployed.blueprint.input_names or map(str, range(part.vector_size))
        return [name if name.lower().startswith(FEATURE) else FEATURE + name for name in names]
    prefix = TEXT if part.reads == "text" else IMAGE
    return [prefix + part.name if part.name else prefix.removesuffix(":")]


def input_headers(model: Predictor) -> list[str]:
    return [header for part in model.preparer.parts for header in headers_of(model, part)]


def input_cells(model: Predictor, sample: Sample, folder: Path) -> Sheet:
    """Return a sample's inputs as a table in `folder` holds them."""
    cells = []
    for part, given in model.preparer.split(sample):
        if part.reads == "features":
            cells += [str(value) if np.isfinite(value) else "" for value in np.asarray(given, np.float32)]
        elif given is None or part.reads == "text":
            cells.append(str(given or ""))
        else:
            cells.append(Path(os.path.relpath(str(given), folder)).as_posix())
    return dict(zip(input_headers(model), cells, strict=True))
