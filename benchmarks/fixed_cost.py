"""What any sweep costs: two near-empty runs from launch to exit, against the last release, and again with none left."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.harness import released, workloads
from benchmarks.harness.measuring import medians, process

_STUDY = """
from sweeps import Arm, Study

keys = {"data.name": "table", "model.name": "cbm", "train.epochs": 1, "eval.policies": "", "eval.metrics": ""}
STUDY = Study("?", [Arm("cbm")], keys, seeds=2)
"""


def run(scratch: Path) -> Iterator[str]:
    table = scratch / "table.parquet"
    workloads.save_as_table(workloads.cub_shaped((64, 16, 16), 4), table)
    study = scratch / "empty.py"
    study.write_text(_STUDY)
    sides = released.sides(scratch)
    numbers = count()

    def sweep(code: Path, name: str = "") -> None:
        out = scratch / (name or f"out-{next(numbers)}")
        process(*released.cbmsweep_of(code), "run", study, "--data", table, "--address", "local", "--out", out)

    before, now = medians([partial(sweep, code) for code in sides.values()], 3)
    yield f"{now:.1f} s, against {before:.1f} s at {released.COMMIT} ({now / before:.2f} of it)"
    yield f"with nothing left to do: {medians([partial(sweep, sides['now'], 'out-1')], 3)[0]:.1f} s"
