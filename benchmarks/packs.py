"""A grid of 32 runs on cached CUB features, from launch to results: in packs, against one run at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import workloads
from benchmarks.whole_sweep import grid, timed_sweep


def run(scratch: Path) -> Iterator[str]:
    data, origin = workloads.cub_features()
    file = scratch / "data.npz"
    workloads.save(data, file)
    rounds = [
        [timed_sweep(file, scratch / f"{size}-{number}", *grid(4), "--pack", size) for size in (16, 1)]
        for number in range(3)
    ]
    (packed, accuracy), (alone, accuracy_alone) = np.median(rounds, axis=0)
    yield (
        f"32 runs on {origin}: {packed:.1f} s in packs, accuracy {accuracy:.2%}. With --pack 1: {alone:.1f} s "
        f"({alone / packed:.2f}x), {accuracy_alone:.2%}"
    )
