"""The uncertainty reduction ratio of the Minimal CBM paper: URR = (H(n | c) − H(n | c, z)) / H(n).

One probe predicts the nuisances from true concepts, and one from [z, c] for each variant of z. A probe has two
hidden layers that all nuisances share and a softmax for each. Each nuisance is scored at the epoch where its
own validation loss was lowest.

A probe must not lose what c tells it among the many entries of z, or URR would be far below 0 for a wide z, and read
as the least leakage. So all probes start as the same function of c alone. A z that is wider than c is also tried at a
lower gain, and validation chooses between the two.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbmcore.evaluation.metrics.probes import Probes, standardiser

_HIDDEN, _BATCH, _EPOCHS, _PATIENCE = 128, 256, 50, 5
_MIN_STEPS_AN_EPOCH = 10
_MOST_DEVIATIONS = 10  # An entry that is nearly constant on train can be hundreds of deviations out elsewhere.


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

    z_width, c_width = fit.variants.shape[2], fit.concepts.shape[1]
    gains = [1.0, c_width / z_width] if z_width > c_width else [1.0]
    fit_inputs, stop_inputs, score_inputs = (_inputs(part, fit, gains) for part in (fit, stop, score))
    probes = Probes(len(fit_inputs), [c_width, _HIDDEN, _HIDDEN, padding.numel()], generator, same_start=True)
    probes.weights[0] = nn.Parameter(F.pad(probes.weights[0].detach(), (0, 0, z_width, 0)))
    probes.to(sizes.device)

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

    counts = torch.stack([(fit.nuisances == value).sum(0) for value in range(len(padding))])
    entropy = torch.special.entr(counts / counts.sum(0)).sum(0)
    entropy = torch.where((entropy > 0) & (score.nuisances >= 0).any(0), entropy, math.nan)
    gain = best[1:].unflatten(0, (len(gains), -1)).argmin(0, keepdim=True)
    drops = (figure[0] - figure[1:].unflatten(0, (len(gains), -1)) for figure in (held_out, own_entropy))
    return Urr(*(drop.gather(0, gain)[0] / entropy for drop in drops))


def _inputs(part: ProbeData, fit: ProbeData, gains: list[float]) -> Tensor:
    """[1 + gains · V, N, Z + D] standardised [z, c], after one with no z."""

    def standardised(values: Tensor, like: Tensor) -> Tensor:
        mean, std = standardiser(like, -2)
        return ((values - mean) / std).clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    z, concepts = standardised(part.variants, fit.variants), standardised(part.concepts, fit.concepts)
    z = torch.cat([torch.zeros_like(z[:1]), *(gain * z for gain in gains)])
    return torch.cat([z, concepts.expand(len(z), -1, -1)], 2)
