"""An epoch on cached features of the full CUB's shape, on one thread, against pytorch-concepts."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import cbmcore
from benchmarks.harness import plain_torch, workloads
from benchmarks.harness.measuring import medians
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import Trainer
from cbmcore.training.run import Run

EPOCHS = 10
CONCEPT_WEIGHT = 0.1
# The peer's CEM has one embedding of 16 a concept and ours has two, so two of 9 is the same size.
# Of four rates from 2.5e-4 to 2e-3, 1e-3 was the best on validation for both.
MODELS: dict[str, dict[str, Any]] = {
    "cbm": {"model.head_input": "probabilities", "train.lr": plain_torch.LR},
    "cem": {"model.random_interventions": 0, "model.embedding_size": 9, "train.lr": 1e-3},
}


def run(scratch: Path) -> Iterator[str]:
    torch.set_num_threads(1)
    data = workloads.cub_shaped()
    file = scratch / "data.npz"
    workloads.save(data, file)
    train = plain_torch.tensors(file, 0)
    test = plain_torch.tensors(file, 2)
    for name, keys in MODELS.items():
        config = keys | {"data.name": "arrays", "model.name": name, "train.batch_size": plain_torch.BATCH}
        config |= {"model.concept_weight": CONCEPT_WEIGHT, "train.epochs": EPOCHS}
        ours = Run(RunConfig.parse(config), data)
        others: dict[str, torch.nn.Module] = {"pytorch-concepts": plain_torch.Peer(name, 512, 112, 200)}
        others |= {"a bare loop": plain_torch.BareCbm(512, 112, 200)} if name == "cbm" else {}
        loops: list[Iterator[Any]] = [
            Trainer(ours).epochs(),
            *(plain_torch.epochs(m, train, EPOCHS, CONCEPT_WEIGHT, keys["train.lr"]) for m in others.values()),
        ]
        mine, *theirs = medians([partial(next, loop) for loop in loops], EPOCHS)
        yield f"{name}: {mine:.3f} s, accuracy {cbmcore.evaluate(ours)['accuracy', 112]:.1%}, {_size(ours.model)}"
        for (label, model), time in zip(others.items(), theirs, strict=True):
            yield (
                f"{name} in {label}: {time:.3f} s ({time / mine:.2f}x), accuracy "
                f"{plain_torch.accuracy(model, test):.1%}, {_size(model)}"
            )


def _size(model: torch.nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters"
