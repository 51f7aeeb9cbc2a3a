"""The commands that look at a dataset without training."""

import shlex
from pathlib import Path
from typing import Any

from analysis.render.formats import to_csv
from cbmcore import api
from cbmcore.base.errors import UserError
from sweeps.engine.commands.display import say, show_table


def _check_keys(values: dict[str, Any], *others: str) -> None:
    for key in values:
        if not key.startswith("data.") and key not in others:
            raise UserError(f"--set {key} has no effect here. This command takes {' and '.join(('data.*', *others))}.")


def describe_dataset(name: str, path: Path | None, values: dict[str, Any]) -> None:
    _check_keys(values)
    say(str(api.describe(name, path, **values)))


def write_description(name: str, path: Path | None, values: dict[str, Any], file: Path) -> None:
    from cbmcore.data.table.description import SUFFIXES
    from cbmcore.data.table.draft import draft

    if name not in ("table", "custom") or path is None or not path.is_file() or path.suffix.lower() in SUFFIXES:
        raise UserError("--write drafts a description from your own table. Give that with --data.")
    if file.suffix.lower() not in SUFFIXES or file.exists():
        raise UserError(f"--write {file} must name a new .yaml file.")
    if strangers := values.keys() - {"data.target", "data.encoding", "data.decimal"}:
        raise UserError(f"--set {min(strangers)} has no effect on a draft. Edit the draft instead.")
    encoding, decimal = values.get("data.encoding", "utf-8-sig"), values.get("data.decimal", "auto")
    text = draft(path, file.parent, values.get("data.target"), encoding, decimal)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")
    say(f"{text}\nWrote {file}. Next: cbmsweep describe --data {shlex.quote(str(file))}")


def rank_dataset(name: str, path: Path | None, values: dict[str, Any], split: str, out: Path | None) -> None:
    _check_keys(values, "model.order")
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
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(to_csv(table.round(8)), "utf-8")
    say(f"Wrote {out}: {len(table)} concepts ranked on {table.attrs['rows']:,} rows, in nats.")
