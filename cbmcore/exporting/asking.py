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
    """Return [N] the concept that a policy would ask for next, of those that haven't been asked."""
    return POLICIES[policy].choose(situation, is_asked).float().masked_fill(is_asked, -torch.inf).argmax(1)


def situation_of(model: ConceptModel, state: Tensor, values: Tensor) -> Situation:
    return Situation(model, state, values, torch.arange(values.shape[1], device=values.device), torch.Generator())


def best_interview(seen: Observed) -> tuple[str, Outcomes]:
    """Return the policy whose first questions help most, with the outcome after each number of them."""
    if seen.model.offers("answer_chances"):
        return "information", interviews(seen)
    seen = seen.take(torch.arange(min(len(seen), _MOST_ROWS), device=seen.state.device))
    policies = ["confidence", "prefix"]
    if seen.model.offers("learned_scores"):
        policies.append("learned")
    outcomes = {policy: _first_outcomes(seen, policy) for policy in policies}
    best = max(outcomes, key=lambda policy: outcomes[policy].right.sum().item())
    return best, outcomes[best]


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
