"""The parts `policy:LABEL`: a policy's correction curve and its area."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError
from cbmcore.base.registry import is_builtin
from cbmcore.data.ceiling import concept_ceiling
from cbmcore.evaluation.interventions import Curve, curves, geometric_levels, shift_penalty
from cbmcore.evaluation.metrics.spec import Measurement, MetricSpec, Need
from cbmcore.evaluation.part import Context, Output, Part, Rows
from cbmcore.evaluation.policy import PREFIX, VERSIONS, Policy
from cbmcore.training.observed import Observed

PART_PREFIX, AREA_PREFIX = "policy:", "correction_auc@"
_EARLY_CORRECTIONS = 32


def policy_part(policy: Policy) -> Part:
    name = PART_PREFIX + policy.label
    area = "correction_auc" if policy == PREFIX else AREA_PREFIX + policy.label
    needs = (Need.CONCEPTS, Need.SECOND_LABELS) if policy.second else (Need.CONCEPTS,)
    rule = policy.rule
    return Part(
        name,
        partial(_policy, policy, area),
        (MetricSpec(area, name, "fraction", needs=needs, policy=policy),),
        needs=needs,
        version=VERSIONS.get(policy.name, 1),
        is_random=policy.is_random,
        has_scores=True,
        own_functions=() if is_builtin(rule.choose) else tuple(filter(None, (rule.choose, rule.fit))),
    )


def mean_curve(seen: Observed, policy: Policy, context: Context, matched: bool = False) -> Curve:
    """Each sample's curve, averaged over the repeats of a random policy. It is NaN for a sample that a second annotator
    should correct and hasn't labelled."""
    score = bits = None
    for rows, fitted in _fits(seen, policy, context):
        own = seen if len(rows) == len(seen) else seen.take(rows)
        simulated = list(curves(own, policy, context.repeats, matched, fitted))
        if score is None or bits is None:
            score, bits = seen.state.new_full((2, len(seen), simulated[0].score.shape[1]), torch.nan).double()
        score[rows] = torch.stack([curve.score for curve in simulated]).double().mean(0)
        bits[rows] = torch.stack([curve.bits for curve in simulated]).double().mean(0)
    if score is None or bits is None:
        raise UserError(f"No {seen.split} sample has a second labelling, which the policy {policy.label} needs.")
    return Curve(score, bits)


def _fits(seen: Observed, policy: Policy, context: Context) -> Iterator[tuple[Tensor, object]]:
    """The rows to score, and a fit of the policy that has seen none of them."""
    rows, fit = torch.arange(len(seen), device=seen.state.device), policy.rule.fit
    is_scored = torch.ones_like(rows, dtype=torch.bool)
    if policy.second and seen.dataset.second_labels is not None:
        is_scored = torch.from_numpy(~np.isnan(seen.dataset.second_labels[seen.rows]).all(1)).to(rows.device)
    if fit is None or seen.split != "val":
        if is_scored.any():
            yield rows[is_scored], fit and fit(context.observe("val"))
        return
    groups = seen.rows if seen.dataset.groups is None else seen.dataset.groups[seen.rows]
    is_even = torch.from_numpy(np.unique(groups, return_inverse=True)[1] % 2 == 0).to(rows.device)
    for half in (is_even, ~is_even):
        if (half & is_scored).any():
            yield rows[half & is_scored], fit(seen.take(rows[~half]))


def _policy(policy: Policy, area: str, seen: Observed, context: Context) -> Output:
    full = mean_curve(seen, policy, context)
    areas = torch.trapezoid(full.score, dim=1) / (full.score.shape[1] - 1)
    yield Measurement.mean_of(area, len(seen.order), areas)

    shift = {"shift": shift_penalty(seen).cpu().numpy()} if policy == PREFIX else {}
    yield _curve_rows(seen, policy.label, "full", _mean(full.score), cross_entropy=_mean(full.bits), **shift)
    if policy.follows_prefixes:
        is_nested = len(seen.model.levels) > 1
        matched = mean_curve(seen, policy, context, matched=True) if is_nested else full
        yield _curve_rows(seen, policy.label, "matched", _mean(matched.score), cross_entropy=_mean(matched.bits))
    if policy == PREFIX:
        yield _curve_rows(seen, "ceiling", "lookup", concept_ceiling(seen.dataset, seen.order, seen.rows))
        yield from _early_scores(seen, full)
        if seen.model.is_classifier:
            yield _first_fixes(seen, full.score.cpu().numpy() > 0)


def _mean(per_sample: Tensor) -> Array:
    return per_sample.nanmean(0).cpu().numpy()


def _curve_rows(seen: Observed, policy: str, head: str, score: Array, **more: Any) -> Rows:
    measure = "accuracy" if seen.model.is_classifier else "r2"
    columns = {"split": seen.split, "policy": policy, "head": head, "k": np.arange(len(score)), measure: score}
    return Rows("interventions", columns | more)


def _early_scores(seen: Observed, full: Curve) -> Iterator[Rows]:
    """The samples' own curves over the first corrections, so that two models can be compared at any of those."""
    early = full.score[:, 1 : _EARLY_CORRECTIONS + 1].T.float().cpu().numpy()
    columns = {"part": PART_PREFIX + PREFIX.label, "metric": "prefix_curve", "level": np.arange(1, len(early) + 1)}
    yield Rows("sample_scores", {"split": seen.split, "scores": early} | columns)


def _first_fixes(seen: Observed, right: Array) -> Rows:
    """For each initially wrong sample, the first k and the first geometric level at which it is right, or NaN.

    `own_cost` is the first of the model's own levels at which it is right, or K.
    """
    wrong = ~right[:, 0]
    levels = np.array(geometric_levels(len(seen.order)))
    own_levels = np.array(seen.model.levels)
    by_k, by_level, by_own = right[wrong], right[wrong][:, levels], right[wrong][:, own_levels]
    columns = {
        "split": seen.split,
        "sample": seen.rows[wrong],
        "k": np.where(by_k.any(1), by_k.argmax(1), np.nan),
        "level": np.where(by_level.any(1), levels[by_level.argmax(1)], np.nan),
        "own_cost": np.where(by_own.any(1), own_levels[by_own.argmax(1)], own_levels[-1]),
    }
    return Rows("stopping", columns)
