"""The commands that look at a dataset without training."""

import io
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from analysis.render.formats import to_csv
from cbmcore import api
from cbmcore.config.errors import UserError
from cbmcore.data.images.inputs import ImageArray, ImageFiles
from cbmcore.data.inputs import parts_of
from cbmcore.data.summary.contact_sheet import contact_sheet
from cbmcore.data.tables.description import SUFFIXES, read_description
from cbmcore.data.tables.source import DRAFT_KEYS
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.encoders.pipeline import preprocessing_for
from cbmcore.store.output import Output
from cbmcore.training.config import within
from sweeps.engine.display import say, show_table


def _check_keys(values: dict[str, Any], *others: str) -> None:
    for key in values:
        if not key.startswith("data.") and key not in others:
            raise UserError(f"--set {key} has no effect here. This command takes {' and '.join(('data.*', *others))}.")


def describe_dataset(name: str, path: Path | None, values: dict[str, Any]) -> None:
    _check_keys(values)
    say(str(api.describe(name, path, **values)))


def write_description(name: str, path: Path | None, values: dict[str, Any], file: Path, overwrite: bool) -> None:
    from cbmcore.data.tables.draft import draft

    if name not in ("table", "custom") or path is None or not path.is_file() or path.suffix.lower() in SUFFIXES:
        raise UserError("--write drafts a description from your own table. Give that with --data.")
    if file.suffix.lower() not in SUFFIXES:
        raise UserError(f"--write {file} must name a .yaml file.")
    unknown_names = values.keys() - {f"data.{key}" for key in DRAFT_KEYS}
    if unknown_names:
        raise UserError(f"--set {min(unknown_names)} has no effect on a draft. Edit the draft instead.")
    encoding = values.get("data.encoding", "utf-8-sig")
    decimal = values.get("data.decimal", "auto")
    text = draft(path, file.parent, values.get("data.target"), encoding, decimal)
    Output(overwrite, [path]).write_file(file, text.encode())
    say(f"{text}\nWrote {file}. Next: cbmsweep describe --data {shlex.quote(str(file))}")


def write_contact_sheet(name: str, path: Path | None, values: dict[str, Any], file: Path, overwrite: bool) -> None:
    if file.suffix.lower() != ".png":
        raise UserError(f"--sheet {file} must name a .png file.")
    data = {key: value for key, value in values.items() if not key.startswith("backbone.")}
    _check_keys(data, "backbone.*")
    dataset = api.load(name, path, **data)
    first = parts_of(dataset.inputs)[0]
    inputs = first.given
    if not isinstance(inputs, ImageFiles | ImageArray):
        raise UserError("--sheet draws images, and this data has none.")
    backbone = BackboneConfig.parse(within(values, "backbone")).resolve(inputs)
    buffer = io.BytesIO()
    with_it = replace(dataset.take(np.flatnonzero(first.is_present)), inputs=inputs)
    contact_sheet(with_it, preprocessing_for(backbone, inputs)).save(buffer, "PNG")
    images = inputs.paths() if isinstance(inputs, ImageFiles) else []
    Output(overwrite, [*_files_behind(path, values), *images]).write_file(file, buffer.getvalue())
    say(f"Wrote {file}: what {backbone.name} sees of the training images.")


def _files_behind(path: Path | None, values: dict[str, Any]) -> list[Path]:
    """The data, the tables and archives that a description names, and any file that a key names."""
    files = [path] if path else []
    if path and path.suffix.lower() in SUFFIXES and path.is_file():
        named = [path.parent / name for name in read_description(path).files()]
        files += [file for table in named for file in (table, *table.parents) if file.is_file()]
    return files + [Path(value) for value in values.values() if isinstance(value, str) and Path(value).is_file()]


def rank_dataset(
    name: str, path: Path | None, values: dict[str, Any], split: str, out: Path | None, output: Output
) -> None:
    _check_keys(values, "model.order")
    output = replace(output, inputs=[*output.inputs, *_files_behind(path, values)])
    if out:
        if out.suffix.lower() in Image.registered_extensions():  # It could be one of the data's images.
            raise UserError(f"--out {out} must name a .csv file.")
        output.check(out)
    options = {key: value for key, value in values.items() if key != "model.order"}
    table = api.rank(name, path, split=split, order=str(values.get("model.order", "mrmr")), **options)
    for note in table.attrs["notes"]:
        say(f"Note: {note}")
    for warning in table.attrs["warnings"]:
        say(f"Warning: {warning}")
    if out is None:
        rows = [(rank, concept, *(f"{v:.4f}" for v in nats)) for rank, concept, *nats in table.itertuples(index=False)]
        show_table(list(table.columns), rows)
        return
    output.write_file(out, to_csv(table.round(8)).encode())
    say(f"Wrote {out}: {len(table)} concepts ranked on {table.attrs['rows']:,} rows, in nats.")
