"""What storing each sample's predictions costs: bytes a run on all of CUB, and time in the 24-run sweep."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.harness import workloads
from benchmarks.harness.measuring import CBMSWEEP, medians, process
from benchmarks.whole_sweep import STUDY, grid


def run(scratch: Path) -> Iterator[str]:
    numbers = count()

    def sweep(file: Path, *flags: object) -> Path:
        out = scratch / f"{next(numbers)}"
        process(*CBMSWEEP, "run", STUDY, "--data", file, "--out", out, "--address", "local", *flags)
        return out

    whole = scratch / "whole.npz"
    workloads.save(workloads.cub_shaped(), whole)
    keys = ["model.name=matryoshka", "model.nesting=8-16-24-32-64-112", "eval.policies=prefix,random,confidence,oracle"]
    out = sweep(whole, "--seeds", 1, *(word for key in keys for word in ("--set", key)))
    tables = ("predictions", "concept_predictions", "sample_scores", "breakdowns")
    sizes = {table: sum(file.stat().st_size for file in (out / table).iterdir()) / 1e6 for table in tables}
    listed = ", ".join(f"{table} {size:.2f}" for table, size in sizes.items())
    yield f"a run with six levels on data of CUB's shape: {sum(sizes.values()):.2f} MB ({listed})"

    data, origin = workloads.cub_features()
    file = scratch / "data.npz"
    workloads.save(data, file)
    on, off = medians(
        [partial(sweep, file, *grid(3), "--set", f"eval.predictions={kept}") for kept in (True, False)], 3
    )
    yield f"24 runs on {origin}: {on:.1f} s with predictions and {off:.1f} s without ({on / off - 1:+.1%})"
