"""The commands that look at a dataset without training."""

from pathlib import Path

import numpy as np
import pandas as pd

from analysis.render.formats import to_csv
from cbmcore.base.errors import UserError
from cbmcore.base.ranges import Value
from cbmcore.built_in import SOURCES
from cbmcore.data.dataset import Dataset
from cbmcore.data.describe import describe, warnings
from cbmcore.data.inputs import ImageFiles
from cbmcore.data.ordering import rank_concepts
from cbmcore.data.source import DataSource, load_annotations, with_validation
from cbmcore.training.config import within
from sweeps.engine.commands.display import say, show_table


def _open(
    name: str, path: Path | None, values: dict[str, Value], others: tuple[str, ...] = ()
) -> tuple[DataSource, Dataset]:
    for key in values:
        if not key.startswith("data.") and key not in others:
            raise UserError(f"--set {key} has no effect here. This command takes {' and '.join(('data.*', *others))}.")
    name = "table" if name == "custom" else name
    source = SOURCES[name].parse(within(values, "data") | {"name": name})
    dataset = load_annotations(source, path)
    for note in dataset.notes:
        say(f"Note: {note}")
    return source, dataset


def describe_dataset(name: str, path: Path | None, values: dict[str, Value]) -> None:
    dataset = with_validation(*_open(name, path, values))
    facts = describe(dataset)
    if isinstance(dataset.inputs, ImageFiles):
        facts["Images"] = f"{dataset.inputs.present().sum():,} of {len(dataset):,} are present"
    for heading, fact in facts.items():
        say(f"{heading:<20} {fact}")
    for warning in warnings(dataset):
        say(f"Warning: {warning}")


def rank_dataset(name: str, path: Path | None, values: dict[str, Value], split: str, out: Path | None) -> None:
    _, dataset = _open(name, path, values, ("model.order",))
    rows = np.arange(len(dataset)) if split == "all" else dataset.rows("train")
    table = pd.DataFrame(rank_concepts(dataset, str(values.get("model.order", "mrmr")), 0, rows).table(dataset))
    if out is None:
        show_table(
            list(table.columns),
            ((r, c, *(f"{v:.4f}" for v in rest)) for r, c, *rest in table.itertuples(index=False)),
        )
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(to_csv(table.round(8)), "utf-8")
    say(f"Wrote {out}: {len(table)} concepts ranked on {len(rows):,} rows, in nats.")
