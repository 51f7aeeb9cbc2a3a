"""A trained run as one file: enough to evaluate it again, or to export it without its data."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from cbmcore.data.dataset import Dataset
from cbmcore.data.ordering import rank_concepts
from cbmcore.evaluation import stopping_rule
from cbmcore.training.config import RunConfig, within
from cbmcore.training.network import Blueprint
from cbmcore.training.observed import Observed
from cbmcore.training.run import Run
from cbmcore.training.tensor_file import pack, unpack

_MOST_ROWS = 5000
R = TypeVar("R", bound=Run)


@dataclass(frozen=True)
class Weights:
    blueprint: Blueprint
    network: dict[str, Tensor]
    validation: dict[str, Tensor]
    """The stopping rule's outcomes for every budget, under `CHECKED.HEAD.confidence` and `CHECKED.HEAD.right`."""

    @classmethod
    def of(cls, validation: Observed) -> Self:
        model = validation.model
        tensors: dict[str, Tensor] = {}
        if model.is_classifier and not model.no_concepts:
            budgets = range(1, model.levels[-1] + 1) if model.any_level else model.levels
            plan = sorted({stage for budget in budgets for stage in stopping_rule.stages(model, budget)})
            sample = validation.take(
                torch.randperm(len(validation), generator=torch.Generator().manual_seed(0))[:_MOST_ROWS]
            )
            for k, head in plan:
                confidence, right = stopping_rule.outcomes(sample, [(k, head)])
                tensors |= {f"{k}.{head}.confidence": confidence[0], f"{k}.{head}.right": right[0]}
        return cls(validation.network.blueprint, validation.network.state_dict(), tensors)

    def restore(self, config: RunConfig, dataset: Dataset, seed: int, kind: type[R]) -> R:
        """The run that these weights came from, with the concept order and the precision that it had then."""
        places: dict[str, list[int]] = defaultdict(list)
        for j in rank_concepts(dataset, config.model.order, seed).order:
            places[dataset.concepts[j].name].append(j)
        order = np.array([places[concept.name].pop(0) for concept in self.blueprint.concepts])
        train = config.train.model_copy(update={"precision": self.blueprint.precision})
        run = kind(replace(config, train=train), dataset, seed, fresh=False, order=order)
        run.network.load_state_dict(self.network)
        return run

    def outcomes(self, plan: list[tuple[int, int]]) -> stopping_rule.Outcomes:
        confidence = torch.stack([self.validation[f"{k}.{head}.confidence"] for k, head in plan])
        right = torch.stack([self.validation[f"{k}.{head}.right"] for k, head in plan])
        return stopping_rule.Outcomes(confidence, right)

    def to_bytes(self) -> bytes:
        tensors = {
            f"{part}.{name}": tensor
            for part in ("network", "validation")
            for name, tensor in getattr(self, part).items()
        }
        return pack(tensors, self.blueprint.to_json())

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> Self:
        tensors, header = unpack(data, name)
        return cls(Blueprint.from_json(header), within(tensors, "network"), within(tensors, "validation"))
