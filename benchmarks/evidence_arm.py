"""The arm `evidence` of `mcbm_cub --preset quick` on birds200, with a third of its runs, beside the release's."""

import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.harness import released
from benchmarks.harness.measuring import process

FLAGS = ("--preset", "quick", "--arm", "evidence", "--samples", 5, "--seeds", 1, "--address", "local")


def run(scratch: Path) -> Iterator[str]:
    root = os.environ.get("CBMSWEEP_TEST_DATA")
    if not root:
        yield "skipped, since CBMSWEEP_TEST_DATA names no folder with birds200/"
        return
    seconds = []
    for side, code in released.sides(scratch).items():
        data = Path(root, "birds200", "with_people.yaml" if side == "now" else "dataset.yaml")
        out = scratch / f"results of {side}"
        process(*released.cbmsweep_of(code), "run", "mcbm_cub", "--data", data, "--out", out, *FLAGS)
        seconds.append(pd.read_parquet(out / "runs").seconds.sum())
    before, now = seconds
    yield f"its runs take {now:.0f} s in all, against {before:.0f} s at {released.COMMIT} ({now / before:.2f} of it)"
