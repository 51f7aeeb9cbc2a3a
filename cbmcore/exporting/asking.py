"""Choosing on validation how an export asks for concepts, one at a time."""

from dataclasses import replace

import torch
from torch import Tensor

from cbmcore.evaluation.curves.questions import interviews
from cbmcore.evaluation.curves.stopping_rule import Outcomes
from cbmcore.evaluation.policies.policy import POLICIES
from cbmcore.evaluation.policies.situation import Situation
from cbmcore.models.protocol import ConceptModel
from cbmcore.training.observed import Observed

_MOST_QUESTIONS = 12
_MOST_ROWS = 500


def next_concept(policy: str, situation: Situation, is_asked: Tensor) -> Tensor:
    """[N] the concept that the policy would ask for, of those that haven't been."""
    return POLICIES[policy].choose(situation, is_asked).float().masked_fill(is_asked, -torch.inf).argmax(1)


def situation_of(model: ConceptModel, state: Tensor, values: Tensor) -> Situation:
    return Situation(model, state, values, torch.arange(values.shape[1], device=values.device), torch.Generator())


def best_interview(seen: Observed) -> tuple[str, Outcomes]:
    """The policy whose first questions help most, with the outcome after each number of them."""
    if seen.model.offers("answer_chances"):
        return "information", interviews(seen)
    seen = seen.take(torch.arange(min(len(seen), _MOST_ROWS), device=seen.state.device))
    policies = ["confidence", "prefix", *["learned"] * seen.model.offers("learned_scores")]
    return max(((name, _first_outcomes(seen, name)) for name in policies), key=lambda pair: pair[1].right.sum().item())


@torch.no_grad()
def _first_outcomes(seen: Observed, policy: str) -> Outcomes:
    truth = torch.from_numpy(seen.dataset.concept_values[seen.rows][:, seen.order]).to(seen.state.device)
    situation = replace(
        situation_of(seen.model, seen.state, torch.full_like(truth, torch.nan)), _predicted=seen.probabilities
    )
    is_asked = torch.zeros_like(truth, dtype=torch.bool)
    verdicts = [seen.verdict(seen.output())]
    for _ in range(min(_MOST_QUESTIONS, truth.shape[1])):
        is_asked = is_asked.scatter(1, next_concept(policy, situation, is_asked)[:, None], True)
        situation = replace(situation, values=torch.where(is_asked, truth, torch.nan))
        verdicts.append(seen.verdict(situation.output(), share=(~situation.values.isnan()).double().mean(1)))
    confidence, predicted = map(torch.stack, zip(*verdicts, strict=True))
    return Outcomes(confidence.cpu(), (predicted == seen.truth.target).cpu())
