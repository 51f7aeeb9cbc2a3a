"""The mixture of concept embeddings."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.ranges import LogUniform, Uniform
from cbmcore.config.train import TrainConfig
from cbmcore.models.baselines.cem import CEM_2025_TRAINING, CemConfig, GroupedCem
from cbmcore.models.protocol import Batch, Correction, Phase, Problem, Step, corrected, register_model


class MixCemConfig(CemConfig):
    """The keys of `mixcem`."""

    concept_weight: float = Field(1 / 112, ge=0)
    prior_weight: float = Field(1.0, ge=0)
    """Weight of the task loss on the true concepts' global vectors alone."""
    residual_dropout: float = Field(0.5, ge=0, le=1)
    """The chance that a concept's residual is dropped in training."""
    calibration_epochs: NonNegativeInt = 30
    """Passes over validation that calibrate the concepts' probabilities, and at most `train.epochs`."""


@register_model("mixcem")
class MixCem(GroupedCem):
    """A CEM whose embeddings are global vectors plus gated residuals.

    The state is a CEM's, with uncalibrated logits and with the residuals as its embeddings.
    """

    Config = MixCemConfig
    about = About(
        """A CEM whose embeddings are global vectors g plus residuals r. A gate t closes where a concept is uncertain,
        so an unusual sample falls back on the global vectors. A correction changes the mixing weight, not the gate.""",
        r"z_j = p_j (g_j^+ + t_j r_j^+) + (1 - p_j) (g_j^- + t_j r_j^-), \quad t_j = 1 - H_2(p_j)",
        "Espinosa Zarlenga et al. (2025), Avoiding Leakage Poisoning: Concept Interventions Under Distribution Shifts",
        """A last phase calibrates the probabilities on validation. It uses the concept loss alone, so that the task's
        labels there are still fit to select by. Prediction uses the expectation of the residuals' dropout.""",
    )
    authors: ClassVar = CEM_2025_TRAINING | {"model.residual_dropout": 0.9}
    search: ClassVar = {
        "model.concept_weight": LogUniform(0.005, 3),
        "model.prior_weight": LogUniform(0.1, 1),
        "model.residual_dropout": Uniform(0.1, 0.9),
    }

    def __init__(self, config: MixCemConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.global_vectors = nn.Parameter(torch.randn(2 * config.embedding_size, self.columns.width))  # g⁺, then g⁻
        self.platt = nn.Parameter(torch.zeros(2, self.columns.width))  # ln a, and b

    def phases(self, train: TrainConfig) -> list[Phase]:
        calibration = Phase("calibration", min(self.config.calibration_epochs, train.epochs), "state", "val")
        return [Phase("joint", train.epochs), calibration]

    def head_parameters(self) -> list[nn.Parameter]:
        return [*self.head.parameters(), self.platt]

    def _logits(self, pairs: Tensor) -> Tensor:
        return super()._logits(pairs + self.global_vectors)

    def _calibrated(self, state: Tensor) -> Tensor:
        return self.platt[0].exp() * state[:, : self.columns.width] + self.platt[1]

    def concept_probabilities(self, state: Tensor) -> Tensor:
        return self._calibrated(state).sigmoid()

    def _mix(self, state: Tensor, correction: Correction | None) -> tuple[Tensor, Tensor]:
        logits = self._calibrated(state)
        return logits, self._mixed(state, logits, correction, 1 - self.config.residual_dropout)

    def _mixed(self, state: Tensor, logits: Tensor, correction: Correction | None, kept: Tensor | float) -> Tensor:
        p = logits.sigmoid()
        gate = 1 - (F.softplus(logits) - p * logits) / math.log(2)
        residuals = state[:, self.columns.width :].unflatten(1, self.global_vectors.shape)
        positive, negative = torch.addcmul(self.global_vectors, residuals, (kept * gate)[:, None]).chunk(2, 1)
        return torch.lerp(negative, positive, corrected(p, correction)[:, None])

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        if step.phase == "calibration":
            return {"calibration": self.columns.loss(self._calibrated(state), batch.concepts, batch.known)}
        logits = state[:, : self.columns.width]
        chosen = torch.rand(self.groups, device=state.device) < self.config.random_interventions
        correction = Correction(batch.concepts, batch.known & chosen[self.group_of_column])
        mixed = self._mixed(state, logits, correction, torch.rand_like(logits) >= self.config.residual_dropout)
        positive, negative = self.global_vectors.chunk(2)
        truth = torch.where(batch.known, batch.concepts, logits.detach().sigmoid())
        prior = self.task_loss(self.head(torch.lerp(negative, positive, truth[:, None])), batch.target)
        return {
            "task": self.task_loss(self.head(mixed), batch.target),
            "concept": self.config.concept_weight * self.columns.loss(logits, batch.concepts, batch.known),
            "prior": self.config.prior_weight * prior,
        }
