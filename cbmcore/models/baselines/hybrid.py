"""The hybrid CBM: concepts, and unsupervised units beside them."""

from typing import ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.ranges import Choice, LogUniform
from cbmcore.models.baselines.cem import CEM_2025_TRAINING
from cbmcore.models.bottleneck_model import EncoderConfig
from cbmcore.models.layers.heads import attribute
from cbmcore.models.layers.summed import Summed, SummingModel
from cbmcore.models.protocol import Batch, ConceptModel, Correction, Problem, Step, corrected, register_model


class HybridConfig(EncoderConfig):
    """The keys of `hybrid`."""

    concept_weight: float = Field(5 / 112, ge=0)
    extra_units: PositiveInt = 50
    """Number of unsupervised units beside the concepts."""


@register_model("hybrid")
class Hybrid(ConceptModel, SummingModel):
    """A CBM with unsupervised units beside its concepts. The state is [B, D + extra units] logits."""

    Config = HybridConfig
    about = About(
        "A linear head reads the concepts, and further units u that nothing supervises. No correction reaches those.",
        r"q = \mathrm{softmax}(W [p, \sigma(u)] + b)",
        "Mahinpei et al. (2021), Promises and Pitfalls of Black-Box Concept Learning Models",
        "It follows the later version of Espinosa Zarlenga et al. Leakage metrics don't look at the further units.",
    )
    authors: ClassVar = CEM_2025_TRAINING
    search: ClassVar = {"model.concept_weight": LogUniform(0.01, 3), "model.extra_units": Choice(50, 100, 200)}
    takes_continuous = frozenset({"concepts", "target"})

    def __init__(self, config: HybridConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.widths = [self.columns.width, config.extra_units]
        self.encoder = config.encoder(problem.features, sum(self.widths))
        self.head = nn.Linear(sum(self.widths), self.outputs)

    def prepare(self, train: Batch, features: object) -> None:
        bias = self.encoder[-1].get_parameter("bias").data
        bias[: self.columns.width] = self.columns.prior_logits(train.concepts, train.known)

    def encode(self, features: Tensor) -> Tensor:
        return self.encoder(features)

    def representation(self, state: Tensor) -> Tensor:
        return state[:, : self.columns.width, None]

    def concept_probabilities(self, state: Tensor) -> Tensor:
        return self.columns.probabilities(state[:, : self.columns.width])

    def _head_input(self, state: Tensor, correction: Correction | None) -> Tensor:
        concepts = corrected(self.concept_probabilities(state), correction)
        return torch.cat([concepts, state[:, self.columns.width :].sigmoid()], 1)

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self.head(self._head_input(state, correction))

    def summed(self, state: Tensor, correction: Correction | None) -> Summed:
        concepts, extra = self._head_input(state, correction).split(self.widths, 1)
        of_concepts, of_extra = self.head.weight.T.split(self.widths)
        return Summed(concepts[..., None], of_concepts[:, None], extra @ of_extra + self.head.bias, nn.Identity())

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        concept = self.columns.loss(state[:, : self.columns.width], batch.concepts, batch.known)
        task = self.task_loss(self.predict(state), batch.target)
        return {"task": task, "concept": self.config.concept_weight * concept}

    def contributions(self, state: Tensor, correction: Correction, level: int) -> Tensor:
        return attribute(self.head, self._head_input(state, correction))[:, : self.columns.width]

    def head_weights(self) -> Tensor:
        return self.head.weight[:, : self.columns.width].abs().sum(0)
