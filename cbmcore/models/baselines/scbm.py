"""The Stochastic CBM (Vandenhirtz et al., 2024): concept logits η ~ N(μ(x), Σ), with Σ = LLᵀ.

A correction moves the corrected logits as far as the 99% confidence region allows and conditions the rest.
With the concepts sorted by their turn, the corrected ones are always a leading block of L. So one Cholesky
factor per sample serves a whole curve: conditioning just fixes the leading entries of the white noise.
"""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.ranges import LogUniform
from cbmcore.models.baselines.descent import descend
from cbmcore.models.baselines.sampled import CLAMP, SCBM_TRAINING, SampledConfig, SampledModel
from cbmcore.models.protocol import Batch, Correction, Problem, Step, register_model

_STEPS_AT_ONCE = 16


class Conditionals(NamedTuple):
    """The Gaussian of the concepts' logits after each of several numbers of corrections."""

    means: Tensor
    """[B, ks, D]"""
    factor: Tensor
    """[B, D, D] without its fixed columns, it is a factor of the covariance."""
    fixed: Tensor
    """[B, ks, D] those columns, which are the leading ones."""


class ScbmConfig(SampledConfig):
    """The keys of `scbm`."""

    covariance: Literal["amortised", "global"] = "amortised"
    """Whether Σ depends on the image."""
    precision_weight: float | None = Field(None, ge=0)
    """Weight of the mean absolute off-diagonal entry of Σ⁻¹. Default: 1 if amortised, 0 if global."""
    confidence_level: float = Field(0.99, gt=0, lt=1)
    """Level of the confidence region that bounds a correction."""
    inference_steps: PositiveInt = 50
    """Adam steps that find the logits of the corrected concepts."""


@register_model("scbm")
class Scbm(SampledModel):
    """The Stochastic CBM. The state is μ [B, D], followed by the features if Σ is amortised."""

    Config = ScbmConfig
    about = About(
        """The concepts' logits are jointly Gaussian. A correction moves its logits to the edge of the 99% confidence
        region, and conditions the rest. It does so even if the concept was right, so the first random corrections can
        lower accuracy. A lower `model.confidence_level` damps that.""",
        r"\eta \sim N(\mu(x), \Sigma(x)), \quad c_j \sim \mathrm{Bernoulli}(\sigma(\eta_j))",
        "Vandenhirtz et al. (2024), Stochastic Concept Bottleneck Models",
        """The best point of the region is found by batched Adam, not by SLSQP. The covariance layer's input is scaled
        by 0.01, where the authors scale its initial weights.""",
    )
    authors: ClassVar = SCBM_TRAINING
    search: ClassVar = {"model.concept_weight": LogUniform(0.02, 3)}
    normal: Tensor
    """[M, D] the white noise that evaluation reuses."""
    lower: Tensor
    """The positions of L's lower triangle in the flattened matrix."""
    diagonal: Tensor
    """The positions of its diagonal among those."""
    radius: Tensor
    """[D + 1] the radius of the confidence region, by the number of corrected concepts."""

    def __init__(self, config: ScbmConfig, problem: Problem) -> None:
        from scipy.special import chdtri

        super().__init__(config, problem)
        width = self.columns.width
        self.amortised = config.covariance == "amortised"
        self.precision_weight = float(self.amortised) if config.precision_weight is None else config.precision_weight
        self.encoder, features = config.hidden_layer(problem.features)
        self.mean = nn.Linear(features, width)
        self.register_buffer("lower", torch.ones(width, width).tril().flatten().nonzero()[:, 0], persistent=False)
        self.register_buffer("diagonal", torch.arange(1, width + 1).cumsum(0) - 1, persistent=False)
        self.entries = nn.Parameter(torch.zeros(len(self.lower)))
        self.from_features = nn.Linear(features, len(self.lower), bias=False) if self.amortised else None
        self.register_buffer("normal", torch.randn(config.samples, width))
        radius = np.sqrt(chdtri(np.arange(1, width + 1), 1 - config.confidence_level))
        self.register_buffer("radius", torch.tensor([0, *radius], dtype=torch.float32), persistent=False)
        self.rows_at_once = max(4, min(self.rows_at_once, 2**20 // width**2))

    @torch.no_grad()
    def prepare(self, train: Batch, features: object) -> None:
        """Initialise the means at the prior, and a global Σ at the covariance of logit(0.05 + 0.9 c)."""
        self.mean.bias.copy_(self.columns.prior_logits(train.concepts, train.known))
        if not self.amortised:
            rate = train.concepts.sum(0) / train.known.sum(0).clamp(min=1)
            logits = torch.where(train.known, 2 * train.concepts - 1, 2 * rate - 1).double() * math.log(19)
            jitter = 1e-2 * torch.eye(self.columns.width, device=logits.device)  # Duplicate concepts make it singular.
            factor = torch.linalg.cholesky(torch.atleast_2d(logits.T.cov()) + jitter)
            factor.diagonal().copy_(factor.diagonal().expm1().log())  # The inverse of `gaussian`'s softplus.
            self.entries.copy_(factor.flatten()[self.lower])

    def encode(self, features: Tensor) -> Tensor:
        features = self.encoder(features)
        return torch.cat([self.mean(features), features], 1) if self.amortised else self.mean(features)

    def gaussian(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """μ [B, D] and L [B or 1, D, D]."""
        width = self.columns.width
        entries = self.entries[None]
        if self.from_features is not None:
            # The authors scale this layer's initial weights by 0.01. Scaling its input starts the same, and also
            # keeps Σ well conditioned at the learning rates that frozen features need.
            entries = F.linear(0.01 * state[:, width:], self.from_features.weight, self.entries)
        entries = entries.index_copy(1, self.diagonal, F.softplus(entries.index_select(1, self.diagonal)) + 1e-6)
        factor = entries.new_zeros(len(entries), width * width).index_copy_(1, self.lower, entries)
        return state[:, :width], factor.view(-1, width, width)

    def representation(self, state: Tensor) -> Tensor:
        return state[:, : self.columns.width, None]

    def concept_probabilities(self, state: Tensor) -> Tensor:
        mean, factor = self.gaussian(state)
        return (mean[:, None] + self.normal @ factor.mT).sigmoid().mean(1)

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        mean, factor = self.gaussian(state)
        samples, width = self.normal.shape
        white = torch.randn(len(mean), samples, width, device=mean.device)
        logits = mean[:, None] + white @ factor.mT  # [B, M, D]

        cells = self.columns.binary_losses(logits, batch.concepts[:, None].expand_as(logits))
        log_likelihood = -(cells * (batch.known * self.columns.label_weight)[:, None]).sum(2)  # [B, M]
        concept_loss = math.log(samples) - log_likelihood.logsumexp(1).mean()
        bits = _relaxed_bits(logits, step.progress)
        terms = {
            "task": self.task_loss(self.average(bits), batch.target),
            "concept": self.config.concept_weight * concept_loss,
        }
        if self.precision_weight and width > 1:
            off_diagonal = OffDiagonalPrecision.apply(factor)
            terms["precision"] = self.precision_weight * off_diagonal.mean() / math.comb(width, 2)
        return terms

    @torch.no_grad()
    def conditionals(self, state: Tensor, values: Tensor, turn: Tensor, ks: range) -> "Conditionals":
        """For each k, the distribution of η given the columns whose turn is below k."""
        mean, factor = self.gaussian(state)

        # Sort each sample's concepts by their turn, and factor Σ again in that order.
        order = turn.argsort(dim=1, stable=True)
        sorted_rows = factor.double().expand(len(order), -1, -1).take_along_dim(order[..., None], 1)
        covariance = sorted_rows @ sorted_rows.mT
        covariance.diagonal(dim1=1, dim2=2).add_(1e-8)
        sorted_factor = torch.linalg.cholesky(covariance)

        # The white noise that puts the corrected logits on the region's boundary, for every k at once.
        fixed = turn.gather(1, order)[:, None] < torch.tensor(ks, device=turn.device)[:, None]  # [B, ks, D]
        sorted_mean = mean.gather(1, order)[:, None]
        sorted_sign = (2 * values - 1).gather(1, order)[:, None]
        inverse = _inverse(sorted_factor).float()
        white = torch.zeros_like(fixed, dtype=mean.dtype)
        for start in range(0, len(ks), _STEPS_AT_ONCE):  # Early steps fix few columns, and need only those.
            steps = slice(start, start + _STEPS_AT_ONCE)
            leading = slice(max(int(fixed[:, steps].sum(2).max()), 1))
            white[:, steps, leading] = self._boundary(
                sorted_mean[..., leading],
                inverse[:, leading, leading].contiguous(),
                sorted_sign[..., leading],
                fixed[:, steps, leading],
            )

        # The rows go back to the model's order. The columns stay sorted, like the white noise.
        factor = sorted_factor.float().take_along_dim(order.argsort(1)[..., None], 1)
        return Conditionals(mean[:, None] + white @ factor.mT, factor, fixed)

    def _boundary(self, mean: Tensor, inverse: Tensor, sign: Tensor, fixed: Tensor) -> Tensor:
        """L⁻¹(η_S − μ_S) as [B, ks, D] for the η_S in the region that minimises Σ_S BCE(c, σ(η)).

        Each logit may only move towards its true value and the loss falls as it does, so the optimum is on the
        boundary. That leaves a direction to find, written as sign · exp(θ), which needs no constraints.
        """
        radius = self.radius[fixed.sum(2, keepdim=True)]
        mask = fixed.float()
        sign = sign * fixed
        margin = sign * mean  # How far each logit is on the right side before it moves.

        def direction(theta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """The size of each logit's move, the move as white noise, and that noise's length."""
            size = (theta / math.log(2)).exp2_()  # On some CPUs this is twice as fast as exp.
            white = ((size * sign) @ inverse.mT).mul_(mask)
            return size, white, white.norm(dim=2, keepdim=True).clamp_(min=1e-12)

        def gradient(theta: Tensor) -> list[Tensor]:
            """A larger entry lowers its own loss, but lengthens the move, which the radius then shrinks."""
            size, white, length = direction(theta)
            moved = torch.addcmul(margin, size, radius / length)
            gain = moved.neg_().clamp_(min=-40).sigmoid_().mul_(mask)
            gain /= (gain * size).sum(2, keepdim=True).clamp_(min=1e-30)  # Only the direction matters.
            lengthening = (white @ inverse).mul_(sign).div_(length.square())
            return [lengthening.sub_(gain).mul_(size)]

        steps = self.config.inference_steps
        rates = (0.5 * (1 - step / steps) for step in range(steps))
        (theta,) = descend([torch.zeros_like(mask)], gradient, rates)
        _, white, length = direction(theta)
        return white * radius / length

    def _outputs(self, state: Tensor, values: Tensor, turn: Tensor, ks: range) -> Iterator[Tensor]:
        """Yield the output for each k. Each step takes the noise of its newly corrected columns out of the samples."""
        means, factor, fixed = self.conditionals(state, values, turn, ks)
        counts = fixed.sum(2)
        fewest = counts.amin(0).tolist()
        most = counts.amax(0).tolist()
        newly = torch.diff(fixed, dim=1, prepend=torch.zeros_like(fixed[:, :1])).float()
        columns = factor.mT.contiguous()
        noise = self.normal @ columns - self.thresholds
        pushes = torch.where(turn[:, None] < torch.tensor(ks, device=turn.device)[:, None], 2 * values[:, None] - 1, 0)
        means.add_(pushes, alpha=CLAMP)
        for i in range(len(ks)):
            block = slice(fewest[i - 1] if i else 0, most[i])
            noise.baddbmm_(self.normal[:, block] * newly[:, i, None, block], columns[:, block], alpha=-1)
            yield self.average((noise + means[:, i, None]).gt_(0))

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        if correction is None or correction.mask.all():
            mean, factor = self.gaussian(state)
            return self.average(self.clamped_bits(mean[:, None] + self.normal @ factor.mT, correction))
        turn = torch.where(correction.mask, 0, 1)
        return next(self._outputs(state, correction.values, turn, range(1, 2)))

    def predict_along(self, state: Tensor, values: Tensor, turn: Tensor, count: int) -> Iterator[Tensor]:
        yield self.predict(state)
        yield from self._outputs(state, values, turn, range(1, count + 1))


def _relaxed_bits(logits: Tensor, progress: float) -> Tensor:
    """Straight-through relaxed Bernoulli samples of logits [B, M, D], cooled from 1 to 0.5."""
    soft = ((logits - torch.rand_like(logits).logit_(1e-6)) / 0.5**progress).sigmoid()
    return soft + (soft.round() - soft).detach()


def _inverse(factor: Tensor) -> Tensor:
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    return torch.linalg.solve_triangular(factor, identity, upper=False)


class OffDiagonalPrecision(torch.autograd.Function):
    """[B] Σ_{i>j} |P_ij| for P = (LLᵀ)⁻¹. Its gradient, −P sign(P) L⁻ᵀ, takes a third of autograd's time."""

    @staticmethod
    def forward(context: Any, factor: Tensor) -> Tensor:
        inverse = _inverse(factor)
        precision = inverse.mT @ inverse
        signs = precision.sign()
        signs.diagonal(dim1=1, dim2=2).zero_()
        context.save_for_backward(inverse, precision, signs)
        return (precision.flatten(1)[:, None] @ signs.flatten(1)[:, :, None]).flatten() / 2

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        inverse, precision, signs = context.saved_tensors
        return (precision @ signs @ inverse.mT).mul_(-gradient[:, None, None])
