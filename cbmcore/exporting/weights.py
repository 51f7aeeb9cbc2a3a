"""A trained run as one file: enough to evaluate it again, or to export it without its data."""

from dataclasses import dataclass
from typing import Self, TypeVar

import torch
from torch import Tensor

from cbmcore.data.dataset import Dataset
from cbmcore.evaluation import stopping_rule
from cbmcore.evaluation.metrics.operating_point import threshold_of
from cbmcore.evaluation.questions import interviews
from cbmcore.training.config import RunConfig, within
from cbmcore.training.network import Blueprint
from cbmcore.training.observed import Observed
from cbmcore.training.run import Run
from cbmcore.training.tensor_file import pack, unpack
from cbmcore.training.upgrades import upgraded

_MOST_ROWS = 5000
R = TypeVar("R", bound=Run)


@dataclass(frozen=True)
class Weights:
    """The contents of a run's weights file."""

    blueprint: Blueprint
    network: dict[str, Tensor]
    validation: dict[str, Tensor]
    """The stopping rule's outcomes for every budget, under `CHECKED.HEAD.confidence` and `CHECKED.HEAD.right`. Beside
    them are those of an interview, under `asked`, and for two classes each head's `threshold.HEAD` and `positive`."""

    @classmethod
    def of(cls, validation: Observed) -> Self:
        model = validation.model
        tensors: dict[str, Tensor] = {}
        if model.is_classifier and not model.no_concepts:
            budgets = range(1, model.levels[-1] + 1) if model.any_level else model.levels
            if model.outputs == 2:
                tensors = {f"threshold.{head}": torch.tensor(threshold_of(validation, head)) for head in budgets}
                tensors["positive"] = torch.tensor(validation.dataset.positive)
            validation = validation.labelled()
            plan = sorted({stage for budget in budgets for stage in stopping_rule.stages(model, budget)})
            sample = validation.take(
                torch.randperm(len(validation), generator=torch.Generator().manual_seed(0))[:_MOST_ROWS]
            )
            for k, head in plan:
                confidence, right = stopping_rule.outcomes(sample, [(k, head)])
                tensors |= {f"{k}.{head}.confidence": confidence[0], f"{k}.{head}.right": right[0]}
            if model.offers("answer_chances"):
                tensors["asked.confidence"], tensors["asked.right"] = interviews(sample)
        return cls(validation.network.blueprint, validation.network.state_dict(), tensors)

    def restore(self, config: RunConfig, dataset: Dataset, seed: int, kind: type[R]) -> R:
        """The run that these weights came from, with the concept order and the input pipeline that it had then."""
        run = kind(config, dataset, seed, trained=self.blueprint)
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
        tensors, header, version = unpack(data, name)
        return cls(
            Blueprint.from_json(upgraded(header, version)), within(tensors, "network"), within(tensors, "validation")
        )
