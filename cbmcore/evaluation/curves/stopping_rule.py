"""When to stop checking concepts, without knowing the label.

An expert corrects longer and longer prefixes, and stops at the first stage whose confidence reaches that stage's
threshold. The thresholds come from validation data: among the samples that get to a stage, those that stop there
are right at least as often as the target asks.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from cbmcore.evaluation.curves.interventions import geometric_levels
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.models.protocol import ConceptModel
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed

TARGETS = (0.8, 0.9, 0.95, 0.99)


class Outcomes(NamedTuple):
    """The head's confidence at each stage, and whether it is right. Both are [stages, N]."""

    confidence: Tensor
    right: Tensor


def stages(model: ConceptModel, budget: int) -> list[tuple[int, int]]:
    """Each stage's number of checked concepts and its head. Before any check, the budget's own head answers."""
    sizes = model.levels if len(model.levels) > 1 else geometric_levels(model.levels[0])
    return [(0, budget), *((k, model.head_for(k)) for k in sizes if k < budget), (budget, budget)]


def outcomes(seen: Observed, plan: list[tuple[int, int]]) -> Outcomes:
    verdicts = [seen.verdict(seen.output(head, k), head, seen.corrected_share(head, k)) for k, head in plan]
    confidence, predicted = map(torch.stack, zip(*verdicts, strict=True))
    return Outcomes(confidence.cpu(), (predicted == seen.truth.target).cpu())


def calibrate(validation: Outcomes, target: float) -> list[float]:
    """Return each stage's lowest threshold that meets the target.

    Above 1 means never stop; the last stage always stops.
    """
    going = torch.ones(validation.right.shape[1], dtype=torch.bool)
    thresholds = []
    for confidence, right in zip(validation.confidence[:-1], validation.right, strict=False):
        ranked, order = confidence[going].sort(descending=True)
        # One extra error is counted, so that a lucky handful at the top can't open a stage.
        accuracy = right[going][order].cumsum(0) / torch.arange(2, len(order) + 2)
        ends_a_tie = ranked > torch.cat([ranked[1:], torch.tensor([-math.inf])])
        allowed = ranked[(accuracy >= target) & ends_a_tie]
        thresholds.append(allowed[-1].item() if len(allowed) else 2.0)
        going &= confidence < thresholds[-1]
    return [*thresholds, 0.0]


def walk(stop: Tensor, right: Tensor, plan: list[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """Stop each sample at its first `stop`.

    Return how many concepts it has checked [N], and whether it is then right.
    """
    end = torch.cat([stop[:-1], torch.ones_like(stop[-1:])]).byte().argmax(0)
    return torch.tensor([k for k, _ in plan])[end].double(), right.gather(0, end[None])[0].double()


def at_fixed_cost(checked: Tensor, right: Tensor, validation: Outcomes, plan: list[tuple[int, int]]) -> Tensor:
    """Each sample's chance of being right [N] under a fixed budget that costs what a rule does on average.

    A cost between two stages is met by giving some samples, drawn at random, the one and the rest the other. Of the
    pairs of stages that can meet it, the best on validation is taken.
    """
    cost = checked.mean().item()
    budgets = [k for k, _ in plan]
    accuracy = validation.right.double().mean(1).tolist()
    mixtures = []
    for low, high in combinations(range(len(plan)), 2):
        if budgets[low] <= cost <= budgets[high]:
            share = (cost - budgets[low]) / (budgets[high] - budgets[low])
            mixtures.append((accuracy[low] + share * (accuracy[high] - accuracy[low]), low, high, share))
    _, low, high, share = max(mixtures)
    at_low = right[low].double()
    at_high = right[high].double()
    slope = (at_high - at_low).mean() / (budgets[high] - budgets[low])
    # The last term has a mean of 0. It carries the sampling error of the cost itself.
    return at_low.lerp(at_high, share) + slope * (checked - cost)


def _measure(seen: Observed, context: Context) -> Iterator[Measurement]:
    top = seen.model.levels[-1]
    plan = stages(seen.model, top)
    validation = outcomes(context.observe("val").labelled(), plan)
    confidence, right = outcomes(seen, plan)
    for (budget, _), hits in zip(plan, right, strict=True):
        yield Measurement("budget_accuracy", budget, hits.double().mean().item())

    stops = {f"rule@{t}": confidence >= torch.tensor(calibrate(validation, t))[:, None] for t in TARGETS}
    stops["lazy"] = right  # The paper's rule, which knows the label.
    for rule, stop in stops.items():
        checked, hits = walk(stop, right, plan)
        yield Measurement.mean_of(f"{rule}_checked", top, checked)
        yield Measurement.mean_of(f"{rule}_accuracy", top, hits)
        yield Measurement.mean_of(f"{rule}_fixed_accuracy", top, at_fixed_cost(checked, right, validation, plan))


_NEEDS = (Need.CLASSES, Need.CONCEPTS)


def _specs() -> Iterator[MetricSpec]:
    spec = partial(MetricSpec, part="stopping_rule", needs=_NEEDS, is_objective=False)
    yield spec("budget_accuracy", unit="fraction", rate="over_samples")
    for rule, target in [*((f"rule@{target}", target) for target in TARGETS), ("lazy", None)]:
        yield spec(f"{rule}_checked", higher_is_better=False, target=target)
        yield spec(f"{rule}_accuracy", unit="fraction", rate="over_samples", target=target)
        yield spec(f"{rule}_fixed_accuracy", unit="fraction", rate="over_samples", target=target)


STOPPING_RULE = Part("stopping_rule", _measure, tuple(_specs()), needs=_NEEDS, version=2, has_scores=True)
