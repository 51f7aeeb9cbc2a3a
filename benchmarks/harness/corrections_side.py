"""One side of the `curves` and `baselines` benchmarks. It runs as a script, on this code or on the released one."""

import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

import cbmcore


def _measurer(run: Any, repeats: int) -> Callable[[str], dict[str, float]]:
    """Gives the mean of each curve of a policy."""
    evaluation: Any = import_module("cbmcore.evaluation")
    if hasattr(evaluation, "Evaluation"):
        released = evaluation.Evaluation(run, repeats=repeats)
        return lambda policy: _means(released.blocks(f"policy:{policy}", "test"))
    current = import_module("cbmcore.evaluation.evaluator").Evaluation(run)
    find_part = import_module("cbmcore.evaluation.catalogue").find_part
    return lambda policy: _means(current.measure(find_part(f"policy:{policy}"), "test", repeats).other_rows)


def _means(tables: Any) -> dict[str, float]:
    curves = [columns for name, columns in tables if name == "interventions"]
    return {f"{own['policy']} {own['head']}": float(own["accuracy"].mean()) for own in curves}


def main(configs: str, table: str, policies: str, repeats: str, threads: str) -> None:
    """Prints for each config the seconds of training, the seconds of all curves, and each curve's mean."""
    torch.set_num_threads(int(threads))
    cbmcore.train({"data.name": "table", "model.name": "cbm", "train.epochs": 1}, table)  # For its imports.
    started = time.perf_counter()
    cbmcore.load("table", table)
    reading = time.perf_counter() - started
    for config in json.loads(configs):
        started = time.perf_counter()
        run = cbmcore.train(config, table)
        trained, measure = time.perf_counter(), _measurer(run, int(repeats))
        means = {name: mean for policy in policies.split(",") for name, mean in measure(policy).items()}
        print(json.dumps([trained - started - reading, time.perf_counter() - trained, means]))


if __name__ == "__main__":
    main(*sys.argv[1:])
