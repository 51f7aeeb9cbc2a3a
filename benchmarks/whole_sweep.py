"""24 and 96 runs on cached CUB features, from launch to results, with a correction curve each.

The other side is a serial pytorch-concepts loop.
"""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import pandas as pd
import torch

from benchmarks.harness import plain_torch, workloads
from benchmarks.harness.measuring import CBMSWEEP, call, process

WEIGHTS = (0.05, 0.1, 0.2, 0.3, 0.5, 1, 2, 3)
SEEDS = (3, 12)
EPOCHS = 60
STUDY = Path(__file__).parent / "harness/study.py"


def grid(seeds: int) -> list[object]:
    """The flags of a sweep of eight runs a seed."""
    weights = ",".join(map(str, WEIGHTS))
    return ["--grid", f"model.concept_weight={weights}", "--seeds", seeds, "--set", f"train.epochs={EPOCHS}"]


def timed_sweep(file: Path, out: Path, *flags: object) -> tuple[float, float]:
    """Its seconds, and its mean test accuracy."""
    seconds = process(*CBMSWEEP, "run", STUDY, "--data", file, "--out", out, "--address", "local", *flags)[0]
    return seconds, pd.read_parquet(out / "metrics").query("split == 'test' and metric == 'accuracy'").value.mean()


def _one_run(file: str, weight: float, seed: int) -> list[float]:
    torch.manual_seed(seed)
    train = plain_torch.tensors(file, 0)
    test = plain_torch.tensors(file, 2)
    shape = train[0].shape[1], train[1].shape[1], int(train[2].max()) + 1
    model = plain_torch.Peer("cbm", *shape)
    list(plain_torch.epochs(model, train, EPOCHS, weight))
    return [plain_torch.accuracy(model, test, k) for k in range(shape[1] + 1)]


def serial_peer(file: str) -> None:
    """The smaller sweep is the start of the larger. Prints the time and the mean accuracy at the end of each."""
    accuracies = []
    for seed, weight in itertools.product(range(max(SEEDS)), WEIGHTS):
        accuracies.append(_one_run(file, weight, seed)[0])
        if len(accuracies) / len(WEIGHTS) in SEEDS:
            print(time.time(), fmean(accuracies))


def run(scratch: Path) -> Iterator[str]:
    data, origin = workloads.cub_features()
    file = scratch / "data.npz"
    workloads.save(data, file)
    ours = [timed_sweep(file, scratch / f"{seeds}", *grid(seeds)) for seeds in SEEDS]
    started = time.time()
    lines = call(serial_peer, file)[2].splitlines()[-len(SEEDS) :]
    for seeds, (seconds, accuracy), line in zip(SEEDS, ours, lines, strict=True):
        ended, their_accuracy = map(float, line.split())
        yield (
            f"{seeds * len(WEIGHTS)} runs on {origin}: {seconds:.1f} s, accuracy {accuracy:.1%}. A serial "
            f"pytorch-concepts loop: {ended - started:.1f} s ({(ended - started) / seconds:.1f}x), {their_accuracy:.1%}"
        )
