"""NIS, CTL, ICL and ANEC against libraries, and on codes whose leak is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import mutual_info_score

import cbmcore
from cbmcore.evaluation.catalogue import find_part
from cbmcore.evaluation.metrics import anec
from cbmcore.evaluation.metrics.niching import nis
from cbmcore.evaluation.metrics.shared_information import counted, kraskov, ross
from cbmcore.evaluation.part import Context

from support import model_config


@pytest.mark.parametrize("seed", range(3))
def test_the_estimators_are_scikit_learns_and_near_the_closed_form(seed):
    rng = np.random.default_rng(seed)
    labels, a = rng.integers(5, size=1000), rng.normal(size=(1000, 1))
    b, z = 0.8 * a + 0.6 * rng.normal(size=(1000, 1)), a + labels[:, None]
    assert counted(labels, labels // 2) == pytest.approx(mutual_info_score(labels, labels // 2))
    assert ross(z, labels) == pytest.approx(mutual_info_classif(z, labels, random_state=0)[0], abs=2e-3)
    assert kraskov(a, b) == pytest.approx(mutual_info_regression(a, b[:, 0], random_state=0)[0], abs=0.01)
    assert kraskov(np.hstack([a, rng.normal(size=(1000, 1))]), b) == pytest.approx(-np.log(0.6), abs=0.1)
    assert kraskov(a, a) == pytest.approx((1 / np.arange(3, 1000)).sum())


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Four independent concepts, and a label that is independent of them."""
    bits = np.random.default_rng(0).integers(2, size=(4000, 5))
    frame = pd.DataFrame(bits, columns=["c0", "c1", "c2", "c3", "label"]).assign(**{"feature:0": np.arange(4000.0)})
    table = tmp_path_factory.mktemp("bits") / "t.csv"
    frame.to_csv(table, index=False)
    return cbmcore.train(model_config("cbm", table) | {"train.epochs": 1}, table).observe("test")


def measured(part, seen, leak):
    """Of codes that are the true concepts, a little noise, and the leak."""
    noise = torch.randn(seen.state.shape, generator=torch.Generator().manual_seed(0))
    planted = replace(seen, state=4 * seen.truth.concepts + 0.1 * noise + leak)
    return {m.metric: m.value for m in find_part(part).compute(planted, Context(lambda split: planted))}


def test_ctl_rises_with_a_planted_leak_of_the_label(seen):
    pure, some, whole = (measured("ctl", seen, size * seen.truth.target[:, None]) for size in (0, 0.15, 1))
    assert pure["ctl"] < 0.04
    assert 0.15 < some["ctl"] < 0.6
    assert whole["ctl"] > 0.95
    assert max(values["ctl_floor"] for values in (pure, some, whole)) < 0.04


def test_ctl_reads_the_probabilities_and_not_what_else_a_code_holds(seen):
    wide = replace(seen)
    wide.__dict__["representation"] = seen.truth.target[:, None, None].expand(-1, 4, 16).float()
    values = [[m.value for m in find_part("ctl").compute(either, Context(None))] for either in (seen, wide)]
    assert values[0] == values[1]
    assert values[1][0] < 0.04


def test_icl_and_nis_rise_where_a_code_holds_other_concepts_and_not_where_it_holds_the_label(seen):
    of_others = seen.truth.concepts.roll(1, 1) * 0.25 * (2 * seen.truth.concepts - 1)  # It has no correlation.
    of_label = seen.truth.target[:, None] * torch.tensor([1, 0, 0, 0])
    icl = [measured("icl", seen, leak) for leak in (of_label, 4 * of_others)]
    assert icl[0]["icl"] < 0.01
    assert icl[1]["icl"] > 0.05
    assert icl[1]["icl_floor"] < 0.01
    assert list(measured("nis", seen, of_label).values()) == pytest.approx([0.475, 0.475], abs=0.04)

    # NIS doesn't retrain its predictor, so it sees a leak only if that adds to what a concept's own code says.
    concepts, known, target = seen.truth
    noise = torch.randn(*concepts.shape, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([0.4, 1.0])
    pure, impure = (
        nis(torch.stack([concepts, second], 2) + noise, concepts, known)
        for second in (target[:, None].expand_as(concepts), concepts.roll(1, 1))
    )
    assert impure > pure + 0.05


def test_the_elastic_net_path_is_scikit_learns():
    rng = np.random.default_rng(0)
    codes = rng.normal(size=(600, 10))
    labels = (codes[:, :3] + rng.normal(size=(600, 3))).argmax(1)
    path = anec.elastic_net_path(torch.tensor(codes).float(), torch.tensor(labels), 3)
    for _ in range(21):
        strength, weights, _ = next(path)
    assert strength == pytest.approx(0.025)
    reference = LogisticRegression(C=1 / (600 * strength), l1_ratio=0.99, solver="saga", tol=1e-7, max_iter=5000)
    np.testing.assert_allclose(weights, reference.fit(codes, labels).coef_, atol=5e-3)


def test_anec_is_high_for_a_few_right_codes_and_low_for_a_rotation_of_them():
    torch.manual_seed(0)
    codes = torch.randn(2000, 100)
    labels, rotation = codes[:, :4].argmax(1), torch.linalg.qr(torch.randn(100, 100)).Q
    aligned, rotated = (
        anec.sparse_accuracies(z[:1500], labels[:1500], z[1500:], labels[1500:], 4) for z in (codes, codes @ rotation)
    )
    assert aligned[0] > 0.93
    assert rotated[0] < 0.65
    assert rotated[-1] > rotated[0] + 0.1


def test_all_four_come_with_their_floor_or_baseline_and_anec_skips_vector_codes(table):
    names = {"nis", "nis_floor", "ctl", "ctl_floor", "icl", "icl_floor"}
    for model, more in (("cbm", {"anec", "anec_5", "anec_random", "anec_5_random"}), ("cem", set())):
        run = cbmcore.train(model_config(model, table), table)
        values = cbmcore.evaluate(run, metrics=["nis", "ctl", "icl", "anec"])
        assert {name for name, _ in values if name.startswith(("nis", "ctl", "icl", "anec"))} == names | more
        assert not more or abs(values["anec", 8] - values["accuracy", 8]) < 0.1
