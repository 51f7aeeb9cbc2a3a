"""The parts `policy:LABEL`: a policy's correction curve and its area. The objective `area_score` is built on one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cbmcore.evaluation.policies.coop  # noqa: F401  Registers it, and the other published policies.
from cbmcore.config.errors import UserError
from cbmcore.config.registry import is_builtin
from cbmcore.data.statistics.ceiling import concept_ceiling, lookup_answers
from cbmcore.evaluation.costs import cost_of_each
from cbmcore.evaluation.curves.interventions import Curve, PolicyTuning, Simulation, geometric_levels, shift_penalty
from cbmcore.evaluation.curves.realignment import fit_realigner
from cbmcore.evaluation.experts.simulated import has_recorded_answers
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part, PartOutput
from cbmcore.evaluation.policies.policy import PREFIX, VERSIONS, definition_of, is_random, parse_policy
from cbmcore.runtime.arrays import Array
from cbmcore.store.rows import Rows
from cbmcore.store.specs import MetricSpec, Policy
from cbmcore.training.observed import Observed

PART_PREFIX = "policy:"
AREA_PREFIX = "correction_auc@"
_EARLY_CORRECTIONS = 32
_REALIGNMENT_ROWS = 4096


def policy_part(policy: Policy) -> Part:
    name = PART_PREFIX + policy.label
    area = "correction_auc" if policy == PREFIX else AREA_PREFIX + policy.label
    definition = definition_of(policy)
    needs = tuple(map(Need, definition.needs))
    if not policy.weighs_answers:
        needs = (Need.CONCEPTS, *needs)
    if policy.has_real_answers:
        needs = (*needs, Need.SECOND_LABELS if policy.second else Need.ANSWER_RATES)
    return Part(
        name,
        partial(_policy, policy, area),
        (MetricSpec(area, name, "fraction", needs=needs, policy=policy, rate="over_samples"),),
        needs=needs,
        version=VERSIONS.get(policy.name, 1),
        is_random=is_random(policy),
        has_scores=True,
        reads_people=policy.has_real_answers or policy.weighs_answers,
        own_functions=() if is_builtin(definition.choose) else tuple(filter(None, (definition.choose, definition.fit))),
    )


def mean_curve(seen: Observed, policy: Policy, context: Context, matched: bool = False) -> Curve:
    """Return each sample's correction curve, averaged over the repeats of a random policy.

    Under `:second`, the curve is NaN for a sample without a recorded answer.
    """
    mean = None
    for rows, tuning in _tunings(seen, policy, context):
        simulation = Simulation(seen if len(rows) == len(seen) else seen.take(rows), policy, tuning)
        simulated = [simulation.curve(matched) for _ in range(context.repeats if is_random(policy) else 1)]
        if mean is None:
            mean = seen.state.new_full((3, len(seen), simulation.count + 1), torch.nan, dtype=torch.double)
        total = sum(torch.stack([curve.score, curve.bits, curve.cost]).double() for curve in simulated)
        mean[:, rows] = torch.as_tensor(total) / len(simulated)
    if mean is None:
        raise UserError(f"No {seen.split} sample has a recorded answer, which the policy {policy.label} needs.")
    return Curve(*mean)


def _tunings(seen: Observed, policy: Policy, context: Context) -> Iterator[tuple[Tensor, PolicyTuning]]:
    """Yield the rows to score, each time with a tuning of the policy that has seen none of them."""
    rows = torch.arange(len(seen), device=seen.state.device)
    definition = definition_of(policy)
    is_scored = has_recorded_answers(seen) if policy.second else torch.ones_like(rows, dtype=torch.bool)
    if seen.split != "val" or not (definition.fit or definition.settings or policy.realign):
        if is_scored.any():
            yield rows[is_scored], _tuned(context.observe("val"), policy, context)
        return
    groups = seen.rows if seen.dataset.groups is None else seen.dataset.groups[seen.rows]
    is_even = torch.from_numpy(np.unique(groups, return_inverse=True)[1] % 2 == 0).to(rows.device)
    for half in (is_even, ~is_even):
        if (half & is_scored).any():
            yield rows[half & is_scored], _tuned(seen.take(rows[~half]), policy, context)


def _tuned(val: Observed, policy: Policy, context: Context) -> PolicyTuning:
    definition = definition_of(policy)
    tuning = PolicyTuning(definition.fit and definition.fit(val))
    policy = replace(policy, second=False, rates=False)
    if context.costs:
        costs = cost_of_each(context.costs, val.model.problem.concepts)
        tuning = replace(tuning, costs=torch.from_numpy(costs).to(val.state.device))
    if definition.settings:
        candidates = [replace(tuning, fitted=setting) for setting in definition.settings(bool(context.costs))]
        tuning = max(candidates, key=lambda candidate: _early_merit(Simulation(val, policy, candidate).curve()))
    if policy.realign:
        train = context.observe("train").labelled()
        rows = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))[:_REALIGNMENT_ROWS]
        on_train = Simulation(train.take(rows), policy, tuning)
        on_val = Simulation(val, policy, tuning)
        realigner = fit_realigner(val.model.columns, on_train.rollouts(), on_val.rollouts(), on_val.count, val.seed)
        tuning = replace(tuning, realign=realigner)
    return tuning


def _early_merit(curve: Curve) -> float:
    """Rate a curve by its score after 1, 5, 25 and 50% of the corrections or their cost, with the early ones
    weighing most.
    """
    shares = np.array([0.01, 0.05, 0.25, 0.5])
    score = _mean(curve.score)
    cost = _mean(curve.cost)
    spent = cost / cost[-1] if cost[-1] else np.linspace(0, 1, len(score))
    return float(np.interp(shares, spent, score) @ (1 - shares))


def _policy(policy: Policy, area: str, seen: Observed, context: Context) -> PartOutput:
    full = mean_curve(seen, policy, context)
    yield Measurement.mean_of(area, len(seen.order), full.areas)

    cost = {"cost": _mean(full.cost)} if context.costs else {}
    shift = {"shift": shift_penalty(seen).cpu().numpy()} if policy == PREFIX else {}
    more = cost | shift | {"cross_entropy": _mean(full.bits)} | _balanced(seen, full)
    yield _curve_rows(seen, policy.label, "full", _mean(full.score), **more)
    if policy.follows_prefixes:
        is_nested = len(seen.model.levels) > 1
        matched = mean_curve(seen, policy, context, matched=True) if is_nested else full
        yield _curve_rows(
            seen, policy.label, "matched", _mean(matched.score), cross_entropy=_mean(matched.bits), **cost
        )
    if policy == PREFIX:
        yield _curve_rows(seen, "ceiling", "lookup", concept_ceiling(seen.dataset, seen.order, seen.rows))
        if seen.model.is_classifier:
            yield _first_fixes(seen, full, matched)
    if not (policy.by_group or policy.realign or policy.is_oracle or definition_of(policy).random):
        yield from _early_scores(seen, policy, full)


def _balanced(seen: Observed, curve: Curve) -> dict[str, Array]:
    if not seen.model.is_classifier:
        return {}
    is_scored = ~curve.score[:, 0].isnan()
    target = seen.truth.target[is_scored]
    weights = 1 / target.bincount()[target].double()
    columns = {"balanced_accuracy": (weights @ curve.score[is_scored] / weights.sum()).cpu().numpy()}
    if seen.model.outputs == 2:
        is_positive = seen.truth.target == seen.dataset.positive
        columns |= {"sensitivity": _mean(curve.score[is_positive]), "specificity": _mean(curve.score[~is_positive])}
    return columns


def _mean(per_sample: Tensor) -> Array:
    return per_sample.nanmean(0).cpu().numpy()


def _curve_rows(seen: Observed, policy: str, head: str, score: Array, **more: Any) -> Rows:
    measure = "accuracy" if seen.model.is_classifier else "r2"
    columns = {"split": seen.split, "policy": policy, "head": head, "k": np.arange(len(score)), measure: score}
    return Rows("interventions", columns | more)


def _early_scores(seen: Observed, policy: Policy, full: Curve) -> Iterator[Rows]:
    """Yield each sample's curve over the first corrections, so that two models can be compared at any of those."""
    early = full.score[:, : _EARLY_CORRECTIONS + 1].T.float().cpu().numpy()
    columns = {"part": PART_PREFIX + policy.label, "metric": "prefix_curve", "level": np.arange(len(early))}
    yield Rows("sample_scores", {"split": seen.split, "scores": early} | columns)


def _first_fixes(seen: Observed, full: Curve, matched: Curve) -> Rows:
    """Record when each wrongly classified sample is first put right by the matched head.

    `k` is that number of corrections, and `level` the first geometric level at which the head is right; both are NaN
    if it never is. `own_cost` is the first of the model's own levels at which it is right, or K. `full_level` and
    `lookup_level` are the first geometric level for the full head and for the lookup table, or K + 1 if there is none.
    """
    wrong = (full.score[:, 0] == 0).cpu().numpy()
    right = (matched.score > 0).cpu().numpy()
    right[:, 0] = ~wrong
    levels = np.array(geometric_levels(len(seen.order)))
    own_levels = np.array(seen.model.levels)
    by_k = right[wrong]
    by_level = right[wrong][:, levels]
    by_own = right[wrong][:, own_levels]
    by_full = (full.score > 0).cpu().numpy()[wrong][:, levels]
    answers = lookup_answers(seen.dataset, seen.order, seen.rows[wrong])
    by_lookup = (answers == seen.dataset.labels[seen.rows[wrong]]).T[:, levels]
    never = levels[-1] + 1
    columns = {
        "split": seen.split,
        "head": "matched",
        "sample": seen.rows[wrong],
        "k": np.where(by_k.any(1), by_k.argmax(1), np.nan),
        "level": np.where(by_level.any(1), levels[by_level.argmax(1)], np.nan),
        "own_cost": np.where(by_own.any(1), own_levels[by_own.argmax(1)], own_levels[-1]),
        "full_level": np.where(by_full.any(1), levels[by_full.argmax(1)], never),
        "lookup_level": np.where(by_lookup.any(1), levels[by_lookup.argmax(1)], never),
    }
    return Rows("stopping", columns)


def _area_score(seen: Observed, context: Context) -> Iterator[Measurement]:
    top = seen.model.levels[-1]
    plain = seen.headline(top)
    area = mean_curve(seen, parse_policy("random:group"), context).areas.mean().item() if seen.is_correctable else plain
    yield Measurement("area_score", top, (plain + area) / 2)


AREA_SCORE = Part("area_score", _area_score, (MetricSpec("area_score", "area_score", "fraction"),), is_random=True)
