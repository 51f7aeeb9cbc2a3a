"""The evidence model on 112 concepts and 200 classes: a whole `information` curve."""

import resource
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cbmcore
from benchmarks.harness import workloads
from benchmarks.harness.measuring import call, seconds

_TEST_SAMPLES = 1508  # A quarter of CUB-200-2010.


def curve(file: str) -> None:
    """Prints its seconds, and the whole process's peak memory in GB."""
    trained = cbmcore.train({"data.name": "arrays", "model.name": "evidence", "train.epochs": 2}, file)
    time = seconds(partial(cbmcore.evaluate, trained, metrics=["correction_auc@information"]))
    print(time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)


def run(scratch: Path) -> Iterator[str]:
    data = workloads.cub_shaped((3620, 905, _TEST_SAMPLES))
    file = scratch / "data.npz"
    workloads.save(data, file)
    time, memory = map(float, call(curve, file)[2].split())
    yield f"the `information` curve of {_TEST_SAMPLES:,} samples: {time:.1f} s, {memory:.2f} GB"
