"""The uncertainty reduction ratio of the Minimal CBM paper: URR = (H(n | c) − H(n | c, z)) / H(n).

One probe predicts the nuisances from true concepts, and one from [z, c] for each variant of z. A probe has two
hidden layers that all nuisances share and a softmax for each. Each nuisance is scored at the epoch where its
own validation loss was lowest.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cbmcore.metrics.probes import Probes, standardiser

_HIDDEN, _BATCH, _EPOCHS, _PATIENCE = 128, 256, 50, 5
_MIN_STEPS_AN_EPOCH = 10


class ProbeData(NamedTuple):
    variants: Tensor
    """[V, N, Z] versions of the representation."""
    concepts: Tensor
    """[N, D]"""
    nuisances: Tensor
    """[N, M] integer codes, −1 where unknown."""


class Urr(NamedTuple):
    """Both are [V, M], unclipped, and NaN for a nuisance that is constant on train."""

    cross_entropy: Tensor
    """From the probes' held-out cross-entropy."""
    predictive_entropy: Tensor
    """From the entropy of their own predictions, as the authors compute it."""


def urr(fit: ProbeData, stop: ProbeData, score: ProbeData, seed: int = 0) -> Urr:
    generator = torch.Generator().manual_seed(seed)
    values = int(max(part.nuisances.max() for part in (fit, stop, score))) + 1
    sizes = torch.stack([part.nuisances.amax(0) for part in (fit, stop, score)]).amax(0).clamp(min=0) + 1
    padding = torch.where(torch.arange(max(values, 1), device=sizes.device)[:, None] < sizes, 0.0, -1e4)

    def stacked(part: ProbeData) -> Tensor:
        variants = torch.cat([torch.zeros_like(part.variants[:1]), part.variants])
        return torch.cat([variants, part.concepts.expand(len(variants), -1, -1)], 2)

    inputs = [stacked(part) for part in (fit, stop, score)]
    mean, std = standardiser(inputs[0], 1)
    fit_inputs, stop_inputs, score_inputs = (part.sub_(mean).div_(std) for part in inputs)
    shape = [fit_inputs.shape[2], _HIDDEN, _HIDDEN, padding.numel()]
    probes = Probes(len(fit_inputs), shape, generator, same_start=True).to(sizes.device)

    def losses(part: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Each probe's cross-entropy [P, M], and its log-probabilities [P, N, values, M]."""
        logs = (probes(part).unflatten(2, padding.shape) + padding).log_softmax(2)
        picked = logs.gather(2, codes.clamp(min=0)[None, :, None].expand(len(logs), -1, -1, -1))[:, :, 0]
        return -(picked * (codes >= 0)).sum(1) / (codes >= 0).sum(0).clamp(min=1), logs

    optimiser = torch.optim.Adam(probes.parameters(), 2e-3, weight_decay=1e-5, fused=True)
    best = torch.full((len(fit_inputs), len(sizes)), math.inf, device=sizes.device)
    held_out, own_entropy, stale = torch.zeros_like(best), torch.zeros_like(best), 0
    rows = len(fit.concepts)
    for _ in range(_EPOCHS):
        with torch.enable_grad():
            for index in torch.randperm(rows, generator=generator).split(
                min(_BATCH, math.ceil(rows / _MIN_STEPS_AN_EPOCH))
            ):
                optimiser.zero_grad()
                losses(fit_inputs[:, index], fit.nuisances[index])[0].sum().backward()
                optimiser.step()
        with torch.no_grad():
            loss = losses(stop_inputs, stop.nuisances)[0]
            stale = 0 if (best - loss).clamp(min=0).mean(1).max() > 1e-4 else stale + 1
            scored, logs = losses(score_inputs, score.nuisances)
            held_out = torch.where(loss < best, scored, held_out)
            own_entropy = torch.where(loss < best, -(logs.exp() * logs).sum(2).mean(1), own_entropy)
            best = torch.minimum(best, loss)
        if stale == _PATIENCE:
            break

    shares = torch.stack([(fit.nuisances == value).sum(0) for value in range(len(padding))]) / (fit.nuisances >= 0).sum(
        0
    )
    entropy = torch.special.entr(shares).sum(0)
    entropy = torch.where((entropy > 0) & (score.nuisances >= 0).any(0), entropy, math.nan)
    return Urr(*((figure[0] - figure[1:]) / entropy for figure in (held_out, own_entropy)))
