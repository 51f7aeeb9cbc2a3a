"""The uncertainty reduction ratio of the Minimal CBM paper: URR = (H(n | c) − H(n | c, z)) / H(n).

One probe predicts the nuisances from true concepts, and one from [z, c] for each variant of z. A probe has two
hidden layers that all nuisances share and a softmax for each. Each nuisance is scored at the epoch where its
own validation loss was lowest.

A probe must not lose what c tells it among the many entries of z, or URR would be far below 0 for a wide z, and read
as the least leakage. So all probes start as the same function of c alone, and z is offered in up to three views, among
which validation chooses: as it is, at a lower gain if it is wider than c, and with only the entries that pass a screen.

Shapes: N samples, M nuisances, V variants of z with Z entries, D concept columns, P probes.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbmcore.evaluation.metrics.probes import Probes, standardiser
from cbmcore.evaluation.metrics.screen import leaking_entries

_HIDDEN = 128
_BATCH = 256
_EPOCHS = 50
_PATIENCE = 5
_MIN_STEPS_AN_EPOCH = 10
_MOST_DEVIATIONS = 10  # An entry that is nearly constant on train can be hundreds of deviations out elsewhere.


class ProbeData(NamedTuple):
    """What the probes read and predict on one split."""

    variants: Tensor
    """[V, N, Z] versions of the representation."""
    concepts: Tensor
    """[N, D]"""
    nuisances: Tensor
    """[N, M] integer codes, −1 where unknown."""


class Urr(NamedTuple):
    """The URR of each variant and nuisance. Nothing is clipped. A nuisance that is constant on train is NaN."""

    scores: Tensor
    """[V, N, M] each scored sample's share of the URR, by the probes' held-out cross-entropy."""
    predictive_entropy: Tensor
    """[V, M] the URR by the entropy of the same probes' own predictions."""
    cap: Tensor
    """[M] H(n | c) / H(n): the URR of a z that gives the nuisance away entirely."""

    @property
    def cross_entropy(self) -> Tensor:
        """[V, M] the URR."""
        return self.scores.mean(1)


def urr(fit: ProbeData, stop: ProbeData, score: ProbeData, seed: int = 0) -> Urr:
    """Estimate URR with probes that learn from `fit`, are stopped on `stop`, and are scored on `score`."""
    sizes = torch.stack([part.nuisances.amax(0) for part in (fit, stop, score)]).amax(0).clamp(min=0) + 1
    views = _views(fit)
    probes = _NuisanceProbes(fit, 1 + views.shape[:2].numel(), sizes, seed)
    best = probes.train_and_score(
        *(_Examples(_inputs(part, fit, views), part.nuisances) for part in (fit, stop, score))
    )

    known = score.nuisances >= 0
    counts = torch.stack([(fit.nuisances == value).sum(0) for value in range(int(sizes.max()))])
    entropy = torch.special.entr(counts / counts.sum(0)).sum(0)
    entropy = torch.where((entropy > 0) & known.any(0), entropy, math.nan)
    chosen = best.validation[1:].unflatten(0, views.shape[:2]).argmin(0, keepdim=True)  # [1, V, M]

    def drop(values: Tensor) -> Tensor:
        """From [P, any, M] to [V, any, M]: the probe on c alone, less each variant's chosen probe."""
        with_z = values[1:].unflatten(0, views.shape[:2]).take_along_dim(chosen[:, :, None], 0)[0]
        return (values[0] - with_z) / entropy

    share_known = known.float().mean(0)
    remaining_entropy = (
        torch.minimum(best.losses[0].mean(0), _lookup_losses(fit, score, best.losses[0]).mean(0)) / share_known
    )
    return Urr(drop(best.losses) / share_known, drop(best.entropy[:, None])[:, 0], remaining_entropy / entropy)


def _views(fit: ProbeData) -> Tensor:
    """[views, V, Z] the gain of each entry of each variant."""
    variants, _, width = fit.variants.shape
    whole = fit.variants.new_ones(variants, width)
    views = [whole]
    if width > fit.concepts.shape[1]:
        views.append(whole * fit.concepts.shape[1] / width)
    screened = leaking_entries(fit.variants, fit.concepts, fit.nuisances)
    if screened[0].any() and not screened[0].all():
        views.append(screened.float())
    return torch.stack(views)


def _inputs(part: ProbeData, fit: ProbeData, views: Tensor) -> Tensor:
    """[P, N, Z + D] standardised [z, c]. The first probe's z is all zeros."""

    def standardised(values: Tensor, like: Tensor) -> Tensor:
        mean, std = standardiser(like, -2)
        return ((values - mean) / std).clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    z = standardised(part.variants, fit.variants)
    concepts = standardised(part.concepts, fit.concepts)
    z = torch.cat([torch.zeros_like(z[:1]), *(gains[:, None] * z for gains in views)])
    return torch.cat([z, concepts.expand(len(z), -1, -1)], 2)


def _lookup_losses(fit: ProbeData, score: ProbeData, probe_losses: Tensor) -> Tensor:
    """[N, M] the cross-entropy of a table from patterns of concepts to nuisances.

    Where patterns repeat it is nearly exact, which a probe never is. The probe counts as one more sample, so it alone
    answers for a pattern that `fit` lacks.
    """
    pattern = torch.cat([fit.concepts, score.concepts]).unique(dim=0, return_inverse=True)[1]
    fit_pattern, score_pattern = pattern.split([len(fit.concepts), len(score.concepts)])

    def per_pattern(mask: Tensor) -> Tensor:
        totals = probe_losses.new_zeros(len(pattern), mask.shape[1]).index_add_(0, fit_pattern, mask.float())
        return totals[score_pattern]

    agreeing = torch.zeros_like(probe_losses)
    for value in range(int(score.nuisances.max()) + 1):
        agreeing += per_pattern(fit.nuisances == value) * (score.nuisances == value)
    probability = (agreeing + (-probe_losses).exp()) / (per_pattern(fit.nuisances >= 0) + 1)
    return -probability.log() * (score.nuisances >= 0)


class _Examples(NamedTuple):
    """The probes' inputs and targets."""

    inputs: Tensor
    """[P, N, Z + D]"""
    nuisances: Tensor


class _Best(NamedTuple):
    """Each probe and nuisance at the epoch where its validation loss was lowest."""

    validation: Tensor
    """[P, M] that loss."""
    losses: Tensor
    """[P, N, M] the cross-entropy of each scored sample, 0 where its nuisance is unknown."""
    entropy: Tensor
    """[P, M] the mean entropy of the predictions for those samples."""


class _NuisanceProbes:
    """The probes that predict the nuisances, with their training."""

    def __init__(self, fit: ProbeData, count: int, sizes: Tensor, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        # Every nuisance gets as many outputs as the largest. Those beyond its own values are pushed out of its softmax.
        values = torch.arange(int(sizes.max()), device=sizes.device)
        self._padding = torch.where(values[:, None] < sizes, 0.0, -1e4)
        layers = [fit.concepts.shape[1], _HIDDEN, _HIDDEN, self._padding.numel()]
        self._probes = Probes(count, layers, self._generator, same_start=True)
        on_concepts = self._probes.weights[0].detach()
        self._probes.weights[0] = nn.Parameter(F.pad(on_concepts, (0, 0, fit.variants.shape[2], 0)))
        self._probes.to(sizes.device)

    def _log_probabilities(self, inputs: Tensor) -> Tensor:
        """[P, N, values, M]"""
        return (self._probes(inputs).unflatten(2, self._padding.shape) + self._padding).log_softmax(2)

    def _mean_losses(self, inputs: Tensor, nuisances: Tensor) -> Tensor:
        """[P, M] over the known cells."""
        return _losses(self._log_probabilities(inputs), nuisances).sum(1) / (nuisances >= 0).sum(0).clamp(min=1)

    @torch.enable_grad()
    def _train_an_epoch(self, fit: _Examples, optimiser: torch.optim.Optimizer) -> None:
        rows = len(fit.nuisances)
        batch_size = min(_BATCH, math.ceil(rows / _MIN_STEPS_AN_EPOCH))
        for index in torch.randperm(rows, generator=self._generator).split(batch_size):
            optimiser.zero_grad()
            self._mean_losses(fit.inputs[:, index], fit.nuisances[index]).sum().backward()
            optimiser.step()

    @torch.no_grad()
    def train_and_score(self, fit: _Examples, stop: _Examples, score: _Examples) -> _Best:
        optimiser = torch.optim.Adam(self._probes.parameters(), 2e-3, weight_decay=1e-5, fused=True)
        count = len(score.inputs)
        samples, nuisances = score.nuisances.shape
        zeros = score.inputs.new_zeros(count, nuisances)
        best = _Best(zeros + math.inf, score.inputs.new_zeros(count, samples, nuisances), zeros)
        stale_epochs = 0
        for _ in range(_EPOCHS):
            self._train_an_epoch(fit, optimiser)
            validation = self._mean_losses(*stop)
            has_gained = (best.validation - validation).clamp(min=0).mean(1).max() > 1e-4
            stale_epochs = 0 if has_gained else stale_epochs + 1

            is_better = validation < best.validation
            logs = self._log_probabilities(score.inputs)
            best = _Best(
                torch.minimum(best.validation, validation),
                torch.where(is_better[:, None], _losses(logs, score.nuisances), best.losses),
                torch.where(is_better, -(logs.exp() * logs).sum(2).mean(1), best.entropy),
            )
            if stale_epochs == _PATIENCE:
                break
        return best


def _losses(log_probabilities: Tensor, nuisances: Tensor) -> Tensor:
    """[P, N, M] cross-entropies, 0 where unknown."""
    true = log_probabilities.take_along_dim(nuisances.clamp(min=0)[None, :, None], 2)[:, :, 0]
    return -true * (nuisances >= 0)
