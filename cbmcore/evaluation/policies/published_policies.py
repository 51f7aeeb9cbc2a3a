"""Intervention policies from the literature. q is the class distribution, and qᵛ that with one concept set to v.

An expectation over v uses the model's own probabilities. A continuous concept has none, and is asked for last.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from cbmcore.evaluation.policies.policy import register_policy
from cbmcore.evaluation.policies.situation import PolicyError, Situation
from cbmcore.training.observed import Observed

LAST = -1e30
NUMBERS_AT_ONCE = 2**21


def value_chances(seen: Situation) -> Tensor:
    """[V, N, K] the probability of each value of each concept."""
    columns = seen.model.columns
    predicted = seen.probabilities
    chances = predicted.new_zeros(max(2, *(concept.width for concept in columns.concepts)), *seen.values.shape)
    firsts = predicted[:, columns.offsets[:-1]]
    chances[0] = 1 - firsts
    chances[1] = firsts
    for j, concept in enumerate(columns.concepts):
        if concept.kind == "categorical":
            shares = predicted[:, columns.offsets[j] : columns.offsets[j + 1]].clamp(min=1e-12)
            chances[: concept.width, :, j] = (shares / shares.sum(1, keepdim=True)).T
    return chances * ~is_continuous(seen)


def is_continuous(seen: Situation) -> Tensor:
    return seen.model.columns.continuous[seen.model.columns.offsets[:-1]]


def expected(seen: Situation, of: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return E[of(ln qᵛ, ln q)] for each concept [N, K]. `of` takes tensors [n, K, C] and [n, 1, C]."""
    size = max(1, NUMBERS_AT_ONCE // (len(seen.units) * seen.model.outputs))
    results = []
    for some in seen.split(size):
        now = some.output().log_softmax(1)[:, None]
        total = torch.zeros_like(some.values)
        for value, chance in enumerate(value_chances(some)):
            trying = torch.where((chance > 0) & some.values.isnan(), float(value), torch.nan)
            total += chance * of(some.outputs_if_each(trying).log_softmax(2), now)
        results.append(total)
    return torch.cat(results)


def _entropy(logs: Tensor) -> Tensor:
    return -(logs.exp() * logs).sum(2)


@register_policy("ectp", once=True, needs=["classes"])
def _ectp(seen: Situation, corrected: Tensor) -> Tensor:
    """Shin et al. (2023): E[KL(qᵛ ‖ q)]."""
    change = expected(seen, lambda then, now: (then.exp() * (then - now)).sum(2))
    return change.masked_fill(is_continuous(seen), LAST)


@register_policy("eudtp", once=True, needs=["classes"])
def _eudtp(seen: Situation, corrected: Tensor) -> Tensor:
    """Shin et al. (2023): H(q) − E[H(qᵛ)]."""
    return expected(seen, lambda then, now: _entropy(now) - _entropy(then)).masked_fill(is_continuous(seen), LAST)


@register_policy("cctp", once=True, needs=["linear_head"])
def _cctp(seen: Situation, corrected: Tensor) -> Tensor:
    """Shin et al. (2023): p · Σ_class |W|, summed over a concept's columns."""
    weights = seen.model.head_weights()
    if weights is None:
        raise PolicyError("it needs a linear head, and the model's `head_weights` gave None")
    return torch.zeros_like(seen.values).index_add_(1, seen.model.columns.owner, seen.probabilities.abs() * weights)


@torch.no_grad()
def _score_with_each_alone(val: Observed) -> Tensor:
    """[K] validation accuracy, or the negative squared error, with only that concept corrected."""
    columns = val.model.columns
    truth = torch.where(val.truth.known[:, columns.offsets[:-1]], columns.decode(val.truth.concepts), torch.nan)
    units = torch.arange(truth.shape[1], device=truth.device)
    whole = Situation(val.model, val.state, torch.full_like(truth, torch.nan), units, torch.Generator())
    size = max(1, NUMBERS_AT_ONCE // (len(units) * val.model.outputs))
    total = torch.zeros_like(truth[0])
    for some, answers, target in zip(whole.split(size), truth.split(size), val.truth.target.split(size), strict=True):
        outputs = some.outputs_if_each(answers)
        if val.model.is_classifier:
            total += (outputs.argmax(2) == target[:, None]).sum(0)
        else:
            total -= (outputs[..., 0] - target[:, None]).square().sum(0)
    return total / len(val)


@register_policy("validation", fit=_score_with_each_alone, once=True)
def _validation(seen: Situation, corrected: Tensor) -> Tensor:
    """Use one order for all samples, by each concept's gain on validation.

    A group has the score of its best concept.
    """
    scores = cast(Tensor, seen.fitted)
    best = torch.full_like(scores, -torch.inf).scatter_reduce(0, seen.units, scores, "amax")
    return best[seen.units].expand_as(corrected)


@register_policy("learned", needs=["learned_policy"])
def _learned(seen: Situation, corrected: Tensor) -> Tensor:
    """The policy that the model was trained with, as IntCEM is."""
    chunks = seen.split(seen.model.rows_at_once)
    return torch.cat([seen.model.learned_scores(some.state, some.correction) for some in chunks])
