import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from analysis.stats.agreement import prefix_iou, rank_correlation
from analysis.stats.cells import Cell, Difference, mark_winner
from analysis.stats.decay import efficiency, fit_decay, hellman_raviv
from analysis.stats.importance import importance
from analysis.store.selection import Objective, front
from analysis.store.version_1 import built_in_specs

LEVELS = [7, 14, 28, 56, 112]


def planted(rate, steps, count, seed=0):
    step = np.random.default_rng(seed).geometric(1 - rate, count).astype(float)
    return np.where(step > steps, np.nan, step)


@pytest.mark.parametrize(("rate", "regime"), [(0.25, "efficient"), (0.5, "undecided"), (0.85, "heavy-tailed")])
def test_planted_rates_are_recovered_in_all_three_regimes(rate, regime):
    step = planted(rate, 5, 4000)
    found = efficiency(7 * 2 ** (step - 1), LEVELS)
    assert found.fit.low < rate < found.fit.high < found.fit.low + 0.03
    assert (found.regime, found.fit.censored) == (regime, np.isnan(step).sum())
    assert (found.spectral_ratio, found.exponent) == pytest.approx((2 * rate, 1 + math.log2(rate)), abs=0.05)
    cost = sum(size * (1 - rate) * rate**i for i, size in enumerate(LEVELS)) + 112 * rate**5
    assert found.expected_cost == pytest.approx(cost, rel=0.05) and found.expected_cost <= found.cost_bound


def test_the_papers_rate_per_concept_and_the_intervals_coverage():
    fit = fit_decay(planted(0.9636, 112, 20_000), 112)
    assert (fit.decay_rate, fit.log_count_rate) == pytest.approx((0.9636, 0.9636), abs=0.002) and fit.r_squared > 0.98
    fits = [fit_decay(planted(0.7, 5, 200, seed), 5) for seed in range(200)]
    assert 0.9 < np.mean([fit.low < 0.7 < fit.high for fit in fits]) < 0.99


def test_too_few_errors_and_repeated_runs():
    assert fit_decay([1, 2, np.nan] * 4, 5) is None and efficiency([], LEVELS) is None
    step = planted(0.5, 5, 300)
    once, thrice = fit_decay(step, 5), fit_decay(np.tile(step, 3), 5, runs=3)
    assert (thrice.low, thrice.high) == (once.low, once.high)


def test_the_error_bound_holds_in_bits_and_is_tight_for_a_fair_coin():
    error = np.linspace(0.01, 0.5, 50)
    bound = hellman_raviv(stats.entropy([error, 1 - error], base=2))
    assert (bound >= error - 1e-12).all() and bound[-1] == pytest.approx(0.5)
    assert hellman_raviv(0, 0.08) == pytest.approx(0.2)


def test_agreement():
    assert prefix_iou(["abcd", "bacd", "acbd"], 2) == pytest.approx((1 + 1 / 3 + 1 / 3) / 3)
    assert rank_correlation([1, 2, 3, 4, 5], [9, 7, 5, 2, 0]) == pytest.approx((-1, 2 / 120))
    x, y = np.random.default_rng(0).normal(size=(2, 20))
    assert rank_correlation(x, y) == pytest.approx(tuple(stats.spearmanr(x, y)))


def test_importance_finds_the_key_that_matters():
    rng = np.random.default_rng(0)
    params = pd.DataFrame({"rate": rng.random(60), "kind": rng.choice(list("ab"), 60), "idle": rng.random(60)})
    assert importance(params, 3 * (params.kind == "a") + params.rate).sort_values().index.tolist() == [
        "idle",
        "rate",
        "kind",
    ]
    assert importance(params[:3], params.rate[:3]) is None


@pytest.mark.parametrize("seed", range(20))
def test_bold_and_intervals_follow_scipy(seed):
    first, second = np.random.default_rng(seed).normal([[0.7], [0.68]], 0.01, (2, 4))
    cells = [Cell({f"{name}{i}": v for i, v in enumerate(values)}) for name, values in (("a", first), ("b", second))]
    assert any(cell.bold for cell in mark_winner(cells)) == (
        stats.ttest_ind(first, second, equal_var=False).pvalue < 0.05
    )
    difference = Difference.paired(*cells, {f"{name}{i}": i for name in "ab" for i in range(4)})
    assert (difference.low, difference.high) == pytest.approx(
        stats.ttest_rel(100 * first, 100 * second).confidence_interval()
    )


def test_an_interval_shows_which_side_of_zero_it_ends_on():
    ids = ("a", "b") * 3
    assert str(Difference(-0.12, -0.21, -0.031, ids)) == "-0.1 [-0.2, -0.03] (3)"
    assert str(Difference(2.6, -0.004, 5.3, ids)) == "+2.6 [-0.004, +5.3] (3)"
    assert str(Difference(-1e-12, -1e-12, 0, ids)) == "+0.0 [+0.0, +0.0] (3)"


def test_one_seed_has_no_spread_and_wins_nothing():
    cells = mark_winner([Cell({"a": 0.9}), Cell({"b": 0.1, "c": 0.12})])
    assert [(str(cell), cell.bold) for cell in cells] == [("90.0 (1)", False), ("11.0 ± 1.4 (2)", False)]


def test_front():
    def objectives(*labels):
        return [Objective.parse(label, built_in_specs().__getitem__) for label in labels]

    assert front([[0.2], [0.7], [0.7]], objectives("score")) == [1] and front([[0.2], [0.7]], objectives("ois")) == [0]
    assert front([[0.2], [0.7]], objectives("min:score")) == [0] and front([[0.2], [0.7]], objectives("max:ois")) == [1]
    assert front([[0.9, 0.5], [0.8, 0.6], [0.7, 0.1], [0.9, 0.4]], objectives("accuracy", "ois")) == [3, 2]
