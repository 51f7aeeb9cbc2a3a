"""The Stochastic CBM (Vandenhirtz et al., 2024): concept logits η ~ N(μ(x), Σ), with Σ = LLᵀ.

A correction moves the corrected logits as far as the 99% confidence region allows and conditions the rest.
With the concepts sorted by their turn, the corrected ones are always a leading block of L. So one Cholesky
factor per sample serves a whole curve: conditioning just fixes the leading entries of the white noise.
"""

import math
from collections.abc import Iterator
from typing import ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbmcore.base.ranges import LogUniform
from cbmcore.models.baselines.descent import descend
from cbmcore.models.baselines.sampled import SCBM_TRAINING, SampledConfig, SampledModel
from cbmcore.models.protocol import Batch, Correction, Problem, Step, register_model


class ScbmConfig(SampledConfig):
    covariance: Literal["amortised", "global"] = "amortised"
    """Whether Σ depends on the image."""
    precision_weight: float | None = Field(None, ge=0)
    """Weight of the mean absolute off-diagonal entry of Σ⁻¹. Default: 1 if amortised, 0 if global."""
    confidence_level: float = Field(0.99, gt=0, lt=1)
    """Level of the confidence region that bounds a correction."""
    inference_steps: PositiveInt = 50


@register_model("scbm")
class Scbm(SampledModel):
    """The state is μ [B, D], followed by the features if Σ is amortised."""

    Config = ScbmConfig
    authors: ClassVar = SCBM_TRAINING
    search: ClassVar = {"model.concept_weight": LogUniform(0.02, 3)}
    normal: Tensor
    lower: Tensor
    radius: Tensor

    def __init__(self, config: ScbmConfig, problem: Problem) -> None:
        from scipy.special import chdtri

        super().__init__(config, problem)
        width, self.amortised = self.columns.width, config.covariance == "amortised"
        self.dropout, self.mean = nn.Dropout(config.dropout), nn.Linear(problem.features, width)
        self.register_buffer("lower", torch.ones(width, width).tril().flatten().nonzero()[:, 0], persistent=False)
        self.entries = nn.Parameter(torch.zeros(len(self.lower)))
        self.from_features = nn.Linear(problem.features, len(self.lower), bias=False) if self.amortised else None
        self.register_buffer("normal", torch.randn(config.samples, width))
        radius = np.sqrt(chdtri(np.arange(1, width + 1), 1 - config.confidence_level))
        self.register_buffer("radius", torch.tensor([0, *radius], dtype=torch.float32), persistent=False)
        self.rows_at_once = max(4, min(self.rows_at_once, 2**18 // width**2))

    @torch.no_grad()
    def prepare(self, train: Batch, features: object) -> None:
        """A global Σ starts as the covariance of logit(0.05 + 0.9 c)."""
        self.mean.bias.copy_(self.columns.prior_logits(train.concepts, train.known))
        if not self.amortised:
            rate = train.concepts.sum(0) / train.known.sum(0).clamp(min=1)
            logits = torch.where(train.known, 2 * train.concepts - 1, 2 * rate - 1).double() * math.log(19)
            jitter = 1e-2 * torch.eye(self.columns.width, device=logits.device)  # Duplicate concepts make it singular.
            factor = torch.linalg.cholesky(torch.atleast_2d(logits.T.cov()) + jitter)
            factor.diagonal().copy_(factor.diagonal().expm1().log())
            self.entries.copy_(factor.flatten()[self.lower])

    def encode(self, features: Tensor) -> Tensor:
        features = self.dropout(features)
        return torch.cat([self.mean(features), features], 1) if self.amortised else self.mean(features)

    def gaussian(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """μ [B, D] and L [B or 1, D, D]."""
        width, entries = self.columns.width, self.entries[None]
        if self.from_features is not None:
            # The authors scale this layer's initial weights by 0.01. Scaling its output starts the same, and also
            # keeps Σ well conditioned at the learning rates that frozen features need.
            entries = entries + 0.01 * self.from_features(state[:, width:])
        raw = entries.new_zeros(len(entries), width * width).index_copy(1, self.lower, entries).view(-1, width, width)
        diagonal = F.softplus(raw.diagonal(dim1=1, dim2=2)) + 1e-6
        return state[:, :width], raw.diagonal_scatter(diagonal, dim1=1, dim2=2)

    def representation(self, state: Tensor) -> Tensor:
        return state[:, : self.columns.width, None]

    def concept_probabilities(self, state: Tensor) -> Tensor:
        mean, factor = self.gaussian(state)
        return (mean[:, None] + self.normal @ factor.mT).sigmoid().mean(1)

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        mean, factor = self.gaussian(state)
        logits = mean[:, None] + torch.randn(len(mean), *self.normal.shape, device=mean.device) @ factor.mT
        likelihood = (F.logsigmoid(logits * (2 * batch.concepts[:, None] - 1)) * batch.known[:, None]).sum(2)
        terms = {
            "task": self.task_loss(self.average(self.relaxed_bits(logits, step.progress)), batch.target),
            "concept": self.config.concept_weight * (math.log(len(self.normal)) - likelihood.logsumexp(1).mean()),
        }
        weight, width = self.config.precision_weight, self.columns.width
        if (weight := float(self.amortised) if weight is None else weight) and width > 1:
            inverse = _inverse(factor)
            terms["precision"] = weight * (inverse.mT @ inverse).tril(-1).abs().sum((1, 2)).mean() / math.comb(width, 2)
        return terms

    @torch.no_grad()
    def conditionals(self, state: Tensor, values: Tensor, turn: Tensor, ks: range) -> Iterator[tuple[Tensor, Tensor]]:
        """For each k, η given the columns whose turn is below k: its mean [B, D], and a factor [B, D, D] of its
        covariance in which the leading columns, as many as are corrected, are zero."""
        mean, factor = self.gaussian(state)
        order = turn.argsort(dim=1, stable=True)
        rows = factor.double().expand(len(order), -1, -1).take_along_dim(order[..., None], 1)
        covariance = rows @ rows.mT
        covariance.diagonal(dim1=1, dim2=2).add_(1e-8)
        factor = torch.linalg.cholesky(covariance)
        fixed = turn.gather(1, order)[:, None] < torch.tensor(ks, device=turn.device)[:, None]
        sign = (2 * values - 1).gather(1, order)
        white = self._boundary(mean.gather(1, order)[:, None], _inverse(factor).float(), sign[:, None], fixed)
        factor = factor.float().take_along_dim(order.argsort(1)[..., None], 1)
        means = mean[:, None] + white @ factor.mT
        return ((means[:, i], factor * ~fixed[:, i, None]) for i in range(len(ks)))

    def _boundary(self, mean: Tensor, inverse: Tensor, sign: Tensor, fixed: Tensor) -> Tensor:
        """L⁻¹(η_S − μ_S) as [B, ks, D] for the η_S in the region that minimises Σ_S BCE(c, σ(η)).

        Each logit may only move towards its true value and the loss falls as it does, so the optimum is on the
        boundary. That leaves a direction to find, written as sign · exp(θ), which needs no constraints.
        """
        radius, sign, mask = self.radius[fixed.sum(2, keepdim=True)], sign * fixed, fixed.float()
        margin = sign * mean

        def place(theta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            size = theta.exp()
            white = ((size * sign) @ inverse.mT).mul_(mask)
            return size, white, white.norm(dim=2, keepdim=True).clamp_(min=1e-12)

        def gradient(theta: Tensor) -> list[Tensor]:
            size, white, length = place(theta)
            pull = torch.addcmul(margin, size, radius / length).neg_().clamp_(min=-40).sigmoid_().mul_(mask)
            pull /= (pull * size).sum(2, keepdim=True).clamp_(min=1e-30)  # Only the direction matters.
            return [(white @ inverse).mul_(sign).div_(length.square()).sub_(pull).mul_(size)]

        steps = self.config.inference_steps
        (theta,) = descend([torch.zeros_like(mask)], gradient, (0.5 * (1 - step / steps) for step in range(steps)))
        _, white, length = place(theta)
        return white * radius / length

    def _outputs(self, state: Tensor, values: Tensor, turn: Tensor, ks: range) -> Iterator[Tensor]:
        for k, (mean, factor) in zip(ks, self.conditionals(state, values, turn, ks), strict=True):
            logits = torch.baddbmm(mean[:, None], self.normal.expand(len(mean), -1, -1), factor.mT)
            yield self.average(self.clamped_bits(logits, Correction(values, turn < k)))

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        if correction is None or correction.mask.all():
            mean, factor = self.gaussian(state)
            return self.average(self.clamped_bits(mean[:, None] + self.normal @ factor.mT, correction))
        return next(self._outputs(state, correction.values, (~correction.mask).long(), range(1, 2)))

    def predict_along(self, state: Tensor, values: Tensor, turn: Tensor, count: int) -> Iterator[Tensor]:
        yield self.predict(state)
        yield from self._outputs(state, values, turn, range(1, count + 1))


def _inverse(factor: Tensor) -> Tensor:
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    return torch.linalg.solve_triangular(factor, identity, upper=False)
