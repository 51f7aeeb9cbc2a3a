"""What a user's policy is asked, what it may see, and where it works."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import cbmcore
from cbmcore import Correction, UserError
from cbmcore.evaluation.curves.corrections import mean_curve
from cbmcore.evaluation.part import Context
from cbmcore.evaluation.policies.policy import parse_policy
from cbmcore.models.protocol import Batch

from support import model_config


@pytest.fixture(scope="module")
def run(table):
    return cbmcore.train(model_config("cbm", table), table)


def curve(run, label, seen=None):
    return mean_curve(seen or run.observe("test"), parse_policy(label), Context(run.observe, repeats=2)).score


@pytest.mark.parametrize("suffix", ["", ":group", ":error=0.3", ":group:error=0.3"])
def test_asking_after_each_correction_gives_the_built_in_curve_for_the_same_order(suffix, run):
    cbmcore.register_policy("unsure")(lambda seen, corrected: (1 - seen.confidence).numpy())
    assert torch.equal(curve(run, "unsure" + suffix), curve(run, "confidence" + suffix))


def test_it_learns_only_what_it_has_asked_for_and_can_try_a_correction_out(run):
    seen, calls = run.observe("test", 9), []

    @cbmcore.register_policy("last_first")
    def last_first(situation, corrected):
        calls.append((corrected, situation.values, situation.output_if(0, 1)))
        return torch.arange(8.0).expand(9, 8)

    curve(run, "last_first", seen)
    assert len(calls) == 8
    for k, (corrected, values, tried) in enumerate(calls):
        assert torch.equal(corrected, (torch.arange(8) >= 8 - k).expand(9, 8))
        assert torch.equal(values.isnan(), ~corrected)
        assert torch.equal(values[corrected], seen.truth.concepts[corrected])
        first = torch.arange(8) == 0
        expected = run.model.predict(seen.state, Correction(torch.where(first, 1, values), corrected | first))
        torch.testing.assert_close(tried, expected)


def test_only_an_oracle_reaches_the_truth(run):
    def holds_truth(situation):
        held = [value for item in vars(situation).values() for value in (item if isinstance(item, tuple) else [item])]
        return any(isinstance(value, cbmcore.Observed | Batch | cbmcore.Dataset) for value in held)

    def wrong_first(seen, corrected):
        return (seen.truth.concepts - seen.probabilities).abs()

    found = {}
    for name, oracle in (("honest", False), ("declared", True)):
        record = lambda seen, corrected, name=name: found.setdefault(name, holds_truth(seen)) * corrected  # noqa: E731
        cbmcore.register_policy(name, oracle=oracle)(record)
        curve(run, name)
    assert found == {"honest": False, "declared": True}
    cbmcore.register_policy("cheat")(wrong_first)
    with pytest.raises(UserError, match=r"'cheat' can't be used: it read `seen.truth`.*oracle=True"):
        curve(run, "cheat")
    cbmcore.register_policy("wrong_first", oracle=True)(wrong_first)
    assert curve(run, "wrong_first").mean() > curve(run, "random").mean()


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_fit_has_seen_validation_and_none_of_the_samples_that_it_orders(split, run):
    pairs = []

    def states(tensor):
        return set(map(tuple, tensor.tolist()))

    @cbmcore.register_policy("fitted", fit=lambda val: (val.split, states(val.state)), once=True)
    def fitted(seen, corrected):
        pairs.append((seen.fitted, states(seen.state)))
        return -seen.confidence

    assert torch.equal(curve(run, "fitted", run.observe(split)), curve(run, "confidence", run.observe(split)))
    assert all(name == "val" and known and known.isdisjoint(scored) for (name, known), scored in pairs)
    assert sum(len(scored) for _, scored in pairs) == len(run.observe(split))


def test_a_second_annotator_says_their_own_values_for_their_own_samples(run):
    seen = run.observe("test")
    second = np.full_like(seen.dataset.concept_values, np.nan)
    agreeing, contrary = seen.rows[:20], seen.rows[20:50]
    second[agreeing], second[contrary] = (
        seen.dataset.concept_values[agreeing],
        1 - seen.dataset.concept_values[contrary],
    )
    found = curve(run, "prefix:second", replace(seen, dataset=replace(seen.dataset, second_labels=second)))
    assert torch.equal(found[:20], curve(run, "prefix")[:20])
    assert torch.equal(found[20:50], curve(run, "prefix:error=1")[20:50])
    assert found[50:].isnan().all()


@pytest.mark.parametrize(
    ("choose", "message"),
    [
        (lambda seen, corrected: seen.confidence[0], r"returned shape \[8\], and must return \[152, 8\]"),
        (lambda seen, corrected: None, "returned NoneType"),
        (lambda seen, corrected: seen.values, "returned NaN for a concept that is left"),
    ],
)
def test_a_wrong_answer_is_named(choose, message, run):
    cbmcore.register_policy("broken")(choose)
    with pytest.raises(UserError, match=message):
        curve(run, "broken")
