"""Each baseline's training and its default correction curves on cached CUB features, on all cores."""

from collections.abc import Iterator
from pathlib import Path

import cbmcore
from benchmarks import workloads
from benchmarks.measuring import call
from cbmcore.built_in import MODELS
from cbmcore.evaluation.evaluator import EvalConfig, Evaluation
from sweeps.protocols import LIGHT_BASELINES


def train_and_correct(name: str, file: str) -> None:
    light = {key: value for key, value in LIGHT_BASELINES.items() if key in MODELS[name].Config.dotted_keys()}
    run = cbmcore.train({"data.name": "arrays", "model.name": name, "train.epochs": 36} | light, file)
    evaluation = Evaluation(run)
    for part in EvalConfig(metrics=()).parts():
        evaluation.measure(part, "test", LIGHT_BASELINES["eval.repeats"])


def run(scratch: Path) -> Iterator[str]:
    data, origin = workloads.cub_features()
    workloads.save(data, file := scratch / "data.npz")
    for name in ("cbm", "hard", "cem", "ecbm", "arcbm", "scbm"):
        time, memory, _ = call(train_and_correct, name, file)
        yield f"{name} on {origin}, at the quick preset's sizes: {time:.0f} s, {memory:.2f} GB"
