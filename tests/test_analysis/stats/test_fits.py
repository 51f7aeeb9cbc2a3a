import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import analysis
from analysis.stats.agreement import correlation_over_seeds, prefix_iou, rank_correlation, rank_correlation_interval
from analysis.stats.decay import fit_decay, hellman_raviv
from analysis.stats.efficiency import pooled_efficiency
from analysis.stats.importance import importance
from cbmcore.store.selection import Objective, front
from cbmcore.store.uncertainty import SampleScores
from cbmcore.store.upgrades import built_in_specs

LEVELS = [7, 14, 28, 56, 112]


def planted(rate, steps, count, seed=0):
    step = np.random.default_rng(seed).geometric(1 - rate, count).astype(float)
    return np.where(step > steps, np.nan, step)


def first_level_then(share, ratio):
    """`share` of the errors are fixed at the first level, and the rest with this spectral ratio."""
    tail = (ratio / 2) ** np.arange(4)
    return lambda rng, count=400: rng.choice(LEVELS, count, p=[share, *(1 - share) * tail / tail.sum()])


def per_concept(rng):
    first = rng.geometric(1 - 0.93, 400).astype(float)
    return np.where(first > 112, np.nan, first)


@pytest.mark.parametrize(
    ("draw", "levels", "right", "ratio"),
    [
        (per_concept, LEVELS, {"undecided"}, None),
        (per_concept, [4, *LEVELS], {"undecided"}, None),
        (per_concept, LEVELS[1:], {"efficient", "undecided"}, None),
        (first_level_then(0.75, 1.5), LEVELS, {"heavy-tailed"}, 1.5),
        (first_level_then(0.2, 0.6), LEVELS, {"efficient"}, 0.6),
        (first_level_then(0.5, 1.0), LEVELS, {"undecided"}, 1.0),
    ],
)
def test_the_regime_is_right_at_least_90_times_in_100(draw, levels, right, ratio):
    fits = [analysis.fit_efficiency(draw(np.random.default_rng(seed)), levels) for seed in range(100)]
    assert sum(fit.regime in right for fit in fits) >= 90
    assert all((fit.exponent is not None) == (fit.regime == "heavy-tailed") for fit in fits)
    if ratio is None:
        assert all(fit.regime != "heavy-tailed" for fit in fits)
    else:
        assert np.mean([fit.spectral_ratio for fit in fits]) == pytest.approx(ratio, abs=0.03)
        assert sum(low < ratio < high for low, high in (fit.ratio_interval for fit in fits)) >= 90


@pytest.mark.parametrize("shared", [0, 0.7, 1])
@pytest.mark.parametrize("ratio", [0.4, 1.2])
def test_the_interval_of_the_spectral_ratio_covers_it_when_seeds_share_their_errors(ratio, shared):
    draw = first_level_then(0.5, ratio)

    def covers(rng):
        common = draw(rng, 150)
        seeds = [np.where(rng.random(150) < shared, common, draw(rng, 150)) for _ in range(3)]
        low, high = pooled_efficiency([SampleScores(fixes, np.arange(150)) for fixes in seeds], LEVELS).ratio_interval
        return low < ratio < high

    assert sum(covers(np.random.default_rng(seed)) for seed in range(150)) >= 0.92 * 150


@pytest.mark.parametrize("truth", [[4, 3, 2, 1, 0], [1, 0, 3, 2, 4]])
def test_a_correlation_over_seeds_is_spearmans_and_its_interval_covers_the_truth(truth):
    gammas = np.repeat(np.arange(5)[:, None], 5, 1)
    expected = stats.spearmanr(truth, range(5)).statistic
    covered = 0
    for seed in range(100):
        leakage = np.array(truth)[:, None] + np.random.default_rng(seed).normal(0, 1.2, (5, 5))
        estimate, low, high = correlation_over_seeds(leakage, gammas)
        assert estimate == pytest.approx(stats.spearmanr(leakage.mean(1), range(5)).statistic)
        covered += low - 1e-9 <= expected <= high + 1e-9
    assert covered >= 92


def fit_of_counts(*counts):
    """First fixes at each of the levels, and then those that are never fixed."""
    return analysis.fit_efficiency(np.repeat([*LEVELS, np.nan], counts), LEVELS)


def test_a_tail_that_falls_faster_than_geometric_has_its_ratio():
    fit = fit_of_counts(200, 120, 80, 0, 0, 0)
    assert fit.fit_p_value < 0.001
    assert fit.regime == "efficient"
    assert fit.decay_interval[0] < fit.decay_rate < fit.decay_interval[1] < 0.5
    measured = fit_of_counts(224, 88, 62, 20, 0, 0)  # A Matryoshka CBM on 50 classes of CUB.
    assert (measured.spectral_ratio, *measured.ratio_interval) == pytest.approx((0.85, 0.70, 1.00), abs=0.015)


def test_errors_that_no_level_fixes_count_at_the_last_level():
    fit = fit_of_counts(100, 64, 16, 4, 1, 430)
    assert (fit.regime, round(fit.expected_cost), fit.exponent) == ("heavy-tailed", 82, 1)
    assert fit.decay_rate == fit_of_counts(100, 64, 16, 4, 431, 0).decay_rate
    spike = fit_of_counts(100, 850, 0, 0, 0, 150)
    assert spike.ratio_interval[1] < 1
    assert spike.regime == "undecided"


def test_a_ratio_is_given_for_few_errors_and_few_levels():
    assert (
        0 < fit_of_counts(50, 3, 1, 0, 0, 0).ratio_interval[0] < 1 < fit_of_counts(50, 3, 1, 0, 0, 0).ratio_interval[1]
    )
    assert fit_of_counts(50, 30, 0, 0, 0, 0).decay_interval[0] == 0
    assert fit_of_counts(50, 0, 0, 0, 0, 30).decay_interval[1] == math.inf
    assert analysis.fit_efficiency(np.repeat([3, 6, 12], [9, 40, 10]), [3, 6, 12]).decay_rate == pytest.approx(
        0.25, 1e-3
    )


def test_the_expected_cost_has_its_closed_form_and_its_interval_covers_it():
    reached = np.diff(1 - 0.93 ** np.array([0, *LEVELS]))
    cost = reached @ LEVELS + 112 * 0.93**112
    fits = [analysis.fit_efficiency(per_concept(np.random.default_rng(seed)), LEVELS) for seed in range(400)]
    assert np.mean([fit.expected_cost for fit in fits]) == pytest.approx(cost, rel=0.01)
    assert 0.93 <= np.mean([fit.cost_interval[0] < cost < fit.cost_interval[1] for fit in fits]) <= 0.97
    assert analysis.fit_efficiency([1, 8, np.nan], LEVELS).expected_cost == pytest.approx((7 + 14 + 112) / 3)


def test_no_regime_is_named_without_grounds_and_identical_seeds_add_none():
    first = first_level_then(0.75, 1.5)(np.random.default_rng(0))
    assert analysis.fit_efficiency(first, [28, 56, 112]).regime == "undecided"
    assert analysis.fit_efficiency(first[:40], LEVELS).regime == "undecided"
    assert analysis.fit_efficiency([], LEVELS).regime == "undecided"
    assert analysis.fit_efficiency(first, [8, 16, 24, 32, 112]).reason == "the levels don't grow by one ratio"
    once, run = analysis.fit_efficiency(first, LEVELS), SampleScores(first, np.arange(400))
    assert pooled_efficiency([run] * 5, LEVELS).ratio_interval == pytest.approx(once.ratio_interval, rel=0.01)
    assert once.exponent == pytest.approx(math.log2(once.spectral_ratio))


def test_the_papers_rate_per_concept_and_the_intervals_coverage():
    fit = fit_decay(planted(0.9636, 112, 20_000), 112)
    assert (fit.decay_rate, fit.log_count_rate) == pytest.approx((0.9636, 0.9636), abs=0.002)
    assert fit.r_squared > 0.98
    fits = [fit_decay(planted(0.7, 5, 200, seed), 5) for seed in range(200)]
    assert 0.9 < np.mean([fit.low < 0.7 < fit.high for fit in fits]) < 0.99


def test_too_few_errors_and_repeated_runs():
    assert fit_decay([1, 2, np.nan] * 4, 5) is None
    step = planted(0.5, 5, 300)
    once, thrice = fit_decay(step, 5), fit_decay(np.tile(step, 3), 5, runs=3)
    assert (thrice.low, thrice.high) == (once.low, once.high)


def test_the_error_bound_holds_in_bits_and_is_tight_for_a_fair_coin():
    error = np.linspace(0.01, 0.5, 50)
    bound = hellman_raviv(stats.entropy([error, 1 - error], base=2))
    assert (bound >= error - 1e-12).all()
    assert bound[-1] == pytest.approx(0.5)
    assert hellman_raviv(0, 0.08) == pytest.approx(0.2)


def test_agreement():
    assert prefix_iou(["abcd", "bacd", "acbd"], 2) == pytest.approx((1 + 1 / 3 + 1 / 3) / 3)
    assert rank_correlation([1, 2, 3, 4, 5], [9, 7, 5, 2, 0]) == pytest.approx((-1, 2 / 120))
    x, y = np.random.default_rng(0).normal(size=(2, 20))
    assert rank_correlation(x, y) == pytest.approx(tuple(stats.spearmanr(x, y)))


@pytest.mark.parametrize("points", [4, 7, 16])
@pytest.mark.parametrize("pearson", [0, 0.6, 0.95])
def test_the_interval_of_a_rank_correlation_covers_it(points, pearson):
    truth, rng = 6 / math.pi * math.asin(pearson / 2), np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 1000, points))
    ranks = stats.rankdata([x, pearson * x + math.sqrt(1 - pearson**2) * noise], axis=2)
    ends = np.array([rank_correlation_interval(rho, points) for rho in stats.pearsonr(*ranks, axis=1).statistic])
    assert ((ends[:, 0] <= truth) & (truth <= ends[:, 1])).mean() >= 0.93


def test_importance_finds_the_key_that_matters():
    rng = np.random.default_rng(0)
    params = pd.DataFrame({"rate": rng.random(60), "kind": rng.choice(list("ab"), 60), "idle": rng.random(60)})
    assert importance(params, 3 * (params.kind == "a") + params.rate).sort_values().index.tolist() == [
        "idle",
        "rate",
        "kind",
    ]
    assert importance(params[:3], params.rate[:3]) is None


def test_front():
    def objectives(*labels):
        return [Objective.parse(label, built_in_specs().__getitem__) for label in labels]

    assert front([[0.2], [0.7], [0.7]], objectives("score")) == [1]
    assert front([[0.2], [0.7]], objectives("ois")) == [0]
    assert front([[0.2], [0.7]], objectives("min:score")) == [0]
    assert front([[0.2], [0.7]], objectives("max:ois")) == [1]
    assert front([[0.9, 0.5], [0.8, 0.6], [0.7, 0.1], [0.9, 0.4]], objectives("accuracy", "ois")) == [3, 2]
