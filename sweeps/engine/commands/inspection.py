"""The commands that look at a dataset without training."""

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


def rank_dataset(name: str, path: Path | None, values: dict[str, Any], split: str, out: Path | None) -> None:
    _check_keys(values, "model.order")
    options = {key: value for key, value in values.items() if key != "model.order"}
    table = api.rank(name, path, split=split, order=str(values.get("model.order", "mrmr")), **options)
    for note in table.attrs["notes"]:
        say(f"Note: {note}")
    if out is None:
        rows = [(rank, concept, *(f"{v:.4f}" for v in nats)) for rank, concept, *nats in table.itertuples(index=False)]
        show_table(list(table.columns), rows)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(to_csv(table.round(8)), "utf-8")
    say(f"Wrote {out}: {len(table)} concepts ranked on {table.attrs['rows']:,} rows, in nats.")
