"""The Concept Embedding Model (Espinosa Zarlenga et al., 2022).

Each concept has two embeddings, a shared scorer gives p_j from both, and the head reads p_j e⁺ + (1 − p_j) e⁻.
"""

from typing import ClassVar

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.ranges import LogUniform, Uniform, Value
from cbmcore.data.dataset import group_ids
from cbmcore.models.bottleneck_model import EncoderConfig
from cbmcore.models.layers.heads import attribute, perceptron
from cbmcore.models.layers.summed import Summed, SummingModel
from cbmcore.models.protocol import (
    Batch,
    ConceptModel,
    Correction,
    Problem,
    Step,
    corrected,
    register_model,
)

# The protocol under which the CEM authors compared the later models. They stop on the validation loss.
CEM_2025_TRAINING: dict[str, Value] = {
    "train.optimizer": "sgd", "train.lr": 0.01, "train.weight_decay": 4e-6, "train.batch_size": 64,
    "train.epochs": 150, "train.schedule": "constant", "train.augment": "crop",
    "train.keep": "best", "train.monitor": "loss",
}  # fmt: skip


class CemConfig(EncoderConfig):
    """The keys of `cem`."""

    concept_weight: float = Field(5 / 112, ge=0)
    head_hidden: NonNegativeInt = 0
    embedding_size: PositiveInt = 16
    """Length of each of a concept's two embeddings."""
    random_interventions: float = Field(0.25, ge=0, le=1)
    """The chance that a concept is corrected in a training batch."""


@register_model("cem")
class Cem(ConceptModel, SummingModel):
    """The Concept Embedding Model.

    The state is [B, 1 + 2E, D], flattened: logits, then e⁺, then e⁻. Concepts come last, which vectorises best.
    """

    Config = CemConfig
    about = About(
        "Each concept has two embeddings, which its probability mixes. Training corrects concepts at random.",
        r"z_j = p_j e_j^+ + (1 - p_j) e_j^-, \quad p_j = \sigma(s(e_j^+, e_j^-))",
        "Espinosa Zarlenga et al. (2022), Concept Embedding Models",
        "Its authors' settings have a cosine schedule here, where they lower the rate on a plateau.",
    )
    authors: ClassVar = {
        "train.optimizer": "sgd", "train.lr": 0.01, "train.weight_decay": 4e-6, "train.batch_size": 256,
        "train.epochs": 300, "train.schedule": "cosine", "train.augment": "crop",
        "train.balance_concepts": True, "train.balance_scope": "both",
    }  # fmt: skip
    search: ClassVar = {
        "model.concept_weight": LogUniform(0.01, 1),
        "model.random_interventions": Uniform(0.1, 0.6),
    }
    takes_continuous = frozenset({"target"})
    has_vector_codes = True
    rows_at_once = 512

    def __init__(self, config: CemConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        size = config.embedding_size
        width = self.columns.width
        self.embed = config.encoder(problem.features, 2 * size * width).append(nn.LeakyReLU(inplace=True))
        self.scorer = nn.Linear(2 * size, 1)
        self.head = nn.Sequential(nn.Flatten(), *perceptron(size * width, config.head_hidden, self.outputs))

    def encode(self, features: Tensor) -> Tensor:
        embeddings = self.embed(features)
        return torch.cat([self._logits(embeddings.view(len(features), -1, self.columns.width)), embeddings], 1)

    def _logits(self, pairs: Tensor) -> Tensor:
        """Score each concept's pair of embeddings, from [B, 2E, D] to [B, D]."""
        return torch.baddbmm(self.scorer.bias, self.scorer.weight.expand(len(pairs), 1, -1), pairs)[:, 0]

    def _mix(self, state: Tensor, correction: Correction | None) -> tuple[Tensor, Tensor]:
        """The logits [B, D] and the mixed embeddings [B, E, D]."""
        size = self.config.embedding_size
        logits, positive, negative = state.unflatten(1, (-1, self.columns.width)).split([1, size, size], 1)
        return logits[:, 0], torch.lerp(negative, positive, corrected(logits[:, 0].sigmoid(), correction)[:, None])

    def representation(self, state: Tensor) -> Tensor:
        return self._mix(state, None)[1].transpose(1, 2)

    def concept_probabilities(self, state: Tensor) -> Tensor:
        return state[:, : self.columns.width].sigmoid()

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self.head(self._mix(state, correction)[1])

    def summed(self, state: Tensor, correction: Correction | None) -> Summed:
        return Summed.through(self.head[1:], self._mix(state, correction)[1])

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        chosen = torch.rand(len(self.problem.concepts), device=state.device) < self.config.random_interventions
        logits, mixed = self._mix(state, Correction(batch.concepts, batch.known & chosen[self.columns.owner]))
        return {
            "task": self.task_loss(self.head(mixed), batch.target),
            "concept": self.config.concept_weight * self.columns.loss(logits, batch.concepts, batch.known),
        }

    def contributions(self, state: Tensor, correction: Correction, level: int) -> Tensor:
        return attribute(self.head, self._mix(state, correction)[1]).sum(1)


class GroupedCem(Cem):
    """What the later CEMs share: a scorer for each concept, and corrections of whole groups in training."""

    group_of_column: Tensor

    def __init__(self, config: CemConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.scorer = nn.Linear(2 * config.embedding_size, self.columns.width)
        groups = torch.from_numpy(group_ids(problem.concepts))
        self.groups = int(groups.max()) + 1
        self.register_buffer("group_of_column", groups[self.columns.owner], persistent=False)

    def prepare(self, train: Batch, features: object) -> None:
        self.scorer.bias.data.copy_(self.columns.prior_logits(train.concepts, train.known))

    def _logits(self, pairs: Tensor) -> Tensor:
        return (pairs * self.scorer.weight.T.contiguous()).sum(1) + self.scorer.bias
