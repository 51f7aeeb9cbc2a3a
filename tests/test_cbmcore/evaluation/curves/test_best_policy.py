"""The best policy is chosen on validation, and its questions follow from its curve."""

import math
from dataclasses import replace

import pytest
import torch

import cbmcore
from cbmcore.evaluation.curves import best_policy
from cbmcore.evaluation.curves.best_policy import BEST_POLICY, questions_to_halve
from cbmcore.evaluation.curves.corrections import mean_curve
from cbmcore.evaluation.part import Context
from cbmcore.evaluation.policies.policy import parse_policy

from support import model_config


@pytest.mark.parametrize(
    ("curve", "expected"),
    [([0.8, 1, 1], 0.5), ([0.6, 0.5, 0.7, 0.9], 2.5), ([0.5, 0.75], 1), ([1, 1], 0), ([0.8, 0.89], math.nan)],
)
def test_the_questions_that_halve_the_errors(curve, expected):
    assert questions_to_halve(torch.tensor(curve).double()) == pytest.approx(expected, abs=1e-6, nan_ok=True)


def measured(run, seen):
    return {m.metric: m.value for m in BEST_POLICY.compute(seen, Context(run.observe, repeats=1))}


def tried(values):
    return {name.removeprefix("tried@"): area for name, area in values.items() if name.startswith("tried@")}


def test_the_winner_on_validation_is_scored_whatever_the_test_labels_are(table):
    run = cbmcore.train(model_config("evidence", table) | {"train.epochs": 2}, table)
    seen = run.observe("test")
    values = measured(run, seen)
    areas = tried(values)
    assert {"coop:group", "information:group", "confidence:group:realign"} <= areas.keys()
    assert "cctp:group" not in areas
    winner = max(areas, key=areas.get)
    for prefix, label in (("", winner), ("erring_", f"{winner}:error=0.1")):
        curve = mean_curve(seen, parse_policy(label), Context(run.observe, repeats=1)).score.mean(0)
        assert values[f"{prefix}best_policy_auc"] == pytest.approx(torch.trapezoid(curve).item() / (len(curve) - 1))
    assert values["erring_best_policy_auc"] < values["best_policy_auc"]
    assert tried(measured(run, replace(seen, truth=seen.truth._replace(target=seen.truth.target.roll(1))))) == areas


def test_a_policy_that_would_run_the_model_too_often_is_left_out(table, monkeypatch):
    run = cbmcore.train(model_config("hard", table) | {"train.epochs": 1}, table)
    names = {policy.name for policy in best_policy._candidates(run.observe("val"))}
    assert "ectp" in names
    assert "coop" not in names
    monkeypatch.setattr(best_policy, "_MOST_PASSES", 512)
    assert "coop" in {policy.name for policy in best_policy._candidates(run.observe("val"))}
