"""The other side of the comparisons: a hand-written training loop around a bare CBM or pytorch-concepts' models.

It gets what cbmsweep has: resident standardised tensors, a fused optimiser, the same loss and the same schedule.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbmcore.config.train import TrainConfig

LR = 1e-2
BATCH = 128
_SCHEDULE = TrainConfig()


def tensors(file: str | Path, split: int) -> tuple[Tensor, Tensor, Tensor]:
    arrays = np.load(file)
    train = arrays["features"][arrays["split"] == 0]
    rows = arrays["split"] == split
    features = (arrays["features"][rows] - train.mean(0)) / train.std(0).clip(min=1e-6)
    return torch.tensor(features), torch.tensor(arrays["concepts"][rows]), torch.tensor(arrays["labels"][rows])


class BareCbm(nn.Module):
    """A CBM of two linear layers, with no library around it."""

    def __init__(self, features: int, concepts: int, classes: int) -> None:
        super().__init__()
        self.encoder = nn.Linear(features, concepts)
        self.head = nn.Linear(concepts, classes)

    def forward(self, features: Tensor, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Concept and class logits, with the first concepts replaced by `given` [B, k]."""
        logits = self.encoder(features)
        values = logits.sigmoid()
        return logits, self.head(values if given is None else torch.cat([given, values[:, given.shape[1] :]], 1))


class Peer(nn.Module):
    """A CBM or a CEM from pytorch-concepts."""

    def __init__(self, name: str, features: int, concepts: int, classes: int) -> None:
        from torch_concepts import Annotations
        from torch_concepts.nn import ConceptBottleneckModel, ConceptEmbeddingModel

        super().__init__()
        self.names = [f"c{j}" for j in range(concepts)]
        annotations = Annotations(labels=[*self.names, "y"], cardinalities=[1] * concepts + [classes])
        kind, options = (
            (ConceptBottleneckModel, {}) if name == "cbm" else (ConceptEmbeddingModel, {"embedding_size": 16})
        )
        self.model = kind(input_size=features, annotations=annotations, task_names=["y"], **options)

    def forward(self, features: Tensor, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logits = self.model(query=[*self.names, "y"], input=features).logits
        logits = getattr(logits, "tensor", logits)
        if given is None:
            return logits[:, : len(self.names)], logits[:, len(self.names) :]
        values = torch.cat([given, logits[:, given.shape[1] : len(self.names)].sigmoid()], 1)
        output = self.model(query=["y"], evidence={"concepts": values}, input=features).logits
        return logits, getattr(output, "tensor", output)


def epochs(
    model: nn.Module, train: tuple[Tensor, Tensor, Tensor], count: int, concept_weight: float, lr: float = LR
) -> Iterator[None]:
    features, concepts, labels = train
    optimiser = torch.optim.AdamW(model.parameters(), LR, fused=True)
    steps = -(-len(labels) // BATCH)
    for epoch in range(count):
        for step, index in enumerate(torch.randperm(len(labels)).split(BATCH), epoch * steps):
            optimiser.param_groups[0]["lr"] = lr * _SCHEDULE.rate(step, count * steps, epoch)
            logits, output = model(features[index])
            concept = F.binary_cross_entropy_with_logits(logits, concepts[index], reduction="sum") / len(index)
            optimiser.zero_grad()
            (F.cross_entropy(output, labels[index]) + concept_weight * concept).backward()
            optimiser.step()
        yield


@torch.no_grad()
def accuracy(model: nn.Module, test: tuple[Tensor, Tensor, Tensor], corrected: int = 0) -> float:
    features, concepts, labels = test
    return (
        (model.eval()(features, concepts[:, :corrected] if corrected else None)[1].argmax(1) == labels)
        .float()
        .mean()
        .item()
    )
