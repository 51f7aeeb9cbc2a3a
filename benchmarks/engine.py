"""The engine's own cost per run, store included, over near-empty runs. Start-up is left out on both sides."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import pandas as pd

from benchmarks.harness import workloads
from benchmarks.harness.measuring import CBMSWEEP, call, process
from benchmarks.whole_sweep import STUDY
from sweeps.engine import cluster


def bare_tune(runs: str) -> None:
    with cluster.connected(None), tempfile.TemporaryDirectory() as scratch:
        from ray import tune

        results = tune.Tuner(
            lambda config: {"ended": time.time()},
            tune_config=tune.TuneConfig(num_samples=int(runs), reuse_actors=True),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()
        ends = [result.metrics["ended"] for result in results]
        print((max(ends) - min(ends)) / (len(ends) - 1))


def run(scratch: Path) -> Iterator[str]:
    file = scratch / "data.npz"
    workloads.save(workloads.cub_shaped((16, 8, 8), 4), file)
    yield f"bare Tune, 200 runs: {float(call(bare_tune, 200)[2].split()[-1]):.3f} s a run"
    for runs in (200, 2000):
        empty = ["--set", "train.epochs=1", "--set", "eval.policies=", "--set", "model.top_k=4", "--address", "local"]
        _, memory, _ = process(
            *CBMSWEEP, "run", STUDY, "--data", file, "--out", scratch / f"{runs}", "--seeds", runs, *empty
        )
        gaps = (
            pd.to_datetime(pd.read_parquet(scratch / f"{runs}/runs").finished)
            .sort_values()
            .diff()
            .dt.total_seconds()[1:]
        )
        halves = " and ".join(f"{fmean(half):.3f}" for half in (gaps[: runs // 2], gaps[runs // 2 :]))
        yield f"cbmsweep, {runs} runs: {gaps.mean():.3f} s a run ({halves} in its two halves), driver {memory:.2f} GB"
