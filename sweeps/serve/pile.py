"""The samples of `serve --data`, the least sure first."""

import os
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from cbmcore.config.digests import bytes_digest
from cbmcore.config.errors import UserError, some
from cbmcore.data.images.decoding import ImageSearch
from cbmcore.data.images.inputs import Region
from cbmcore.data.tables.description import CONCEPT, FEATURE
from cbmcore.data.words import fold
from cbmcore.exporting.cases import Cases, read_cases
from cbmcore.exporting.inference import Encoded
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.preparation import Sample
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.progress import progress
from cbmcore.store.output import Output
from sweeps.engine.display import say
from sweeps.serve.answers import LABEL, Answers

MOST_SAMPLES = 50_000
_BATCH = 32


@dataclass(frozen=True)
class Case:
    """One sample, ready to be corrected."""

    sample: Sample
    encoded: Encoded
    key: str = ""
    """The hash under which its answers are saved. Empty if they aren't."""


@dataclass(frozen=True)
class LabellingQueue:
    """The cases to go through, and their saved answers."""

    cases: list[Case]
    answers: Answers


def load_queue(
    model: Predictor, data: Path, labels: Path, overwrite: bool, column: str | None, encoding: str
) -> LabellingQueue:
    if labels.suffix.lower() != ".csv":
        raise UserError(f"--labels {labels} must name a .csv file.")
    output = Output(overwrite, [data] if data.is_file() else [])
    output.check(labels)
    given = _read(model, data, column, encoding)
    if not 0 < len(given.samples) <= MOST_SAMPLES:
        raise UserError(f"{data} has {len(given.samples):,} samples, and the page takes 1 to {MOST_SAMPLES:,}.")
    keys = [_key(model, sample) for sample in given.samples]
    # A column of yes and no is a concept unasked. Any other must say that it is one.
    headers = {c.name: CONCEPT + c.name for c in model.deployed.blueprint.concepts if c.kind != "binary"}
    answers = Answers(labels, _columns(model, given, labels.absolute().parent), keys, output, headers)

    cases = []
    starts = range(0, len(keys), _BATCH)
    problems = [f"row {row + 1}: {error}" for row, error in given.refusals.items()]
    for start in progress(starts, "Encoding", len(starts)):
        prepared: dict[int, Array] = {}
        for row in sorted(set(range(start, min(start + _BATCH, len(keys)))) - set(given.refusals)):
            try:
                prepared[row] = model.prepare(given.samples[row])
            except UserError as error:
                problems.append(f"row {row + 1}: {error}")
        encoded = model.encode_prepared(list(prepared.values())) if prepared else []
        cases += [Case(given.samples[row], state, keys[row]) for row, state in zip(prepared, encoded, strict=True)]
    if not cases:
        raise UserError(f"No sample of {data} can be read: {some(problems, 3)}")
    if problems:
        say(f"Note: {len(problems):,} sample(s) can't be read, and are left out: {some(problems, 3)}")
    return LabellingQueue(sorted(cases, key=lambda case: model.predict(case.encoded).probability or 0), answers)


def _read(model: Predictor, data: Path, column: str | None, encoding: str) -> Cases:
    if data.is_file():
        return read_cases(data, model, column, encoding)
    if not data.is_dir() or model.reads != "images":
        accepted = "a table, or a folder of images" if model.reads == "images" else "a table"
        raise UserError(f"--data {data} must be {accepted}.")
    search = ImageSearch()
    images: list[Sample] = list(islice(search.below(data), MOST_SAMPLES + 1))
    for note in search.notes():
        say(f"Note: {note}")
    return Cases(images, {}, {})


def _key(model: Predictor, sample: Sample) -> str:
    if isinstance(sample, Region):
        return bytes_digest(f"{_key(model, sample.path)} {sample.box}".encode())
    if isinstance(sample, Path):
        return bytes_digest(sample.read_bytes() if sample.is_file() else bytes(sample))
    return bytes_digest(sample.encode() if isinstance(sample, str) else np.asarray(sample, np.float32).tobytes())


def _columns(model: Predictor, given: Cases, folder: Path) -> pd.DataFrame:
    """The table's own columns, with its inputs and its class under the names that `cbmsweep run custom` looks for."""
    blueprint = model.deployed.blueprint
    inputs: dict[str, list[str]]
    if model.reads == "features":
        names = blueprint.input_names or tuple(map(str, range(blueprint.vector_size)))
        names = tuple(name if fold(name).startswith(FEATURE) else FEATURE + name for name in names)
        values = np.stack(given.samples).T  # type: ignore[arg-type]
        inputs = {
            name: [str(v) if np.isfinite(v) else "" for v in cells] for name, cells in zip(names, values, strict=True)
        }
    elif model.reads == "text":
        inputs = {"text": list(map(str, given.samples))}
    else:
        inputs = {"image": [Path(os.path.relpath(str(path), folder)).as_posix() for path in given.samples]}
    carried = {name: cells for name, cells in given.carried.items() if name != given.input_column}
    targets = [name for wanted in (blueprint.target.name, LABEL) for name in carried if fold(name) == fold(wanted)]
    labels = carried.pop(targets[0]) if targets else [""] * len(given.samples)
    return pd.DataFrame(carried | inputs | {LABEL: labels}, dtype=object)
