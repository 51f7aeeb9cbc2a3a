"""How soon the light commands answer."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness.measuring import CBMSWEEP, medians, process


def run(scratch: Path) -> Iterator[str]:
    process(*CBMSWEEP, "run", "minimal_spiral", "--preset", "smoke", "--address", "local", "--out", scratch)
    commands = ["--help", "list", f"status {scratch}", "run demo --dry-run", "run mcbm_cub --preset paper --dry-run"]
    for command, time in zip(
        commands, medians([partial(process, *CBMSWEEP, *c.split()) for c in commands], 3), strict=True
    ):
        yield f"cbmsweep {command.removesuffix(str(scratch))}: {time:.2f} s"
