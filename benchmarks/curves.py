"""How the time of a nested model's correction curves grows with the number of concepts, on one thread."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import cbmcore
from benchmarks.harness import workloads
from benchmarks.harness.measuring import medians


def run(scratch: Path) -> Iterator[str]:
    torch.set_num_threads(1)
    times = []
    for concepts in (112, 1120):
        file = scratch / f"{concepts}.npz"
        workloads.save(workloads.cub_shaped((1200, 300, 1400), 50, concepts), file)
        trained = cbmcore.train({"data.name": "arrays", "model.name": "matryoshka", "train.epochs": 2}, file)
        curves = partial(cbmcore.evaluate, trained, metrics=["correction_auc@prefix", "correction_auc@random"])
        times += medians([curves], 3)
        yield f"{concepts:,} concepts, full and matched heads: {times[-1]:.2f} s ({times[-1] / times[0]:.1f}x)"
