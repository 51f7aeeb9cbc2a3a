"""The policy `coop` of Chauhan et al. (2023): H(p) + β |E[qᵛ(ŷ)] − q(ŷ)| − γ · cost, for the present prediction ŷ.

q is the class distribution, and qᵛ that with one concept set to v. γ is relative to the mean cost and to 1 + β, so that
one set of values serves any costs. A group's cost is its sum.
"""

import math
from itertools import product
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cbmcore.evaluation.policies.policy import POLICIES, Choose, PolicyDefinition
from cbmcore.evaluation.policies.published_policies import LAST, NUMBERS_AT_ONCE, expected, is_continuous, value_chances
from cbmcore.evaluation.policies.situation import Situation

_TINY = 1e-30


class CoopWeights(NamedTuple):
    """The weights β and γ in CooP's score."""

    importance: float
    cost: float


def _weights(has_costs: bool) -> list[CoopWeights]:
    """Return the weights to try on validation. The first is the untuned choice, which wins a tie."""
    ratios = (10, 1, 100, 0.1, 1000, 0.01, 0.001)
    return [CoopWeights(*pair) for pair in product(ratios, (0, 0.1, 1) if has_costs else (0,))]


def _scores(seen: Situation, chances: Tensor, gains: Tensor) -> Tensor:
    weights = cast(CoopWeights, seen.fitted)
    scores = torch.special.entr(chances).sum(0) / math.log(2) + weights.importance * gains.abs()
    if seen.costs is not None:
        of_units = seen.units.bincount(seen.costs)
        scores = scores - weights.cost * (1 + weights.importance) * of_units[seen.units] / of_units.mean()
    return scores.masked_fill(is_continuous(seen), LAST)


def _coop(seen: Situation, corrected: Tensor) -> Tensor:
    def gain(then: Tensor, now: Tensor) -> Tensor:
        best, predicted = now.max(2, keepdim=True)
        return (then.take_along_dim(predicted, 2).exp() - best.exp())[..., 0]

    return _scores(seen, value_chances(seen), expected(seen, gain))


class _Tabulated:
    """CooP for answers that add up. Each multiplies the classes' probabilities by factors that are found only once."""

    def __init__(self, seen: Situation) -> None:
        self._chances = value_chances(seen)
        self._logits = seen.output()
        self._is_told = torch.zeros_like(seen.values, dtype=torch.bool)
        size = max(1, NUMBERS_AT_ONCE // (len(seen.units) * seen.model.outputs))
        self._factors = torch.cat([self._factors_of(some) for some in seen.split(size)])  # [N, V, K, C]

    def _factors_of(self, seen: Situation) -> Tensor:
        last = seen.values.new_tensor([max(concept.width, 2) - 1 for concept in seen.model.columns.concepts])
        values = (last.clamp(max=value).expand_as(seen.values) for value in range(len(self._chances)))
        terms = torch.stack([seen.outputs_if_each(trying) for trying in values], 1) - seen.output()[:, None, None]
        return (terms - terms.amax(3, keepdim=True)).exp_().clamp_(min=_TINY)

    def __call__(self, seen: Situation, corrected: Tensor) -> Tensor:
        sample, concept = (~seen.values.isnan() & ~self._is_told).nonzero().T
        self._is_told[sample, concept] = True
        told = self._factors[sample, seen.values[sample, concept].long(), concept]
        self._logits = self._logits.index_add(0, sample, told.log())

        beliefs = self._logits.softmax(1)
        best, predicted = beliefs.max(1)
        # On a CPU, a row times a matrix is four times as fast as a matrix times a column.
        totals = (beliefs[:, None] @ self._factors.flatten(1, 2).mT).view(self._factors.shape[:3])
        kept = self._factors[torch.arange(len(seen), device=best.device), :, :, predicted] / totals
        return _scores(seen, self._chances, best[:, None] * (self._chances * (kept - 1).transpose(0, 1)).sum(0))


def _begin(seen: Situation) -> Choose:
    return _Tabulated(seen) if seen.adds_up and not seen.model.columns.any_continuous else _coop


POLICIES.register("coop")(PolicyDefinition(_coop, needs=("classes",), settings=_weights, begin=_begin))
