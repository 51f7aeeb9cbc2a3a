"""24 runs on cached CUB features, from launch to results, with a correction curve each.

The others are Ray's documented recipe, a `TorchTrainer` in each Tune trial, and a serial pytorch-concepts loop.
"""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
import torch

from benchmarks import plain_torch, workloads
from benchmarks.measuring import CBMSWEEP, call, process
from sweeps.engine import cluster

WEIGHTS, SEEDS, EPOCHS = (0.05, 0.1, 0.2, 0.3, 0.5, 1, 2, 3), 3, 60
STUDY = Path(__file__).with_name("study.py")
GRID = [
    "--grid",
    f"model.concept_weight={','.join(map(str, WEIGHTS))}",
    "--seeds",
    SEEDS,
    "--set",
    f"train.epochs={EPOCHS}",
]


def _one_run(file: str, weight: float, seed: int, peer: bool) -> list[float]:
    torch.manual_seed(seed)
    train, test = plain_torch.tensors(file, 0), plain_torch.tensors(file, 2)
    shape = train[0].shape[1], train[1].shape[1], int(train[2].max()) + 1
    model = plain_torch.Peer("cbm", *shape) if peer else plain_torch.BareCbm(*shape)
    list(plain_torch.epochs(model, train, EPOCHS, weight))
    return [plain_torch.accuracy(model, test, k) for k in range(shape[1] + 1)]


def serial_peer(file: str) -> None:
    print(fmean(_one_run(file, weight, seed, True)[0] for weight, seed in itertools.product(WEIGHTS, range(SEEDS))))


def ray_recipe(file: str) -> None:
    with cluster.connected(None), tempfile.TemporaryDirectory() as scratch:
        import ray.train.torch
        from ray import tune
        from ray.tune.integration.ray_train import TuneReportCallback

        def work(config: dict[str, Any]) -> None:
            ray.train.report({"accuracy": _one_run(file, config["weight"], config["seed"], False)[0]})

        def trial(config: dict[str, Any]) -> None:
            name = f"run-{config['weight']}-{config['seed']}"
            settings = ray.train.RunConfig(name, scratch, callbacks=[TuneReportCallback()])
            ray.train.torch.TorchTrainer(work, train_loop_config=config, run_config=settings).fit()

        # Its trials take no CPU from their workers, so every core trains.
        results = tune.Tuner(
            tune.with_resources(trial, {"node:__internal_head__": 0.001}),
            param_space={"weight": tune.grid_search(list(WEIGHTS)), "seed": tune.grid_search(list(range(SEEDS)))},
            tune_config=tune.TuneConfig(max_concurrent_trials=int(ray.cluster_resources()["CPU"]), reuse_actors=True),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()
        print(fmean(result.metrics["accuracy"] for result in results))


def run(scratch: Path) -> Iterator[str]:
    data, origin = workloads.cub_features()
    workloads.save(data, file := scratch / "data.npz")
    mine = process(*CBMSWEEP, "run", STUDY, "--data", file, "--out", scratch / "out", "--address", "local", *GRID)[0]
    accuracy = pd.read_parquet(scratch / "out/metrics").query("split == 'test' and metric == 'accuracy'").value.mean()
    yield f"cbmsweep on {origin}: {mine:.1f} s, accuracy {accuracy:.1%}"
    for other in (serial_peer, ray_recipe):
        time, _, output = call(other, file)
        yield f"{other.__name__}: {time:.1f} s ({time / mine:.1f}x), accuracy {float(output.split()[-1]):.1%}"
