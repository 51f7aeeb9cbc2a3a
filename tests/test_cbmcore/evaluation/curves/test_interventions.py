from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import rel_entr

import cbmcore
from cbmcore import Correction, UserError
from cbmcore.evaluation.catalogue import find_part
from cbmcore.evaluation.curves import stopping_rule
from cbmcore.evaluation.curves.interventions import PolicyTuning, Simulation, geometric_levels, shift_penalty
from cbmcore.evaluation.evaluator import Evaluation
from cbmcore.evaluation.policies.policy import parse_policy

from support import blobs, model_config


@pytest.fixture(scope="module")
def run(table):
    return cbmcore.train(model_config("matryoshka", table), table)


def mean_curve(seen, label, matched=False):
    return torch.stack([curve.score for curve in curves(seen, parse_policy(label), 5, matched)]).mean((0, 1))


def test_all_policies_share_their_ends_and_the_oracle_is_on_top(run):
    seen, figures = run.observe("test"), cbmcore.evaluate(run)
    oracle = mean_curve(seen, "oracle")
    assert (oracle.diff() >= 0).all()
    for label in ("prefix", "random", "confidence", "prefix:group", "random:group", "confidence:group"):
        curve = mean_curve(seen, label)
        assert curve[[0, -1]].tolist() == pytest.approx([figures["accuracy", 8], figures["corrected_accuracy", 8]])
        assert len(curve) == (3 if "group" in label else 9)
        assert "group" in label or (oracle >= curve - 1e-6).all()
    for level in run.model.levels:
        assert mean_curve(seen, "prefix", True)[level] == pytest.approx(figures["corrected_accuracy", level])
        assert mean_curve(seen, "prefix")[level] == pytest.approx(figures["corrected_accuracy_full", level])


def test_lowest_confidence_is_chosen_per_image(run):
    seen = run.observe("test")
    least = seen.state.abs().argmin(1)
    assert len(least.unique()) > 3
    with torch.no_grad():
        output = run.model.predict(seen.state, Correction(seen.truth.concepts, torch.arange(8) == least[:, None]))
    assert torch.equal(
        next(curves(seen, parse_policy("confidence"), 1)).score[:, 1].bool(), output.argmax(1) == seen.truth.target
    )


def test_a_fallible_expert_does_worse_the_more_often_they_err(run):
    ends = [mean_curve(run.observe("test"), f"prefix:error={error}")[-1] for error in (0, 0.1, 0.4, 1)]
    assert ends == sorted(ends, reverse=True)
    assert len(set(map(float, ends))) == 4
    assert ends[-1] < 0.1
    assert ends[0] == pytest.approx(cbmcore.evaluate(run)["corrected_accuracy", 8])
    with pytest.raises(UserError, match="Did you mean 'oracle'"):
        parse_policy("orakle")


def test_samples_that_no_correction_fixes_are_kept_as_censored(table):
    run = cbmcore.train(model_config("cbm", table) | {"model.top_k": 2}, table)
    blocks = dict(Evaluation(run).measure(find_part("policy:prefix"), "test").other_rows)
    stopping, figures = blocks["stopping"], cbmcore.evaluate(run)
    assert len(stopping["k"]) == round((1 - figures["accuracy", 2]) * figures["samples", 2])
    assert 0 < np.isnan(stopping["k"]).sum() < len(stopping["k"])


def test_the_test_split_has_no_say_in_training_or_in_what_corrections_write(table, tmp_path):
    frame = blobs().assign(split=np.where(np.arange(600) < 400, "train", "test"))
    states = []
    for is_spoilt in (False, True):
        if is_spoilt:
            frame.loc[400:, frame.columns.str.startswith("feature:")] *= -50
            frame.loc[400:, frame.columns.str.contains("::")] = 1
            frame.loc[400:, "label"] = "class 3"
        frame.to_csv(tmp_path / "table.csv", index=False)
        balanced = {"train.epochs": 2, "train.balance_classes": True, "train.balance_concepts": True}
        run = cbmcore.train(model_config("matryoshka", table) | balanced, tmp_path / "table.csv")
        cbmcore.evaluate(run, "test", ["stopping_rule", "correction_auc"])
        states.append(run.network.state_dict() | {"order": torch.tensor(run.order)})
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("label", ["prefix", "random", "confidence", "random:group", "prefix:error=0.2", "oracle"])
def test_only_the_oracle_lets_the_test_labels_choose_its_corrections(label, run):
    """Relabelling the samples once for each class reveals the probabilities along a curve. They must sum to 1."""
    seen = run.observe("test", 40)
    total = 0
    for target in range(8):
        relabelled = replace(seen, truth=seen.truth._replace(target=torch.full((40,), target)))
        total += 2 ** -next(curves(relabelled, parse_policy(label), 1)).bits
    assert torch.allclose(total, torch.ones_like(total), atol=1e-4) == (label != "oracle")


def test_the_shift_penalty_is_the_binned_divergence(run):
    seen = run.observe("test", 100)
    truth = (torch.arange(100) < 30).float()[:, None].repeat(1, 8)
    seen = replace(seen, truth=seen.truth._replace(concepts=truth))
    probabilities = truth.clone()  # Column 0 is predicted exactly. In column 1, half of each value is in no end bin.
    probabilities[::2, 1] = 0.5
    probabilities[:, 2] = 0.5
    seen.__dict__["probabilities"] = probabilities

    def divergence(low, high):
        return rel_entr([0.7, 0.3], (np.array([low, high]) + 0.5) / 101).sum()

    steps = [0, divergence(70, 30), divergence(35, 15), divergence(0, 0), *[divergence(70, 30)] * 5]
    assert shift_penalty(seen).tolist() == pytest.approx(np.cumsum(steps), abs=1e-5)
    assert steps[1] < 0.001
    assert steps[2] == pytest.approx(np.log(2), abs=0.02)


def test_geometric_levels():
    assert geometric_levels(112) == (7, 14, 28, 56, 112)
    assert all(geometric_levels(k)[-1] == k for k in range(1, 400))


def test_the_stopping_rule_meets_its_target_on_new_calibrated_data():
    torch.manual_seed(0)
    confidence = torch.rand(2, 3, 20_000) * 0.5 + 0.5
    confidence[:, 2] = 1
    right = torch.rand_like(confidence) < confidence
    thresholds = stopping_rule.calibrate(stopping_rule.Outcomes(confidence[0], right[0]), 0.9)
    assert thresholds == pytest.approx([0.8, 0.8, 0], abs=0.02)  # The mean of U(0.8, 1) is 0.9.
    checked, accuracy = stopping_rule.walk(
        confidence[1] >= torch.tensor(thresholds)[:, None], right[1], [(0, 8), (4, 4), (8, 8)]
    )
    assert (checked.mean(), accuracy.mean()) == pytest.approx((0.24 * 4 + 0.36 * 8, 0.64 * 0.9 + 0.36), rel=0.05)


@pytest.mark.parametrize("knows_its_errors", [True, False])
def test_the_rule_beats_a_fixed_budget_of_its_cost_only_if_confidence_means_something(knows_its_errors):
    torch.manual_seed(0)
    plan, chance = [(0, 8), (4, 4), (8, 8)], torch.rand(2, 20_000)
    right = torch.stack([torch.rand_like(chance) < chance, torch.rand_like(chance) < 0.3, chance >= 0], 1)
    stop = torch.zeros_like(right[1])
    stop[0] = (chance[1] if knows_its_errors else torch.rand(20_000)) > 0.5
    checked, hits = stopping_rule.walk(stop, right[1], plan)
    fixed = stopping_rule.at_fixed_cost(checked, right[1], stopping_rule.Outcomes(right[0], right[0]), plan)
    # The middle stage costs as much but is a poor choice. Checking all of a random half gives 75%.
    assert (checked.mean(), fixed.mean()) == pytest.approx((4, 0.75), rel=0.02)
    assert hits.mean() - fixed.mean() == pytest.approx(0.125 if knows_its_errors else 0, abs=0.01)


def curves(seen, policy, repeats, matched=False):
    simulation = Simulation(seen, policy, PolicyTuning())
    return (simulation.curve(matched) for _ in range(repeats))
