"""The part `best_policy`: choose a policy on validation, and count the questions that it needs to halve the errors.

A question is one group of concepts. Only the winner meets the scored split.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cbmcore.evaluation.curves.corrections import mean_curve, policy_part
from cbmcore.evaluation.needs import Need, are_met
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.evaluation.policies.policy import definition_of, parse_policy
from cbmcore.evaluation.policies.situation import Situation
from cbmcore.store.specs import MetricSpec, Policy
from cbmcore.training.observed import Observed

_PLAIN = ("confidence", "prefix", "random", "cctp", "learned", "information")
_LOOKING_AHEAD = ("validation", "ectp", "eudtp", "coop")
"""The policies that try out answers, which is slow for some models."""
_CANDIDATES = [*(f"{name}:group" for name in _PLAIN + _LOOKING_AHEAD), "confidence:group:realign"]
_EXPERT_ERROR = 0.1
_MOST_PASSES = 200


def questions_to_halve(accuracy: Tensor) -> float:
    """Return the number of questions, interpolated, after which a curve has half its errors. NaN if it never has."""
    errors = (1 - accuracy).tolist()
    for k, error in enumerate(errors):
        if error <= errors[0] / 2:
            return k - (errors[0] / 2 - error) / (errors[k - 1] - error) if k else 0.0
    return math.nan


def _passes(val: Observed, policy: Policy) -> float:
    """Return how many forward passes a policy needs to try out answers. It needs none if answers add up."""
    if policy.name not in _LOOKING_AHEAD:
        return 0
    concepts = val.model.columns.concepts
    nothing = val.state.new_full((len(val), len(concepts)), torch.nan)
    seen = Situation(val.model, val.state, nothing, torch.arange(len(concepts)), torch.Generator())
    if seen.adds_up:
        return 0
    definition = definition_of(policy)
    answers = sum(max(concept.width, 2) for concept in concepts)
    return answers * len(concepts) / 2 * (1 + len(definition.settings(False))) if definition.settings else answers


def _candidates(val: Observed) -> list[Policy]:
    suited = (policy for policy in map(parse_policy, _CANDIDATES) if are_met(policy_part(policy).needs, val))
    return [policy for policy in suited if _passes(val, policy) <= _MOST_PASSES]


def _best_policy(seen: Observed, context: Context) -> Iterator[Measurement]:
    top = len(seen.order)
    val = context.observe("val")
    context = replace(context, costs=())
    areas = {policy: mean_curve(val, policy, context).areas.mean().item() for policy in _candidates(val)}
    yield from (Measurement(f"tried@{policy.label}", top, area) for policy, area in areas.items())
    best = max(areas, key=areas.__getitem__)
    for prefix, policy in (("", best), ("erring_", replace(best, error=_EXPERT_ERROR))):
        curve = mean_curve(seen, policy, context)
        yield Measurement.mean_of(f"{prefix}best_policy_auc", top, curve.areas)
        yield Measurement(f"{prefix}questions_to_halve", top, questions_to_halve(curve.score.mean(0)))


_NEEDS = (Need.CLASSES, Need.CONCEPTS)
_spec = partial(MetricSpec, part="best_policy", needs=_NEEDS, is_objective=False)
_SPECS = [
    *(_spec(f"{prefix}best_policy_auc", unit="fraction") for prefix in ("", "erring_")),
    *(_spec(f"{prefix}questions_to_halve", higher_is_better=False) for prefix in ("", "erring_")),
    *(_spec(f"tried@{label}", unit="fraction") for label in _CANDIDATES),
]
BEST_POLICY = Part("best_policy", _best_policy, tuple(_SPECS), _NEEDS, is_random=True, has_scores=True)
