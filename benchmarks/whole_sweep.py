"""24 runs on cached CUB features, from launch to results, with a correction curve each.

The other side is a serial pytorch-concepts loop.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import pandas as pd
import torch

from benchmarks.harness import plain_torch, workloads
from benchmarks.harness.measuring import CBMSWEEP, call, process

WEIGHTS, SEEDS, EPOCHS = (0.05, 0.1, 0.2, 0.3, 0.5, 1, 2, 3), 3, 60
STUDY = Path(__file__).parent / "harness/study.py"
GRID = [
    "--grid",
    f"model.concept_weight={','.join(map(str, WEIGHTS))}",
    "--seeds",
    SEEDS,
    "--set",
    f"train.epochs={EPOCHS}",
]


def _one_run(file: str, weight: float, seed: int) -> list[float]:
    torch.manual_seed(seed)
    train, test = plain_torch.tensors(file, 0), plain_torch.tensors(file, 2)
    shape = train[0].shape[1], train[1].shape[1], int(train[2].max()) + 1
    model = plain_torch.Peer("cbm", *shape)
    list(plain_torch.epochs(model, train, EPOCHS, weight))
    return [plain_torch.accuracy(model, test, k) for k in range(shape[1] + 1)]


def serial_peer(file: str) -> None:
    print(fmean(_one_run(file, weight, seed)[0] for weight, seed in itertools.product(WEIGHTS, range(SEEDS))))


def run(scratch: Path) -> Iterator[str]:
    data, origin = workloads.cub_features()
    workloads.save(data, file := scratch / "data.npz")
    mine = process(*CBMSWEEP, "run", STUDY, "--data", file, "--out", scratch / "out", "--address", "local", *GRID)[0]
    accuracy = pd.read_parquet(scratch / "out/metrics").query("split == 'test' and metric == 'accuracy'").value.mean()
    yield f"cbmsweep on {origin}: {mine:.1f} s, accuracy {accuracy:.1%}"
    time, _, output = call(serial_peer, file)
    yield f"a serial pytorch-concepts loop: {time:.1f} s ({time / mine:.1f}x), accuracy {float(output.split()[-1]):.1%}"
