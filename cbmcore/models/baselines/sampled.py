"""What the hard, autoregressive and stochastic CBMs share: a head that averages over M sampled bit vectors."""

import math

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from cbmcore.config.ranges import Value
from cbmcore.models.bottleneck_model import EncoderConfig
from cbmcore.models.layers.heads import attribute, linear_weights, perceptron
from cbmcore.models.protocol import ConceptModel, Correction, Problem, corrected

CLAMP = 1e6  # A logit this far from any threshold fixes its bit.
SCBM_TRAINING: dict[str, Value] = {
    "train.optimizer": "adam", "train.lr": 1e-4, "train.weight_decay": 0.0, "train.batch_size": 64,
    "train.epochs": 300, "train.schedule": "step", "train.step_epochs": 150, "train.step_factor": 0.5,
    "train.augment": "crop",
}  # fmt: skip


class SampledConfig(EncoderConfig):
    """The keys of a model that samples its concepts."""

    concept_weight: float = Field(1.0, ge=0)
    head_hidden: NonNegativeInt = 0
    samples: PositiveInt = 100
    """Monte Carlo samples M of the concept vector."""


class SampledModel(ConceptModel):
    """A model whose head reads sampled concept bits, and averages its answers."""

    thresholds: Tensor
    """[M, D] logistic noise: a bit is set where its logit exceeds it. Evaluation reuses one stored draw, so a
    prediction is repeatable and doesn't depend on the rest of its batch."""

    def __init__(self, config: SampledConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.head = perceptron(self.columns.width, config.head_hidden, self.outputs)
        self.register_buffer("thresholds", torch.rand(config.samples, self.columns.width).logit(1e-6))
        self.rows_at_once = max(8, 2**20 // self.thresholds.numel())

    def average(self, bits: Tensor) -> Tensor:
        """ln mean_m softmax(head(bits_m)): [B, M, D] to [B, C]."""
        if self.training:
            return self.head(bits).log_softmax(2).logsumexp(1) - math.log(bits.shape[1])
        return self.head(bits).softmax(2).mean(1).clamp(min=1e-30).log()

    def clamped_bits(self, logits: Tensor, correction: Correction | None) -> Tensor:
        """Evaluation's samples [B, M, D] of logits [B, M or 1, D], with corrected bits fixed."""
        if correction is not None:
            logits = logits + torch.where(correction.mask, CLAMP * (2 * correction.values - 1), 0)[:, None]
        return (logits - self.thresholds).gt_(0)

    def contributions(self, state: Tensor, correction: Correction, level: int) -> Tensor:
        return attribute(self.head, corrected(self.concept_probabilities(state), correction))

    def head_weights(self) -> Tensor | None:
        if self.config.head_hidden:
            return None
        return linear_weights(self.head, self.columns.width, self.thresholds.device)
