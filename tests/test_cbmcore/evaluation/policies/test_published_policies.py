"""The published policies against their formulas, and on data where their point must show."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import entropy

import cbmcore
from cbmcore import Situation, UserError
from cbmcore.evaluation.costs import check_costs, cost_of_each, read_costs
from cbmcore.evaluation.curves.corrections import mean_curve
from cbmcore.evaluation.curves.interventions import PolicyTuning, Simulation
from cbmcore.evaluation.part import Context
from cbmcore.evaluation.policies.coop import CoopWeights
from cbmcore.evaluation.policies.policy import POLICIES, parse_policy

from support import blobs, model_config


def run_on(folder, bits, label, noise, **keys):
    """Each concept is seen through its own amount of noise."""
    features = 2 * bits - 1 + np.random.default_rng(1).normal(size=bits.shape) * noise
    columns = {f"c{j}": column for j, column in enumerate(bits.T)} | {"label": [f"k{value}" for value in label]}
    pd.DataFrame(columns | {f"feature:{j}": column for j, column in enumerate(features.T)}).to_csv(
        folder / "t.csv", index=False
    )
    config = {"train.mode": "independent", "train.epochs": 10, "model.order": "random", "data.giveaways": "keep"} | keys
    return cbmcore.train(model_config("cbm", folder / "t.csv") | config, folder / "t.csv")


def curve(run, label, costs=()):
    return mean_curve(run.observe("test"), parse_policy(label), Context(run.observe, repeats=2, costs=costs))


def test_the_scores_are_the_formulas_also_for_a_categorical_concept(tmp_path):
    frame = blobs().assign(shape=lambda frame: frame.label.map(lambda label: "abcabcab"[int(label[-1])] * 4))
    table = tmp_path / "t.csv"
    frame.to_csv(table, index=False)
    seen = cbmcore.train(model_config("cbm", table) | {"model.categorical": "softmax"}, table).observe("val", 12)
    model, nothing = seen.model, torch.zeros(12, 9, dtype=torch.bool)
    known = Situation(
        model, seen.state, torch.full((12, 9), torch.nan), torch.arange(9), torch.Generator(), fitted=CoopWeights(3, 0)
    )
    with torch.no_grad():
        found = {name: POLICIES[name].choose(known, nothing).numpy() for name in ("ectp", "eudtp", "cctp", "coop")}
        q = known.output().softmax(1).numpy()
        for j, concept in enumerate(model.problem.concepts):
            own = seen.probabilities[:, model.columns.owner == j].numpy()
            p = own.T if concept.kind == "categorical" else np.stack([1 - own[:, 0], own[:, 0]])
            then = np.stack([known.output_if(j, value).softmax(1) for value in range(len(p))])
            change = (p * then[:, range(12), q.argmax(1)]).sum(0) - q.max(1)
            expected = {
                "ectp": (p * entropy(then, q[None], axis=2)).sum(0),
                "eudtp": entropy(q, axis=1) - (p * entropy(then, axis=2)).sum(0),
                "cctp": own @ model.head.full()[0].weight[:, model.columns.owner == j].abs().sum(0).numpy(),
                "coop": entropy(p, base=2) + 3 * np.abs(change),
            }
            for name, values in expected.items():
                np.testing.assert_allclose(found[name][:, j], values, atol=2e-3, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("name", ["cbm", "hybrid", "mixcem", "pcbm_h", "evidence"])
def test_answers_that_add_up_give_the_scores_of_trying_each(name, tmp_path):
    frame = blobs().assign(shape=lambda frame: frame.label.map(lambda label: "abcabcab"[int(label[-1])] * 4))
    table = tmp_path / "t.csv"
    frame.to_csv(table, index=False)
    seen = cbmcore.train(model_config(name, table) | {"train.epochs": 4}, table).observe("val", 20)
    answers, rule = seen.model.columns.decode(seen.truth.concepts), POLICIES["coop"]
    turn = torch.rand(20, 9, generator=torch.Generator().manual_seed(0)).argsort(1)

    def after(count):
        values = torch.where(turn < count, answers, torch.nan)
        return Situation(seen.model, seen.state, values, torch.arange(9), torch.Generator(), fitted=CoopWeights(10, 0))

    with torch.no_grad():
        fast = rule.begin(after(0))
        assert fast is not rule.choose
        for count in (0, 1, 4):
            known, is_left = after(count), turn >= count
            one_by_one = torch.stack([known.output_if(j, 1) for j in range(9)], 1)
            together = known.outputs_if_each(torch.ones(20, 9))
            torch.testing.assert_close(together.softmax(2), one_by_one.softmax(2), atol=1e-4, rtol=0)
            expected = rule.choose(known, ~is_left)[is_left]
            torch.testing.assert_close(fast(known, ~is_left)[is_left], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "keys"), [("cbm", {"model.head_hidden": 8}), ("probcbm", {}), ("hard", {})])
def test_other_answers_do_not_add_up(name, keys, table):
    seen = cbmcore.train(model_config(name, table) | keys | {"train.epochs": 1}, table).observe("val", 2)
    assert not Situation(seen.model, seen.state, torch.full((2, 8), torch.nan), torch.arange(8), None).adds_up


@pytest.fixture(scope="module")
def one_matters(tmp_path_factory):
    """The label is one concept. The five others are more uncertain, and irrelevant."""
    bits = np.random.default_rng(0).integers(2, size=(1500, 6))
    return run_on(tmp_path_factory.mktemp("one"), bits, bits[:, 0], [1.2, 9, 9, 9, 9, 9])


@pytest.mark.parametrize("name", ["coop", "ectp", "eudtp", "validation", "cctp"])
def test_it_finds_the_one_concept_that_matters(name, one_matters):
    first = {label: curve(one_matters, label).score[:, 1].mean() for label in (name, "confidence")}
    assert first[name] > 0.94 > 0.88 > first["confidence"]


def test_coop_asks_for_the_cheaper_of_two_equal_concepts(tmp_path):
    bits = np.random.default_rng(0).integers(2, size=(1200, 2))
    run = run_on(tmp_path, bits, bits @ [1, 2], 1.5)
    (tmp_path / "costs.csv").write_text("What we pay\n\nConcept;Cost\nC0;20\n")
    costs = read_costs(str(tmp_path / "costs.csv"))
    paid = {name: curve(run, name, costs).cost.mean(0).tolist() for name in ("coop", "confidence")}
    assert paid["coop"][::2] == paid["confidence"][::2] == [0, 21]
    is_dear_first = run.order[run.observe("test").state.abs().argmin(1)] == 0
    assert paid["coop"][1] == 1
    assert paid["confidence"][1] == pytest.approx(1 + 19 * is_dear_first.mean())
    assert is_dear_first.mean() > 0.2


def test_costs_are_shared_in_a_group_and_a_bad_file_is_named(table, tmp_path):
    concepts = cbmcore.load("table", table).concepts
    assert cost_of_each((("a", 8), ("b::c5", 3)), concepts).tolist() == [2, 2, 2, 2, 1, 3, 1, 1]
    with pytest.raises(UserError, match=r"Unknown concept in eval\.costs"):
        check_costs((("b::c9", 1),), concepts)
    for text, message in [
        ("concept,cost\na,-1", "no positive number"),
        ("concept,cost\na,1\nA,2", "more than one cost"),
        ("concept,cost\na,1\n,2", "Row 3.*each cost needs a concept"),
        ("concept,price\na,1", "needs the columns"),
    ]:
        file = tmp_path / f"{len(message)}{message[0]}.csv"
        file.write_text(text)
        with pytest.raises(UserError, match=message):
            read_costs(str(file))


@pytest.mark.parametrize("is_correlated", [True, False])
def test_realignment_helps_only_where_concepts_are_correlated(is_correlated, tmp_path):
    bits = np.random.default_rng(0).integers(2, size=(2400, 6))
    bits = np.tile(bits[:, :2], 3) if is_correlated else bits
    run = run_on(tmp_path, bits, bits[:, 0] + 2 * bits[:, 1], 3)
    plain, realigned = (curve(run, label).score.mean(0) for label in ("random", "random:realign"))
    assert torch.equal(plain[[0, -1]], realigned[[0, -1]])
    gain = (realigned - plain).mean()
    assert gain > 0.03 if is_correlated else abs(gain) < 0.015


def test_intcems_own_policy_beats_a_random_one(tmp_path):
    bits = np.random.default_rng(0).integers(2, size=(1500, 6))
    keys = {"model.name": "intcem", "train.mode": "joint", "model.embedding_size": 4, "model.concept_weight": 0.3}
    run = run_on(tmp_path, bits, bits[:, 0], 2, **keys, **{"train.lr": 0.005})
    assert curve(run, "learned").score[:, 1].mean() > curve(run, "random").score[:, 1].mean() + 0.1
    turn = Simulation(run.observe("test"), parse_policy("learned"), PolicyTuning()).rollouts().turn
    assert torch.equal(turn.sort(1).values, torch.arange(6).expand_as(turn))
