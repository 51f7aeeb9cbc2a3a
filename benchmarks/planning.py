"""A dry run of a large grid, from the command to its end."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import workloads
from benchmarks.harness.measuring import CBMSWEEP, process
from benchmarks.whole_sweep import STUDY


def run(scratch: Path) -> Iterator[str]:
    file = scratch / "data.npz"
    workloads.save(workloads.cub_shaped((160, 80, 80), 4), file)

    def seconds(points: int) -> float:
        rates, dropouts = (",".join(str((i + 1) / 1000) for i in range(count)) for count in (points // 100, 100))
        grid = ["--grid", f"train.lr={rates}", "--grid", f"model.dropout={dropouts}", "--seeds", 1]
        flags = ["--data", file, "--out", scratch / "out", "--address", "local", "--dry-run"]
        return process(*CBMSWEEP, "run", STUDY, *flags, *grid)[0]

    least = seconds(100)
    for points in (2000, 20_000):
        time = seconds(points)
        yield f"{points:,} points: {time:.1f} s, or {1000 * (time - least) / (points - 100):.2f} ms a further point"
