"""The report of one real run with 112 concepts and the default curves, copied as 1,000 configs of 5 seeds."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from benchmarks.harness import workloads
from benchmarks.harness.measuring import CBMSWEEP, process
from benchmarks.whole_sweep import STUDY
from cbmcore.store.reading import read_records
from cbmcore.store.record import write_record
from cbmcore.store.runs import tables_of
from cbmcore.store.writer import Store
from cbmcore.training.config import all_section_types

_KEYS = ("model.name=matryoshka", "eval.policies=prefix,random,confidence", "eval.every=5")


def _copy(one: Store, many: Store) -> None:
    """The report doesn't read the tables of predictions, so they are left out."""
    (record,) = read_records(one)
    row = one.row(one.run_ids()[0]) or {}
    tables = {name: one.read_table(name, row["run_id"]) for name in tables_of(row) if "predictions" not in name}
    entries = []
    for i in range(5000):
        for name, table in tables.items():
            ids = pa.repeat(f"{i}", len(table)).cast(table.schema.field(0).type)
            many.write_table(name, f"{i}", table.set_column(0, "run_id", ids))
        many.write_row(
            row | {"run_id": f"{i}", "config_id": f"{i // 5}", "train.lr": (1 + i // 5) / 1e4}, all_section_types()
        )
        labels = replace(record.entries[0].labels, seed=i % 5)
        entries.append(replace(record.entries[0], run_id=f"{i}", config_id=f"{i // 5}", labels=labels))
    write_record(many, replace(record, entries=entries))


def run(scratch: Path) -> Iterator[str]:
    file = scratch / "data.npz"
    workloads.save(workloads.cub_shaped((1200, 300, 1400), 50), file)
    flags = ["--seeds", 1, "--address", "local", *(word for key in _KEYS for word in ("--set", key))]
    process(*CBMSWEEP, "run", STUDY, "--data", file, "--out", scratch / "one", *flags)
    _copy(Store(scratch / "one"), Store(scratch / "many"))
    for state in ("before it has an index", "with the index that a sweep leaves"):
        time, memory, _ = process(sys.executable, "-m", "analysis.report", scratch / "many")
        yield f"5,000 runs, {state}: {time:.0f} s, {memory:.2f} GB"
